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
from pytest_kvguard.domain.schedule import Completion, Sizes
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
