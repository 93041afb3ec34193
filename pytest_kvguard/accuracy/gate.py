"""The accuracy gate: floors, published scores and baselines, under one false-alarm budget."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from pytest_kvguard.accuracy import statistics
from pytest_kvguard.accuracy.baseline import Result
from pytest_kvguard.domain.answers import Answer
from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.domain.findings import Finding
from pytest_kvguard.domain.settings import Gsm8k, Published

EARLY_LOOKS = (32, 64, 128)
# Each early look takes this share of a test's level, and the final look gives it up.
_EARLY_SHARE = 0.01
_GARBAGE_SHARE = 0.9
_SHOWN = 3


@dataclass(frozen=True)
class Verdict:
    rule: str
    line: str
    failed: bool
    powerless: bool = False
    questions_needed: int | None = None
    examples: tuple[str, ...] = ()


@dataclass(frozen=True)
class Gate:
    settings: Gsm8k
    baseline: list[Result] | None = None
    cases: int = 1

    def level(self, look: int) -> float:
        """Bonferroni over cases, tests and looks, which holds however much they have in common."""
        tests = len(self.settings.published) + (0 if self.baseline is None else 2)
        share = (
            1 - _EARLY_SHARE * (len(self.looks()) - 1) if look == self.settings.questions else _EARLY_SHARE
        )
        return statistics.FALSE_ALARM_BUDGET * share / (self.cases * max(tests, 1))

    def looks(self) -> list[int]:
        return [count for count in EARLY_LOOKS if count < self.settings.questions] + [self.settings.questions]

    def verdicts(self, answers: list[Answer]) -> list[Verdict]:
        return list(
            self._verdicts(answers, self.level(len(answers)), len(answers) == self.settings.questions)
        )

    def _verdicts(self, answers: list[Answer], level: float, is_final: bool) -> Iterator[Verdict]:
        metrics = {
            "accuracy": ([answer.correct for answer in answers], self.settings.min_accuracy, ("correct",)),
            "answer-rate": (
                [answer.answered for answer in answers],
                self.settings.min_answer_rate,
                ("correct", "wrong"),
            ),
        }
        for metric, (hits, floor, good_results) in metrics.items():
            if floor is not None:
                yield _floor(metric, hits, floor, answers, None if is_final else level)
            if self.baseline is not None:
                before = [result.result in good_results for result in self.baseline[: len(hits)]]
                yield _paired(metric, hits, before, level, answers, self.baseline)
        for reference in self.settings.published:
            yield _published(reference, answers, level, is_final)

    def can_fail(self) -> bool:
        return any(verdict.failed for verdict in self._verdicts_on_garbage())

    def _verdicts_on_garbage(self) -> list[Verdict]:
        return self.verdicts([Answer("", "", "", False, False, False)] * self.settings.questions)

    def require_power(self) -> None:
        """Refuses a gate that not even garbage could fail, before any time is spent on it."""
        verdicts = self._verdicts_on_garbage()
        if not verdicts:
            raise SetupError(
                "The gsm8k check has nothing to gate on. Give it a floor, "
                "a published score or a baseline (docs/accuracy.md)."
            )
        if not any(verdict.failed for verdict in verdicts):
            needed = min(filter(None, (verdict.questions_needed for verdict in verdicts)), default=None)
            remedy = (
                f"It needs at least {needed} questions."
                if needed
                else "No number of questions helps: set a floor above 0."
            )
            raise SetupError(
                f"With {self.settings.questions} questions, no metric of the gsm8k gate can fail. {remedy}"
            )


def _floor(
    metric: str, hits: list[bool], floor: float, answers: list[Answer], early_level: float | None
) -> Verdict:
    count, passing = len(hits), math.ceil(floor * len(hits) - 1e-9)
    failed = (
        sum(hits) < passing
        if early_level is None
        else statistics.shortfall_p(sum(hits), count, floor) <= early_level
    )
    drop = statistics.smallest_drop_below(passing, count, max(sum(hits) / count, floor))
    line = f"{_score(metric, hits)}, floor {floor:.3f}; {_sensitivity(drop, not passing)}"
    examples = tuple(_show(index, answers[index]) for index, hit in enumerate(hits) if not hit)
    return Verdict(f"{metric}-floor", line, failed, not passing, None, examples[:_SHOWN])


def _paired(
    metric: str,
    hits: list[bool],
    before: list[bool],
    level: float,
    answers: list[Answer],
    baseline: list[Result],
) -> Verdict:
    lost = [index for index, hit in enumerate(hits) if before[index] and not hit]
    gains, score = sum(hits) - sum(before) + len(lost), sum(before) / len(before)
    p_value, powerless = statistics.paired_p(len(lost), gains), statistics.paired_p(sum(before), 0) > level
    drop = statistics.smallest_paired_drop(len(hits), score, level)
    line = (
        f"{_score(metric, hits)}, baseline {score:.3f} ({len(lost)} lost, {gains} gained, "
        f"p {p_value:.2g} against {level:.2g}); {_sensitivity(drop, powerless)}"
    )
    examples = tuple(
        f"{_show(index, answers[index])}\n  baseline ended: {baseline[index].output!r}"
        for index in lost[:_SHOWN]
    )
    return Verdict(
        f"{metric}-baseline",
        line,
        p_value <= level,
        powerless,
        statistics.paired_questions_needed(score, level),
        examples,
    )


def _published(reference: Published, answers: list[Answer], level: float, is_final: bool) -> Verdict:
    hits = [
        answer.correct if reference.scoring == "strict-match" else answer.correct_flexibly
        for answer in answers
    ]
    theirs = (round(reference.score * reference.questions), reference.questions)
    passing = statistics.least_passing_hits(len(hits), *theirs, level)
    if is_final:  # never looser than its source
        passing = max(passing, math.ceil(reference.floor * len(hits) - 1e-9))
    drop = statistics.smallest_drop_below(passing, len(hits), reference.score)
    line = (
        f"{_score(reference.scoring, hits)}, published {reference.score:.3f} ({reference.source}), "
        f"fails below {passing / len(hits):.3f}; {_sensitivity(drop, not passing)}"
    )
    examples = tuple(_show(index, answers[index]) for index, hit in enumerate(hits) if not hit)
    needed = statistics.two_sample_questions_needed(*theirs, level)
    return Verdict("accuracy-published", line, sum(hits) < passing, not passing, needed, examples[:_SHOWN])


def _score(metric: str, hits: list[bool]) -> str:
    return f"{metric} {sum(hits) / len(hits):.3f} ({sum(hits)}/{len(hits)})"


def _sensitivity(drop: float, powerless: bool) -> str:
    return "powerless: it cannot fail" if powerless else f"detects a drop of {100 * drop:.1f} points"


def _show(index: int, answer: Answer) -> str:
    output = (
        answer.output if len(answer.output) <= 300 else f"{answer.output[:140]} ... {answer.output[-160:]}"
    )
    return f"question {index}: {answer.question[:120]!r}\n  output: {output!r}"


def findings(verdicts: list[Verdict], answers: list[Answer], questions: int) -> list[Finding]:
    early = []
    if len(answers) < questions:
        early.append(f"Stopped early, after {len(answers)} of {questions} questions.")
    found = [
        Finding(
            check="gsm8k", rule=verdict.rule, message="\n".join([verdict.line, *early, *verdict.examples])
        )
        for verdict in verdicts
        if verdict.failed
    ]
    if degenerate := [index for index, answer in enumerate(answers) if answer.is_degenerate]:
        is_garbage = len(degenerate) >= _GARBAGE_SHARE * len(answers)
        message = (
            f"{len(degenerate)} of {len(answers)} outputs are empty or loop.\n"
            f"{_show(degenerate[0], answers[degenerate[0]])}"
        )
        found.append(
            Finding(
                check="gsm8k",
                rule="output-is-text",
                severity="error" if is_garbage else "warning",
                message=message,
            )
        )
    return found
