"""What the `kv_engine` fixture gives a test."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from pytest_kvguard.checks import general_runs, ledger, reasons, sizing
from pytest_kvguard.checks.events import EVENTS
from pytest_kvguard.checks.examination import Run
from pytest_kvguard.checks.logprobs import comparison, power
from pytest_kvguard.domain import images, subjects
from pytest_kvguard.domain.ask import Ask
from pytest_kvguard.domain.coverage import Coverage
from pytest_kvguard.domain.errors import NotRunError, SetupError
from pytest_kvguard.domain.findings import Finding, FindingsError, errors
from pytest_kvguard.domain.result import Result
from pytest_kvguard.domain.schedule import Completion, Request, Workload
from pytest_kvguard.session.examiner import Examiner
from pytest_kvguard.workloads import demands, general
from pytest_kvguard.workloads.builder import MisfitError

Answer = TypeVar("Answer")


class KvEngine:
    def __init__(self, examiner: Examiner, ask: Ask) -> None:
        self._examiner, self._ask = examiner, ask

    @property
    def findings(self) -> list[Finding]:
        """All that has been found in this case so far, starting with its geometry."""
        return list(self._examiner.record.findings)

    def findings_of(self, rule: str, place: str = "") -> list[Finding]:
        """Those of one geometry rule, at the places whose names hold `place`.

        It is an error if the rule compared nothing there, since that would read as a pass.
        """
        __tracebackhide__ = True
        found = [each for each in self.findings if each.rule == rule and place in each.message]
        if not found and not any(name == rule and place in where for name, where in self._examiner.compared):
            where = f" at a place named {place!r}" if place else ""
            raise SetupError(
                f"The rule {rule!r} compared nothing{where} in this case. Either the name is misspelt, "
                "or this vLLM keeps that value where the probe does not find it."
            )
        return found

    @property
    def resolved(self) -> dict[str, Any]:
        """What vLLM chose: `backend`, `block_size`, `kernel_block_size`, `max_model_len` and more."""
        return dict(self._examiner.record.resolved)

    @property
    def refusal(self) -> str | None:
        """vLLM's reason, in a case marked `refused`."""
        return self._examiner.record.refusal

    def generate(self, prompts: str | Sequence[str | Sequence[int]], max_tokens: int = 8) -> list[Completion]:
        """Greedy completions of texts or token lists. A crash or a hang fails the test."""
        __tracebackhide__ = True
        listed = [prompts] if isinstance(prompts, str) else prompts
        requests = [
            Request(name=f"prompt-{index}", prompt=self._tokens(prompt), max_tokens=max_tokens)
            for index, prompt in enumerate(listed)
        ]
        return self._run(Workload("generate", requests), against_reference=False).completions

    def run(self, workload: str | Workload) -> Run:
        """Runs a general workload by name, or your own, under the ledger and against the reference.

        A crash, a hang or an event that did not happen fails the test. The rest is in `.findings`.
        """
        __tracebackhide__ = True
        if isinstance(workload, str):
            return self._run(self._general(workload), against_reference=True, is_general=True)
        return self._run(workload, against_reference=True)

    def image(self, seed: int) -> list[int]:
        """The part of a prompt that stands for an image, which is generated from its seed."""
        __tracebackhide__ = True
        layout = self._examiner.examination.sizes.image
        if layout is None:
            raise SetupError(
                "Images need tiny-vision, or a multimodal twin with language_model_only = false."
            )
        if not 0 <= seed < images.SEEDS:
            raise SetupError(f"An image needs a seed from 0 to {images.SEEDS - 1}.")
        return layout.tokens(seed)

    def in_engine(self, function: Callable[[Any], Answer]) -> Answer:
        """Calls it with the `vllm.LLM`, in that one's process. It and its result must be fit to pickle."""
        answers: list[Answer] = self._examiner.engine.run_function("engine", function)
        return answers[0]

    def in_scheduler(self, function: Callable[[Any], Answer]) -> Answer:
        """Calls it with vLLM's scheduler, in the core's process."""
        answers: list[Answer] = self._examiner.engine.run_function("scheduler", function)
        return answers[0]

    def in_workers(self, function: Callable[[Any], Answer]) -> list[Answer]:
        """Calls it with each of vLLM's workers, and gives the results in the order of their ranks."""
        return self._examiner.engine.run_function("workers", function)

    def check(self, name: str) -> list[Finding]:
        """Carries out one of the checks that a suite can name."""
        __tracebackhide__ = True
        result, covered = self._examiner.carry_out(name, self._ask)
        _require_covered(result, covered)
        return list(dict.fromkeys(result.findings))

    def fail_on(self, findings: Iterable[Finding], *, warnings: bool = False) -> None:
        """Fails the test if there is an error among these findings."""
        __tracebackhide__ = True
        if failing := list(findings) if warnings else errors(findings):
            raise FindingsError(failing)

    def _tokens(self, prompt: str | Sequence[int]) -> Sequence[int]:
        return self._examiner.engine.encode(prompt) if isinstance(prompt, str) else prompt

    def _general(self, name: str) -> Workload:
        """One that does not fit is a gap. Only if that is waived is the test skipped."""
        __tracebackhide__ = True
        if name not in general.ALL:
            raise SetupError(f"Unknown workload {name!r}. Use {', '.join(general.ALL)}.")
        examination = self._examiner.examination
        try:
            sizing.require_features(name, examination.spec, examination.sizes)
            return general.build(name, examination.sizes, examination.settings.seed)
        except MisfitError as misfit:
            subject, reason = subjects.workload(name), str(misfit)
        found = self._examiner.examine(name, [subject], lambda result: result.gap(subject, reason), self._ask)
        _require_covered(*found)
        raise NotRunError(reason)

    def _run(self, workload: Workload, against_reference: bool, is_general: bool = False) -> Run:
        __tracebackhide__ = True
        examination = self._examiner.examination
        demands.require_valid(workload, examination.sizes, EVENTS)
        run = general_runs.run(examination, workload) if is_general else examination.run(workload)
        went_wrong = any(
            each.check != "ledger" and each.rule not in reasons.RULES for each in errors(run.findings)
        )

        def judge(result: Result) -> None:
            ledger.take(examination, run, result)
            if run.missed_aim:
                result.gap(subjects.workload(workload.name), run.missed_aim)
            if against_reference and not went_wrong:
                comparison.compare(examination, self._ask, run, result)
                power.require(examination, self._ask, [run], result)

        owed = ledger.owed_groups(examination)
        result, covered = self._examiner.examine(workload.name, owed, judge, self._ask)
        run.findings = result.findings
        if went_wrong or examination.engine.crash:
            self.fail_on(run.findings)
        _require_covered(result, covered)
        return run


def _require_covered(result: Result, covered: Coverage) -> None:
    """An error that was found says more than a gap, so the test gets to assert it."""
    __tracebackhide__ = True
    if covered.gaps and not errors(result.findings):
        raise SetupError(covered.describe_gaps())
