import contextlib
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_kvguard import Request, Workload
from pytest_kvguard.checks import events
from pytest_kvguard.checks.examination import Run
from pytest_kvguard.checks.logprobs import deviations as logprobs
from pytest_kvguard.domain.errors import NotRunError, SetupError
from pytest_kvguard.domain.schedule import Completion, Ending, Scheduled, Sizes, Step, Trace
from pytest_kvguard.fuzz import scenarios
from pytest_kvguard.fuzz.shrink import shrink
from pytest_kvguard.tools import other_methods
from pytest_kvguard.workloads import demands, general

SIZES = Sizes(16, 16, 64, 4, 8, 32, 512, drafts=2)


@given(
    block=st.sampled_from([16, 32, 48, 64, 256]),
    blocks=st.integers(2, 40),
    groups=st.integers(1, 2),
    drafter=st.sampled_from([None, "ngram", "mtp"]),
    seed=st.integers(0, 99),
)
def test_every_workload_fits_the_engine_or_says_why_not(block, blocks, groups, drafter, seed):
    sizes = Sizes(
        block,
        16,
        block * blocks,
        blocks * groups,
        8,
        128,
        512,
        drafts=3 * bool(drafter),
        drafter=drafter,
        groups=groups,
        sliding_window=40,
        prompt_lookup=3,
    )
    workloads = [scenarios.schedule(sizes, str(seed))]
    for name in general.ALL:
        with contextlib.suppress(NotRunError):
            workloads.append(general.build(name, sizes, seed))
            assert workloads[-1] == general.build(name, sizes, seed)
    assert len(workloads) > 3
    for workload in workloads:
        demands.require_valid(workload, sizes, events.EVENTS)


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"prompt": []}, "empty"),
        ({"prompt": [1], "stop_after": 2}, "just one allowed token"),
        ({"prompt": [1] * 63}, "does not fit"),
        ({"prompt": [512]}, "outside"),
        ({"prompt": [1], "follows": "a"}, "earlier wave"),
    ],
)
def test_a_mistaken_workload_is_not_blamed_on_vllm(request_, message):
    with pytest.raises(SetupError, match=message):
        demands.require_valid(Workload("mine", [Request(name="a", **request_)]), SIZES, events.EVENTS)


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
    ("second", "fails"),
    [({5: -1.01}, False), ({5: -1.1}, True), ({5: math.nan}, True), ({6: -1.0}, True), ({}, True)],
)
def test_logprobs_never_pass_on_what_they_could_not_compare(second, fails):
    completion = Completion("a", [0] * 31, [5, 5], [{5: -1.0}, second])
    found = logprobs.deviations([completion], [[{5: -1.0}, {5: -1.0}]])
    findings = logprobs.check("w", found, logprobs.tolerance("float16"), 16, "transformers")
    assert [
        "'a' first goes wrong at position 32 (its block 2, offset 0)" in finding.message
        for finding in findings
    ] == [True] * fails


def test_the_other_methods_look_only_at_the_first_difference():
    top = {token: -float(token) for token in range(1, 8)}
    swapped, far = {**top, 2: -0.5}, {**top, 7: -0.5}
    verdicts = [
        [
            method([Completion("a", [0], [max(ours, key=ours.get)], [ours])], [[top]])
            for method in (other_methods.greedy_tokens_differ, other_methods.top_five_rule_fails)
        ]
        for ours in (top, swapped, far)
    ]
    assert verdicts == [[False, False], [True, False], [True, True]]


@pytest.mark.parametrize("method", [other_methods.greedy_tokens_differ, other_methods.top_five_rule_fails])
@pytest.mark.parametrize(("allowed", "fails"), [([7], False), (None, True)])
def test_the_other_methods_do_not_blame_the_engine_for_a_forced_token(method, allowed, fails):
    top = {token: -float(token) for token in range(1, 8)}
    requests = [Request(name="a", prompt=[0], allowed_token_ids=allowed), Request(name="b", prompt=[0])]
    completions = [Completion("b", [0], [1], [top]), Completion("a", [0], [7], [top])]
    run = Run(Workload("w", requests), completions, [], references=[[top], [top]])
    assert method(*other_methods.freely_decoded(run)) == fails


def test_shrinking_keeps_just_what_the_failure_needs():
    workload = Workload(
        "w", [Request(name=str(index), prompt=[1], max_tokens=5, step=index) for index in range(8)]
    )
    smallest = shrink(
        workload, lambda tried: {("2", 2), ("5", 5)} <= {(r.name, r.step) for r in tried.requests}
    )
    assert [(r.name, r.step, r.max_tokens) for r in smallest.requests] == [("2", 2, 1), ("5", 5, 1)]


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


@pytest.mark.parametrize(("hit", "expected"), [(16, []), (0, ["request-finishes"])])
def test_only_a_request_that_hit_a_failing_loads_blocks_may_share_its_error(hit, expected):
    prompt = list(range(5, 25))
    requests = [Request(name="a", prompt=prompt, fails_to_load=True), Request(name="b", prompt=prompt)]
    ended = [Completion(name, prompt, finished=True, failed=True) for name in "ab"]
    shares = [Scheduled("a", 16, 4, 0, True, [1], loaded=16), Scheduled("b", hit, 20 - hit, 0, True, [2])]
    ran = Trace(ended, [Step(shares, [])], 9, ending=Ending(failed_loads=["a"], has_loads_in_steps=True))
    assert [finding.rule for finding in events.check(Workload("mine", requests), ran, SIZES)] == expected
