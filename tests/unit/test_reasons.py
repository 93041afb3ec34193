"""What a client is told of its request."""

import pytest

from pytest_kvguard import Request, Workload
from pytest_kvguard.checks import reasons, standing_bugs
from pytest_kvguard.domain import verdict
from pytest_kvguard.domain.schedule import Completion, Scheduled, Sizes, Step, Trace

SIZES = Sizes(16, 16, 64, 4, 8, 32, 512)
PROMPT = list(range(20))
LENGTH, REPETITION, STALE = (
    ("length", None),
    ("repetition", "repetition_detected"),
    ("length", "repetition_detected"),
)


def findings(told, cached_tokens=16, **asked):
    requests = [Request(name="before", prompt=[1]), Request(name="a", prompt=PROMPT, wave=1, **asked)]
    completions = [
        Completion("before", [1]),
        Completion("a", PROMPT, [7], finished=True, reasons=told, cached_tokens=cached_tokens),
    ]
    completions[0].reasons = REPETITION
    trace = Trace(completions, [Step([Scheduled("a", 16, 4, 0, True, [])], [])], 50)
    return reasons.check(Workload("mine", requests), trace, SIZES)


@pytest.mark.parametrize(
    ("stop_after", "right", "wrong"),
    [
        (None, [LENGTH], [REPETITION, STALE]),
        (1, [("stop", 7)], [("stop", None), LENGTH]),
        (2, [REPETITION], [("repetition", None), LENGTH]),
        (4, [REPETITION, LENGTH], [("stop", 7)]),
        (5, [LENGTH], [REPETITION]),
    ],
)
def test_a_request_ends_for_its_reason(stop_after, right, wrong):
    for told in right + wrong:
        rules = [each.rule for each in findings(told, stop_after=stop_after)]
        assert rules == (["ends-for-its-reason"] if told in wrong else [])


def test_a_client_is_told_of_its_hit():
    assert [each.rule for each in findings(LENGTH, cached_tokens=0)] == ["hit-is-reported"]


@pytest.mark.parametrize(
    ("told", "continues", "outcome"),
    [(STALE, "before", "known-failure"), (STALE, None, "failed"), (("length", 7), "before", "failed")],
)
def test_only_the_reason_of_a_streams_last_turn_is_the_known_failure(told, continues, outcome):
    found = findings(told, continues=continues)
    assert verdict.of_findings(found, standing_bugs.in_this_release()).outcome == outcome
