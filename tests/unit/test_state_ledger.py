"""The ledger of states, on a pool where a state is the tuple of the tokens that it has taken in."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_kvguard.domain.steps import Scheduled
from pytest_kvguard.inside.ledger.ledger import Ledger
from pytest_kvguard.inside.ledger.operations import AttentionGroup, Batch, Read, StateUse, StoredState, Write

STATE = AttentionGroup(
    where="state",
    backend="GDN_ATTN",
    kv_group=0,
    kind="state",
    span=0,
    num_blocks=16,
    block_size=4,
    kernel_block_size=4,
    kernel_block_stride=1,
)
CHUNKED = dataclasses.replace(STATE, where="chunked", kind="chunked-local", span=8, chunk=8)
A, B = list(range(100, 140)), list(range(200, 240))


@dataclasses.dataclass
class Row:
    name: str
    tokens: list
    first: int
    block: int
    afresh: bool | None = None
    checkpoints: dict = dataclasses.field(default_factory=dict)  # tokens taken in: block
    drafts: int = 0
    is_stored: bool = True


class Engine:
    def __init__(self, **prompts):
        self.ledger, self.pool = Ledger(), {block: ("junk", block) for block in range(16)}
        for name, prompt in prompts.items():
            self.ledger.admit(name, prompt)

    def use(self, index, row):
        afresh = row.first == 0 if row.afresh is None else row.afresh
        found = self.pool.get(row.block, ())
        start, stored = () if afresh else found, []
        for count, block in {
            **row.checkpoints,
            len(row.tokens): row.checkpoints.get(len(row.tokens), row.block),
        }.items():
            before = self.pool.get(block, ())
            if row.is_stored:
                self.pool[block] = (*start, *row.tokens[:count])
            stored.append(StoredState(block, count, hash(before), hash(self.pool.get(block))))
        size = len(row.tokens)
        return StateUse(
            STATE, "target", "recurrent", index, size, row.block, afresh, hash(found), None, (*stored,)
        )

    def run(self, *rows, change=lambda uses: uses):
        uses = change([self.use(index, row) for index, row in enumerate(rows)])
        return [(each.rule, each.facts[-1]) for each in self.ledger.step(batch_of(*rows), uses)]


def batch_of(*rows):
    asked = {row.name: Scheduled(row.name, row.first, len(row.tokens), row.drafts, False, []) for row in rows}
    positions = [np.arange(row.first, row.first + len(row.tokens)) for row in rows]
    return Batch(list(asked), np.concatenate([row.tokens for row in rows]), np.concatenate(positions), asked)


@given(st.lists(st.integers(1, 9), min_size=2, max_size=4), st.permutations(range(1, 5)), st.data())
def test_any_chunks_are_silent_until_a_state_is_not_carried_to_its_next_block(chunks, blocks, data):
    def findings(skipped):
        engine, first, found = Engine(a=A), 0, []
        for index, count in enumerate(chunks):
            if index and index != skipped:
                engine.pool[blocks[index]] = engine.pool[blocks[index - 1]]
            found += engine.run(Row("a", A[first : first + count], first, blocks[index]))
            first += count
        return found

    assert findings(skipped=None) == []
    assert findings(data.draw(st.integers(1, len(chunks) - 1))) == [("state-holds-chain", "never-written")]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (Row("a", A[6:8], 6, 1), []),
        (Row("a", A[6:7], 6, 1, is_stored=False), [("scheduled-token-written", "unchanged")]),
        (Row("a", A[6:8], 6, 2), [("state-holds-chain", "other-chain")]),
        (Row("a", A[6:8], 6, 3), [("state-holds-chain", "wrong-position")]),
        (Row("a", A[6:8], 6, 9), [("state-holds-chain", "never-written")]),
        (Row("a", A[6:8], 6, 1, afresh=True), [("state-holds-chain", "initial-state-lost")]),
        (Row("a", A[6:8], 6, 0), [("null-block-untouched", "used")]),
        (Row("a", A[6:8], 6, 16), [("index-in-bounds", "block")]),
        (Row("new", B[9:12], 0, 2), []),
        (Row("new", B[9:12], 0, 2, afresh=False), [("state-holds-chain", "stale-on-reuse")]),
        (Row("new", B[9:12], 0, 9, is_stored=False), [("scheduled-token-written", "unchanged")]),
        (Row("hit", A[4:6], 4, 3), []),
        (Row("hit", A[4:6], 4, 1), [("cache-hit-holds-chain", "wrong-position")]),
        (Row("hit", A[4:6], 4, 2), [("cache-hit-holds-chain", "other-chain")]),
    ],
)
def test_a_row_must_start_from_the_state_of_its_own_tokens(row, expected):
    engine = Engine(a=A, b=B, new=B[9:], hit=A)
    assert engine.run(Row("a", A[:6], 0, 1, checkpoints={4: 3}), Row("b", B[:6], 0, 2)) == []
    assert engine.run(row) == expected


@pytest.mark.parametrize(("block", "expected"), [(2, []), (1, ["wrong-position"]), (3, ["wrong-position"])])
def test_after_drafts_it_is_the_state_of_the_last_accepted_token(block, expected):
    engine = Engine(a=A[:4])
    engine.run(Row("a", A[:4], 0, 1))
    assert engine.run(Row("a", [*A[4:6], 7], 4, 1, checkpoints={1: 1, 2: 2, 3: 3}, drafts=2)) == []
    assert [fact for _, fact in engine.run(Row("a", A[6:7], 6, block))] == expected


def test_a_preempted_request_starts_again_from_nothing():
    engine = Engine(a=A)
    engine.run(Row("a", A[:6], 0, 1))
    engine.ledger.preempt("a")
    assert engine.run(Row("a", A[:6], 0, 1)) == []  # the same bytes as before, and rightly so
    assert engine.run(Row("a", A[6:7], 6, 1)) == []


def test_a_token_that_repeats_may_leave_the_state_as_it_is():
    engine = Engine(a=[7] * 6)
    engine.run(Row("a", [7] * 4, 0, 1))
    assert engine.run(Row("a", [7], 4, 1, is_stored=False)) == []
    assert engine.run(Row("a", [7], 5, 1)) == []


def test_two_rows_may_not_share_a_block():
    assert Engine(a=A, b=B).run(Row("a", A[:3], 0, 1), Row("b", B[:3], 0, 1)) == [
        ("write-is-exclusive", "same-step")
    ]


@pytest.mark.parametrize(("block", "expected"), [(0, []), (5, [("write-is-exclusive", "padding")])])
def test_a_padding_row_writes_no_block(block, expected):
    def padded(uses):
        return [
            *uses,
            dataclasses.replace(uses[0], row=1, block=block, stored=(StoredState(block, 1, 0, 1),)),
        ]

    assert Engine(a=A).run(Row("a", A[:3], 0, 1), change=padded) == expected


@pytest.mark.parametrize(("tokens", "expected"), [(3, []), (2, [("scheduled-token-written", "token-count")])])
def test_each_part_of_a_state_takes_in_the_scheduled_tokens(tokens, expected):
    def with_convolution(uses):
        return [dataclasses.replace(uses[0], part="convolution", tokens=tokens, stored=()), *uses]

    assert Engine(a=A).run(Row("a", A[:3], 0, 1), change=with_convolution) == expected


def test_every_scheduled_row_reaches_the_state():
    found = Engine(a=A, b=B).run(Row("a", A[:3], 0, 1), Row("b", B[:3], 0, 2), change=lambda uses: uses[:1])
    assert found == [("scheduled-token-written", "token-count")]


@pytest.mark.parametrize(
    ("table", "lengths", "expected"),
    [
        ([[1, 2], [3, 0]], [8, 3], []),
        ([[1, 2], [1, 2]], [8, 3], ["read-holds-chain"]),
        ([[1, 2], [3, 0]], [8, 11], ["reads-whole-context"]),
        ([[1, 2]], [8], ["scheduled-token-written"]),
    ],
)
def test_chunked_attention_has_a_row_for_each_chunk(table, lengths, expected):
    operations = [
        Write(CHUNKED, "target", "layer 0", np.arange(4, 15)),
        Read(CHUNKED, "target", np.array(table), np.array([0, 8, 11]), np.array(lengths)),
    ]
    found = Engine(a=A).ledger.step(batch_of(Row("a", A[:11], 0, 0)), operations)
    assert [finding.rule for finding in found] == expected
