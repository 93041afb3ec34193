"""What a trace shows to have happened, and whether its requests ended as they should."""

import dataclasses

import pytest

from pytest_kvguard import Request, Workload
from pytest_kvguard.checks import events
from pytest_kvguard.domain.schedule import Completion, Ending, Scheduled, Sizes, Step, Trace

SIZES = Sizes(16, 16, 64, 4, 8, 32, 512, drafts=2)


def trace(completions, *steps, preempted=()):
    return Trace(
        completions,
        [Step([Scheduled(*share) for share in shares], preempted) for shares in steps],
        50,
    )


def done(name, prompt, outputs=1, **state):
    return Completion(name, prompt, [0] * outputs, **{"finished": True, **state})


LONG = list(range(40))
FIRST = [("a", 0, 40, 0, True, [1, 2, 3])]


@pytest.mark.parametrize(
    ("event", "happens", "twin"),
    [
        (
            "whole-hit",
            trace([done("a", LONG), done("b", LONG)], FIRST, [("b", 32, 8, 0, True, [])]),
            trace([done("a", LONG), done("b", LONG)], FIRST, [("b", 0, 40, 0, True, [])]),
        ),
        (
            "partial-hit",
            trace([done("a", LONG), done("b", LONG[:20])], FIRST, [("b", 16, 4, 0, True, [])]),
            trace([done("a", LONG)], FIRST),
        ),
        ("abort", trace([done("a", LONG, aborted=True)], FIRST), trace([done("a", LONG, aborted=True)])),
        (
            "preemption",
            trace([done("a", LONG)], FIRST, FIRST, preempted=["a"]),
            trace([done("a", LONG)], FIRST, preempted=["a"]),
        ),
        (
            "last-position",
            trace([done("a", LONG)], [("a", 0, 63, 0, True, [])]),
            trace([done("a", LONG)], FIRST),
        ),
        (
            "decode-across-boundary",
            trace([done("a", LONG)], FIRST, [("a", 48, 1, 0, False, [])]),
            trace([done("a", LONG)], FIRST, [("a", 47, 1, 0, False, [])]),
        ),
        (
            "draft-accepted",
            trace([done("a", LONG, 5)], FIRST, [("a", 40, 3, 2, False, [])], [("a", 43, 1, 0, False, [])]),
            trace([done("a", LONG, 3)], FIRST, [("a", 40, 3, 2, False, [])], [("a", 41, 1, 0, False, [])]),
        ),
        (
            "draft-accepted",  # an asynchronous scheduler counts drafts as accepted until it hears otherwise
            trace([done("a", LONG, 4)], FIRST, [("a", 40, 3, 2, False, [])], [("a", 43, 3, 2, False, [])]),
            trace([done("a", LONG, 3)], FIRST, [("a", 40, 3, 2, False, [])], [("a", 43, 3, 2, False, [])]),
        ),
        (
            "draft-rejected",  # in the twin, max_tokens cuts the last accepted drafts off
            trace([done("a", LONG, 5)], FIRST, [("a", 40, 3, 2, False, [])], [("a", 42, 3, 2, False, [])]),
            trace([done("a", LONG, 5)], FIRST, [("a", 40, 3, 2, False, [])], [("a", 43, 3, 2, False, [])]),
        ),
        (
            "unequal-decodes",
            trace(
                [done("a", LONG), done("b", LONG)], [("a", 40, 3, 2, False, []), ("b", 38, 2, 0, False, [])]
            ),
            trace(
                [done("a", LONG), done("b", LONG)], [("a", 40, 3, 2, False, []), ("b", 36, 4, 0, False, [])]
            ),
        ),
        (
            "several-chunks",
            trace(
                [done("a", LONG), done("b", LONG)], [("a", 32, 8, 0, False, []), ("b", 0, 24, 0, True, [])]
            ),
            trace([done("a", LONG), done("b", LONG)], [*FIRST, ("b", 0, 24, 0, True, [])]),
        ),
        (
            "chunk-beside-decode",
            trace(
                [done("a", LONG), done("b", LONG)], [("a", 40, 1, 0, False, []), ("b", 0, 24, 0, True, [])]
            ),
            trace(
                [done("a", LONG), done("b", LONG)], [("a", 40, 1, 0, False, []), ("b", 0, 40, 0, True, [])]
            ),
        ),
        (
            "eviction",
            trace(
                [done("a", LONG), done("x", [9]), done("b", LONG)],
                FIRST,
                [("x", 0, 1, 0, True, [1])],
                [("b", 0, 40, 0, True, [])],
            ),
            trace(
                [done("a", LONG), done("x", [9]), done("b", LONG)],
                FIRST,
                [("x", 0, 1, 0, True, [4])],
                [("b", 0, 40, 0, True, [])],
            ),
        ),
    ],
)
def test_an_event_is_seen_only_when_it_happened(event, happens, twin):
    assert event in events.observed(happens, SIZES, Workload("any", []))
    assert event not in events.observed(twin, SIZES, Workload("any", []))


@pytest.mark.parametrize(
    ("ran", "aims", "rules"),
    [
        (trace([done("a", LONG)], FIRST), [], []),
        (trace([done("a", LONG)], FIRST), ["preemption"], ["event-happened"]),
        (trace([done("a", LONG, 0, finished=False)]), [], ["request-finishes"]),
        (trace([done("a", LONG, 0)], FIRST), [], ["request-finishes"]),
    ],
)
def test_a_workload_must_finish_and_prove_its_event(ran, aims, rules):
    workload = Workload("w", [Request(name="a", prompt=LONG, max_tokens=1)], aims)
    assert [finding.rule for finding in events.check(workload, ran, SIZES)] == rules


@pytest.mark.parametrize(("outputs", "rules"), [(2, []), (3, ["request-finishes"])])
def test_a_request_that_is_stopped_gives_no_token_more(outputs, rules):
    request = Request(name="a", prompt=LONG, max_tokens=5, allowed_token_ids=[0], stop_after=2)
    found = events.check(Workload("w", [request]), trace([done("a", LONG, outputs)], FIRST), SIZES)
    assert [finding.rule for finding in found] == rules


@pytest.mark.parametrize(
    ("steps", "facts"),
    [
        ([], ("never-scheduled",)),
        ([FIRST, FIRST], ()),
        ([FIRST, [], FIRST, []], ("preempted-alone",)),
    ],
)
def test_a_stall_says_how_it_came_about(steps, facts):
    ran = trace([done("a", LONG, 0, finished=False)], *steps, preempted=["a"])
    (finding,) = events.check(Workload("w", [Request(name="a", prompt=LONG)]), ran, SIZES)
    assert finding.facts == facts


@pytest.mark.parametrize(
    ("preempted", "failed", "expected"),
    [
        (["a"], True, []),
        (["a"], False, ["failed-load-follows-policy"]),
        ([], True, ["failed-load-follows-policy"]),
    ],
)
def test_a_load_may_fail_after_outputs_only_in_a_preempted_request(preempted, failed, expected):
    workload = Workload("mine", [Request(name="a", prompt=[5, 6], max_tokens=2, fails_to_load=True)])
    ended = Completion("a", [5, 6], [7], finished=True, failed=failed)
    steps = [Step([Scheduled("a", 0, 2, 0, True, [1])], []), Step([], preempted)]
    ran = Trace([ended], steps, 9, ending=Ending(failed_loads=["a"]))
    assert [finding.rule for finding in events.check(workload, ran, SIZES)] == expected


@pytest.mark.parametrize(("failed", "expected"), [("ab", []), ("a", ["event-happened"])])
def test_one_failed_load_does_not_stand_for_two(failed, expected):
    requests = [Request(name=name, prompt=[5, 6], max_tokens=1, fails_to_load=True) for name in "ab"]
    ended = [
        Completion(name, [5, 6], [] if name in failed else [7], finished=True, failed=name in failed)
        for name in "ab"
    ]
    ran = Trace(ended, [], 9, ending=Ending(failed_loads=list(failed)))
    workload = Workload("mine", requests, events=["failed-load", "each-load-fails"])
    assert [finding.rule for finding in events.check(workload, ran, SIZES)] == expected


@pytest.mark.parametrize(("hit", "expected"), [(16, []), (0, ["request-finishes"])])
def test_only_a_request_that_hit_a_failing_loads_blocks_may_share_its_error(hit, expected):
    prompt = list(range(5, 25))
    requests = [Request(name="a", prompt=prompt, fails_to_load=True), Request(name="b", prompt=prompt)]
    ended = [Completion(name, prompt, finished=True, failed=True) for name in "ab"]
    shares = [Scheduled("a", 16, 4, 0, True, [1], loaded=16), Scheduled("b", hit, 20 - hit, 0, True, [2])]
    ran = Trace(ended, [Step(shares, [])], 9, ending=Ending(failed_loads=["a"], has_loads_in_steps=True))
    assert [finding.rule for finding in events.check(Workload("mine", requests), ran, SIZES)] == expected


@pytest.mark.parametrize(
    ("stages", "second_step", "happens"),
    [(2, ("b", 40, 1), True), (1, ("b", 40, 1), False), (2, ("b", 39, 1), False), (2, ("a", 41, 1), False)],
)
def test_over_pipeline_stages_all_decode_if_they_take_turns(stages, second_step, happens):
    turns = trace(
        [done("a", LONG), done("b", LONG)], [("a", 40, 1, 0, False, [])], [(*second_step, 0, False, [])]
    )
    sizes = dataclasses.replace(SIZES, stages=stages)
    assert ("all-decoding" in events.observed(turns, sizes, Workload("turns", []))) == happens
