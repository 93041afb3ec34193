import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_kvguard.conformance import judge
from pytest_kvguard.conformance.catalogue import TRIALS
from pytest_kvguard.conformance.judge import Pair
from pytest_kvguard.domain.errors import KernelRuleError, MissingKernelError
from pytest_kvguard.inside.conformance import lab
from pytest_kvguard.support.raised import Raised
from pytest_kvguard.support.trial_results import Output, Result
from pytest_kvguard.virtual_gpu.kernels import rules

seeded = settings(derandomize=True, deadline=None, database=None)


def answer(values, dtype="bfloat16", tolerance=0.025):
    return Result("answered", {"out": Output(dtype, np.array(values, dtype=float), tolerance)})


RIGHT, WRONG = answer([1, 2]), answer([2, 1])
REFUSED, CRASHED, BROKE = (Result(state, message=state) for state in ("refused", "crashed", "broke"))
CONTROL = Pair(RIGHT, RIGHT)


@pytest.mark.parametrize(
    ("reference", "real", "problem"),
    [
        (RIGHT, answer([1.04, 2]), None),
        (answer([0, 0]), answer([0, 0]), None),
        (RIGHT, answer([1.06, 2]), "1 of 2 values of out differ. At [0]"),
        (answer([[100, 0], [1, 0]]), answer([[100, 0], [1, 0.1]]), "At [1, 1]"),
        (answer([0, 0]), answer([0, 1e-9]), "differ"),
        (answer([1, 2], tolerance=0), answer([1, 2 + 1e-9]), "differ"),
        (answer([1, math.nan]), answer([1, math.nan]), "differ"),
        (answer([1, math.inf]), answer([1, math.inf]), "differ"),
        (RIGHT, answer([1, 2], "float16"), "float16 (2,) from the real kernel"),
        (RIGHT, answer([[1, 2]]), "(1, 2) from the real kernel"),
        (RIGHT, Result("answered"), "and the real kernel []"),
        (answer([]), answer([]), "anything to compare"),
        (RIGHT, REFUSED, "lacks a rule"),
        (REFUSED, RIGHT, "invents a rule"),
        (REFUSED, REFUSED, "Both refuse"),
        (RIGHT, CRASHED, "real kernel did not run"),
        (BROKE, RIGHT, "reference did not run"),
    ],
)
def test_a_legal_input(reference, real, problem):
    found = judge.legal(Pair(reference, real))
    assert problem in found if problem else found is None


@pytest.mark.parametrize(
    ("reference", "real", "control", "is_silent", "problem"),
    [
        (REFUSED, REFUSED, CONTROL, False, None),
        (REFUSED, CRASHED, CONTROL, False, None),
        (REFUSED, WRONG, CONTROL, True, None),
        (REFUSED, answer([1, math.nan]), CONTROL, True, None),
        (REFUSED, REFUSED, CONTROL, True, None),
        (REFUSED, RIGHT, CONTROL, True, "invents a rule"),
        (REFUSED, WRONG, CONTROL, False, "invents a rule"),
        (RIGHT, REFUSED, CONTROL, False, "lacks a rule"),
        (RIGHT, WRONG, CONTROL, True, "lacks a rule"),
        (REFUSED, BROKE, CONTROL, False, "real kernel failed, but not by refusing"),
        (BROKE, REFUSED, CONTROL, False, "reference failed, but not by refusing"),
        (REFUSED, REFUSED, Pair(RIGHT, REFUSED), False, "control"),
        (REFUSED, CRASHED, Pair(RIGHT, CRASHED), False, "control"),
        (REFUSED, WRONG, Pair(RIGHT, WRONG), True, "control"),
    ],
)
def test_an_illegal_input(reference, real, control, is_silent, problem):
    found = judge.illegal(Pair(reference, real), control, is_silent)
    assert problem in found if problem else found is None


def test_a_reference_that_computes_no_answer_agrees_with_nothing():
    accepted = Result("accepted", message="no reference for nvfp4")
    assert "computes no answer" in judge.legal(Pair(accepted, RIGHT))
    assert "lacks a rule" in judge.legal(Pair(accepted, REFUSED))


def test_an_assumption():
    assert judge.assumed(answer(2), {"out": 2}) is None
    assert "this GPU gives {'out': 1.0}" in judge.assumed(answer(1), {"out": 2})
    assert "did not run" in judge.assumed(REFUSED, {"out": 2})


@seeded
@given(st.lists(st.floats(-1e6, 1e6), min_size=1, max_size=20), st.data())
def test_any_value_that_is_moved_or_lost_shows(values, data):
    assert judge.legal(Pair(answer(values), answer(values))) is None
    changed, index = list(values), data.draw(st.integers(0, len(values) - 1))
    changed[index] += data.draw(st.sampled_from([math.nan, math.inf, 0.03 * max(map(abs, values)) + 1e-9]))
    assert f"At [{index}]" in judge.legal(Pair(answer(values), answer(changed)))


@pytest.mark.parametrize(
    ("error", "state"),
    [
        (KernelRuleError("pages hold 64 tokens"), "refused"),
        (RuntimeError("block_table must have dtype torch.int32"), "refused"),
        (ValueError("Invalid page_size: 256"), "refused"),
        (AssertionError(), "refused"),
        (TypeError("got an unexpected keyword argument"), "broke"),
        (ImportError("libcuda.so.1"), "broke"),
        (MissingKernelError("a kernel"), "accepted"),
        (RuntimeError("Ninja build failed."), "broke"),
        (RuntimeError("NVCC compilation failed"), "broke"),
        (RuntimeError("_C::op() Expected a value of type 'int' for argument 'size'"), "broke"),
        (torch.OutOfMemoryError("no room"), "broke"),
    ],
)
def test_only_a_kernels_own_check_is_a_refusal(error, state):
    raised = Raised.of(error)
    assert Result.of_exception(raised, in_kernel=True, device_works=True).state == state
    assert Result.of_exception(raised, in_kernel=False, device_works=True).state == "broke"
    assert Result.of_exception(raised, in_kernel=True, device_works=False).state != "refused"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tokens", [2, 77, 611])
def test_the_tolerance_leaves_room_for_a_kernels_rounding(dtype, tokens):
    """This kernel rounds its weights, and the partial results of two splits, to the inputs' dtype."""
    generator = torch.Generator().manual_seed(tokens)
    query, keys, values = (
        torch.randn(count, 64, generator=generator).to(dtype).float() for count in (4000, tokens, tokens)
    )
    scores = query @ keys.T * lab.softmax_scale(64)
    rounded = 0
    for part, part_values in zip(scores.chunk(2, dim=1), values.chunk(2), strict=True):
        weights = (part - part.amax(1, keepdim=True)).exp()
        partial = (weights.to(dtype).float() @ part_values / weights.sum(1, keepdim=True)).to(dtype)
        rounded += partial * (part.logsumexp(1) - scores.logsumexp(1)).exp()[:, None]
    sides = (scores.softmax(1) @ values, rounded)
    pair = Pair(*(Result("answered", {"out": lab.close(side.to(dtype))}) for side in sides))
    assert 0 < judge.share_of_tolerance(pair) < 0.5


def test_each_trial_has_its_own_id_and_each_violation_changes_the_input():
    assert len({trial.id for trial in TRIALS}) == len(TRIALS)
    for trial in TRIALS:
        assert not trial.violation.items() & trial.settings.items(), trial.id


@pytest.mark.parametrize(
    ("call", "state"),
    [
        (lambda: rules.require(False, "kernel", "pages hold 64 tokens"), "refused"),
        (lambda: rules.output("kernel", None, (-1,), torch.float16), "broke"),
    ],
)
def test_a_reference_refuses_by_a_rule_and_not_by_tripping(call, state):
    with pytest.raises(RuntimeError) as caught:
        call()
    assert Result.of_exception(Raised.of(caught.value), in_kernel=True, device_works=True).state == state
