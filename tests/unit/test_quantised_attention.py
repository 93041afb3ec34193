"""Attention over a quantised cache, set beside torch's."""

import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pytest_kvguard.inside.ledger.cache_formats import FORMATS, rounded
from pytest_kvguard.inside.ledger.quantised_attention import Given, Layer, Shadow

LENGTH, HEADS, SIZE, SCALE = 12, 4, 64, 0.05
CAUSAL = np.tri(LENGTH, dtype=bool)
FP16 = torch.finfo(torch.float16).eps


def problems(name, seed=0, mask=CAUSAL, spoil=lambda keys, values: (keys, values), is_raw=False, **layer):
    """A kernel with that mask runs the last 5 positions, over what `spoil` makes of the cache."""
    form, random = FORMATS[name], np.random.default_rng(seed)
    queries = random.normal(size=(LENGTH, HEADS, SIZE))
    keys, values = random.normal(size=(2, LENGTH, 2, SIZE))
    held = [form.keys(form.turned(keys), 0), form.values(values, 0)]
    asking = form.turned(queries) if is_raw else form.queries(form.turned(queries), 0)
    if is_raw:
        held[0][-5:], held[1][-5:] = form.turned(keys)[-5:], values[-5:]
    by_head = [torch.tensor(each).transpose(0, 1) for each in (asking, *spoil(*held))]
    attend = torch.nn.functional.scaled_dot_product_attention
    outputs = (
        attend(*by_head, torch.tensor(mask), scale=SCALE, enable_gqa=True).transpose(0, 1).half().numpy()
    )

    shadow, slots = Shadow(Layer(form, SCALE, FP16, **layer)), 40 - np.arange(LENGTH)
    first = Given(queries[:-5], keys[:-5], values[:-5], outputs[:-5], slots[:-5])
    shadow.write(first)
    list(shadow.problems(first))
    assert shadow.compared == 0  # it can be served with no cache
    step = Given(queries[-5:], keys[-5:], values[-5:], outputs[-5:], slots)
    shadow.write(step)
    found = list(shadow.problems(step))
    assert shadow.compared == 5
    assert not list(shadow.problems(dataclasses.replace(step, slots=slots + 99)))  # never written
    assert shadow.compared == 5
    return found


@given(st.sampled_from(list(FORMATS)), st.integers(0, 999), st.booleans())
def test_an_honest_kernel_is_silent_whether_or_not_it_rounds_the_steps_own_tokens(name, seed, is_raw):
    assert problems(name, seed, is_raw=is_raw) == []


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    "broken",
    [
        {"mask": CAUSAL & (np.arange(LENGTH) != 3) | np.eye(LENGTH, dtype=bool)},
        {"mask": np.tri(LENGTH, k=1, dtype=bool)},
        {"spoil": lambda keys, values: (keys, values + 0.1)},
        {"spoil": lambda keys, values: (np.roll(keys, 1, axis=-1), values)},
        {"spoil": lambda keys, values: (keys, values * np.nan)},
        {"sinks": np.full(HEADS, 2.0)},
        {"window": 6},
    ],
)
def test_a_fault_that_is_smaller_than_the_quantising_is_named(name, broken):
    (problem,) = problems(name, **broken)
    assert "as rounding explains" in problem


def test_a_window_is_followed():
    assert problems("int8_per_token_head", mask=CAUSAL & ~np.tri(LENGTH, k=-6, dtype=bool), window=6) == []


@given(st.lists(st.floats(-448, 448, width=32), min_size=1, max_size=50))
def test_fp8_keys_are_within_their_slack_of_torchs(numbers):
    middle, slack = rounded(FORMATS["turboquant_k8v4"].keys, np.array(numbers))
    theirs = torch.tensor(numbers).to(torch.float8_e4m3fn).double().numpy()
    assert (np.abs(theirs - middle) <= slack).all()
