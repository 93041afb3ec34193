"""Honest steps and passes to give a ledger, and a cache for them to write."""

import dataclasses

import numpy as np

from pytest_kvguard.domain.steps import Scheduled
from pytest_kvguard.inside.ledger.ledger import Ledger
from pytest_kvguard.inside.ledger.operations import (
    AttentionGroup,
    Batch,
    Bytes,
    DraftPass,
    Read,
    Write,
)

FULL = AttentionGroup(
    where="full",
    backend="SOME_BACKEND",
    kv_group=0,
    kind="full",
    span=0,
    num_blocks=64,
    block_size=4,
    kernel_block_size=4,
    kernel_block_stride=1,
)
TOKENS = list(range(100, 140))


def step(*rows, group=FULL, **scheduled):
    """An honest step. Each row is a request, the tokens it runs, their first position, and its blocks."""
    parts = group.block_size // group.kernel_block_size
    table = np.zeros((len(rows), 16 * parts), dtype=np.int32)
    positions, slots = [], []
    for row, (_, tokens, first, blocks) in enumerate(rows):
        entries = [block * group.kernel_block_stride + part for block in blocks for part in range(parts)]
        table[row, : len(entries)] = entries
        own = range(first, first + len(tokens))
        positions += own
        slots += [blocks[position // 4] * 4 + position % 4 for position in own]
    starts = np.cumsum([0] + [len(row[1]) for row in rows])
    lengths = np.array([row[2] + len(row[1]) for row in rows])
    asked = {
        name: dataclasses.replace(Scheduled(name, first, len(tokens), 0, False, []), **scheduled)
        for name, tokens, first, _ in rows
    }
    batch = Batch(list(asked), np.concatenate([row[1] for row in rows]), np.array(positions), asked)
    return batch, [
        Write(group, "target", "layer 0", np.array(slots)),
        Read(group, "target", table, starts, lengths),
    ]


def ledger_with(is_async=False, **prompts):
    ledger = Ledger(is_async=is_async)
    for name, prompt in prompts.items():
        ledger.admit(name, prompt)
    return ledger


def broken(findings):
    return [(finding.rule, *finding.facts) for finding in findings]


class Memory:
    """Two layers of one head. The first layer's value depends on its token alone, as a real one's does."""

    layers = ["layer 0", "layer 1"]
    first_head = 0
    is_layout_known = True

    def __init__(self):
        self.slots = np.full((256, 2, 1, 2), 7, dtype=np.uint64)

    def fingerprints(self, slots):
        return self.slots[slots]

    def write(self, slot, tokens):
        for layer, side in np.ndindex(2, 2):
            depends_on = tokens[-1:] if (layer, side) == (0, 1) else tokens
            self.slots[slot, layer, 0, side] = hash((layer, side, *depends_on)) % (1 << 63)

    def block(self, number):
        return self.slots[4 * number : 4 * number + 4]


DRAFTER = dataclasses.replace(FULL, where="the drafter's")
BLOCKS = [1, 2, 3, 4]


def honest_pass(memory, number, positions, tokens):
    slots = np.array([4 * BLOCKS[position // 4] + position % 4 for position in positions])
    return DraftPass(
        DRAFTER,
        "drafter's pass",
        number=number,
        slot_mapping=slots,
        block_table=np.array([[*BLOCKS, 0]]),
        query_start_loc=np.array([0, len(positions)]),
        seq_lens=np.array([positions.stop]),
        final_lengths=np.array([positions.stop]),
        max_model_len=64,
        bytes_left=Bytes(DRAFTER, "drafter's pass", memory, slots, memory.fingerprints(slots)),
        tokens=np.array(tokens),
        tokens_ahead=1,
    )
