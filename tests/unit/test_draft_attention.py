"""A drafter's attention, set beside torch's over the same cache."""

import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from ledgers import BLOCKS, TOKENS, Memory, broken, honest_pass, step

from pytest_kvguard.inside.ledger.ledger import Ledger
from pytest_kvguard.inside.ledger.operations import Attention

LENGTH, HEADS, SIZE, SCALE = 7, 4, 16, 0.5
CAUSAL = np.tri(LENGTH, dtype=bool)
FIRST_PASS = [("attention-matches-cache", "drafter", "first-pass")]


def findings(mask=CAUSAL, spoil=None, is_causal=True, is_latent=False, seed=0, dtype=torch.float16):
    """The drafter's kernel has that mask, and rounds to that dtype."""
    generator = torch.Generator().manual_seed(seed)
    queries = torch.randn(LENGTH, HEADS, SIZE, generator=generator).to(dtype)
    keys, values = torch.randn(2, 20, 1 if is_latent else 2, SIZE, generator=generator).to(dtype)
    sides = [keys] if is_latent else [keys, values]
    values = keys[..., : SIZE // 2] if is_latent else values

    ledger, memory = Ledger(), Memory()
    ledger.admit("a", TOKENS[:LENGTH])
    batch, operations = step(("a", TOKENS[:LENGTH], 0, BLOCKS))
    assert ledger.step(dataclasses.replace(batch, owned={"a": [BLOCKS]}), operations) == []
    operation = honest_pass(memory, 0, range(LENGTH), TOKENS[1 : LENGTH + 1])
    slots = operation.slot_mapping
    for slot in slots:
        memory.write(slot, [slot])
    by_head = [each.transpose(0, 1) for each in (queries, keys[slots], values[slots])]
    outputs = torch.nn.functional.scaled_dot_product_attention(
        *by_head, torch.tensor(mask), scale=SCALE, enable_gqa=True
    )
    attention = Attention(
        layer="draft.0",
        is_seen=np.ones(LENGTH, dtype=bool),
        queries=queries.float().numpy(),
        outputs=outputs.transpose(0, 1).float().numpy(),
        cached=lambda asked: [side[asked].float().numpy() for side in sides],
        scale=SCALE,
        is_causal=is_causal,
        rounding=torch.finfo(dtype).eps,
    )
    if spoil:
        spoil(attention)
    return broken(ledger.draft([dataclasses.replace(operation, attention=(attention,))]))


@given(st.integers(0, 1000), st.booleans(), st.booleans(), st.sampled_from([torch.float16, torch.bfloat16]))
def test_rounding_alone_is_silent(seed, is_causal, is_latent, dtype):
    assert findings(CAUSAL | (not is_causal), None, is_causal, is_latent, seed, dtype) == []


@pytest.mark.parametrize("is_latent", [False, True])
@pytest.mark.parametrize(
    ("mask", "is_causal"),
    [
        (np.tri(LENGTH, k=1, dtype=bool), True),
        (CAUSAL & ~np.tri(LENGTH, k=-(LENGTH - 1), dtype=bool), True),  # the last query loses the first key
        (CAUSAL, False),
    ],
)
def test_a_wrong_mask_is_found(mask, is_causal, is_latent):
    assert findings(mask, is_causal=is_causal, is_latent=is_latent) == FIRST_PASS


@pytest.mark.parametrize("value", [0, np.nan])
def test_one_head_that_is_left_unwritten_is_found(value):
    def spoil(attention):
        attention.outputs[-1, -1] = value

    assert findings(spoil=spoil) == FIRST_PASS


def test_a_query_that_the_probe_did_not_see_is_not_judged():
    def spoil(attention):
        attention.is_seen[3:] = False
        attention.outputs[3:] = 0

    assert findings(spoil=spoil) == []


def test_a_query_that_is_not_finite_is_found():
    def spoil(attention):
        attention.queries[-1] = attention.outputs[-1] = np.nan

    assert findings(spoil=spoil) == [("attention-matches-cache", "drafter", "not-finite")]
