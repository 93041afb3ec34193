import dataclasses

import pytest
from scipy import stats

from pytest_kvguard.accuracy import gate, statistics
from pytest_kvguard.accuracy.baseline import Result
from pytest_kvguard.accuracy.gate import Gate
from pytest_kvguard.domain.answers import Answer
from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.domain.settings import Gsm8k

PUBLISHED = {"score": 0.671, "questions": 1000, "shots": 5, "floor": 0.617, "source": "CI"}


def answers(correct, total, answered=None):
    answered = total if answered is None else answered
    return [
        Answer(f"q{i}", f"h{i}", f"now {i}", i < answered, i < correct, i < correct) for i in range(total)
    ]


def recorded(correct, total):
    return [Result(f"h{i}", "correct" if i < correct else "wrong", f"then {i}") for i in range(total)]


def failed(judge, results):
    return [verdict.rule for verdict in judge.verdicts(results) if verdict.failed]


def test_the_tests_are_scipys_exact_ones():
    assert statistics.paired_p(15, 4) == pytest.approx(stats.binomtest(15, 19, alternative="greater").pvalue)
    assert statistics.two_sample_p(50, 100, 671, 1000) == pytest.approx(
        stats.fisher_exact([[50, 50], [671, 329]], "less").pvalue
    )


def test_a_drop_of_three_and_a_half_points_is_seen_over_fifty_cases():
    level = statistics.FALSE_ALARM_BUDGET / (50 * 2)
    assert statistics.smallest_paired_drop(1319, 0.67, level) <= 0.035
    assert statistics.paired_power(1319, 0, level, 0.015) <= level


@pytest.mark.parametrize(("answered", "rules"), [(30, []), (29, ["answer-rate-floor"])])
def test_floors(answered, rules):
    assert (
        failed(Gate(Gsm8k(questions=100, min_answer_rate=0.3, min_accuracy=0.1)), answers(10, 100, answered))
        == rules
    )


def test_a_baseline_failure_shows_both_outputs():
    judge = Gate(Gsm8k(questions=200), recorded(120, 200))
    assert failed(judge, answers(115, 200)) == []
    (finding,) = gate.findings(judge.verdicts(answers(100, 200)), answers(100, 200), 200)
    assert finding.rule == "accuracy-baseline"
    assert all(
        text in finding.message
        for text in ("0.500", "baseline 0.600", "detects a drop of", "now 100", "then 100")
    )


def test_the_budget_is_shared_by_the_whole_matrix():
    judge = Gate(Gsm8k(questions=200), recorded(120, 200))
    assert failed(judge, answers(110, 200)) == ["accuracy-baseline"]
    assert failed(dataclasses.replace(judge, cases=50), answers(110, 200)) == []


@pytest.mark.parametrize(
    ("correct", "cases", "fails"), [(650, 1, False), (616, 1, True), (616, 5000, True), (617, 5000, False)]
)
def test_a_published_score_is_never_gated_more_loosely_than_at_its_source(correct, cases, fails):
    assert (
        bool(failed(Gate(Gsm8k(questions=1000, published=[PUBLISHED]), cases=cases), answers(correct, 1000)))
        == fails
    )


def test_a_published_score_needs_its_own_shots():
    with pytest.raises(ValueError, match="5 shots, not 2"):
        Gsm8k(shots=2, published=[PUBLISHED])


def test_only_garbage_stops_early():
    judge = Gate(Gsm8k(questions=1319, min_accuracy=0.55), recorded(800, 1319))
    assert judge.looks() == [32, 64, 128, 1319]
    assert failed(judge, answers(24, 32)) == []
    assert "accuracy-baseline" in failed(judge, answers(0, 32, answered=0))


def test_a_gate_that_cannot_fail_says_how_many_questions_it_needs():
    results = [Result("h", "correct" if i < 2 else "unanswered", "") for i in range(16)]
    judge = Gate(Gsm8k(questions=16, min_accuracy=0), results)
    verdicts = judge.verdicts(answers(2, 16, 2))
    assert {bool(verdict.powerless) and "powerless" in verdict.line for verdict in verdicts} == {True}
    with pytest.raises(SetupError, match="at least 64 questions"):
        judge.require_power()
    with pytest.raises(SetupError, match="nothing to gate on"):
        Gate(Gsm8k()).require_power()


@pytest.mark.parametrize(("bad", "severities"), [(0, []), (3, ["warning"]), (10, ["error"])])
def test_looping_and_empty_outputs_are_flagged(bad, severities):
    prose = (
        "She sells 16 - 3 - 4 = 9 eggs a day. At $2 each, "
        "that makes 9 * 2 = $18 at the farmers' market every day.\n#### 18"
    )
    outputs = (["\n\n", "and so on, " * 40] * 5)[:bad] + [prose] * (10 - bad)
    results = [Answer("q", "h", output, False, False, False) for output in outputs]
    assert [finding.severity for finding in gate.findings([], results, 10)] == severities
