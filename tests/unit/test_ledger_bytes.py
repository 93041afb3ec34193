"""The ledger's other questions: who owns a block, and which bytes a slot holds."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ledgers import FULL, TOKENS, Memory, broken, step

from pytest_kvguard import Adapter
from pytest_kvguard.domain.dependencies import Dependencies
from pytest_kvguard.inside.ledger.book import Book
from pytest_kvguard.inside.ledger.ledger import Ledger
from pytest_kvguard.inside.ledger.operations import Bytes, Copy, Shard

PROMPT = TOKENS[:10]


class Rank:
    def __init__(self, book=None):
        self.memory, self.ledger, self.prompts = Memory(), Ledger(book=book), {}

    def run(self, name, tokens, first, blocks, kernel=None, owned=None, loaded=0, has_weights=True):
        """`kernel` may spoil what the step has written."""
        if name not in self.prompts:
            self.prompts[name] = tokens
            self.ledger.admit(name, tokens)
        batch, operations = step((name, tokens[first:], first, blocks), loaded=loaded)
        slots = operations[0].slot_mapping
        before = self.memory.slots.copy()
        for position, slot in enumerate(slots, first):
            self.memory.write(slot, tokens[: position + 1])
        if kernel:
            kernel(self.memory.slots, before)
        look = Bytes(
            FULL, "target", self.memory, np.sort(slots), before[np.sort(slots)], has_weights=has_weights
        )
        batch = dataclasses.replace(batch, owned={name: [blocks if owned is None else owned]})
        return broken(self.ledger.step(batch, [*operations, look]))

    def finish(self, name):
        self.ledger.finish(name)


@pytest.mark.parametrize(
    ("owned", "expected"),
    [
        ([1, 2, 3], []),
        ([0, 2, 3], [("block-is-owned", "read")]),
        ([1, 2, -1], [("block-is-owned", "written"), ("block-is-owned", "read")]),
    ],
    ids=["all", "freed-early", "written"],
)
def test_a_block_must_be_the_requests_own_though_it_still_holds_its_keys(owned, expected):
    rank = Rank()
    assert rank.run("a", PROMPT, 0, [1, 2, 3]) == []
    assert rank.run("a", [*PROMPT, 5], 10, [1, 2, 3], owned=owned) == expected


@given(slot=st.integers(4, 13), layer=st.integers(0, 1), side=st.integers(0, 1))
def test_any_part_of_a_slot_that_is_not_written_or_changes_later_is_found(slot, layer, side):
    def drop(slots, before):
        slots[slot, layer, 0, side] = before[slot, layer, 0, side]

    assert Rank().run("a", PROMPT, 0, [1, 2, 3], drop) == [("write-changes-bytes", "unchanged")]
    rank = Rank()
    assert rank.run("a", PROMPT, 0, [1, 2, 3]) == []
    rank.memory.slots[slot, layer, 0, side] += np.uint64(1)
    assert rank.run("a", [*PROMPT, 5], 10, [1, 2, 3]) == [("read-holds-bytes", "changed")]


def test_layers_that_share_memory_are_found():
    def alias(slots, _before):
        slots[:, 0] = slots[:, 1]

    assert Rank().run("a", PROMPT, 0, [1, 2, 3], alias) == [("write-changes-bytes", "layers-alike")]


@pytest.mark.parametrize("has_weights", [True, False])
def test_only_a_model_that_has_its_weights_must_change_a_slot(has_weights):
    def keep(slots, before):
        slots[:] = before

    assert bool(Rank().run("a", PROMPT, 0, [1, 2, 3], keep, has_weights=has_weights)) == has_weights


def test_the_same_token_may_leave_a_slot_as_it_was():
    rank = Rank()
    assert rank.run("a", PROMPT, 0, [1, 2, 3]) == []
    rank.finish("a")
    assert rank.run("b", [9, *PROMPT[1:]], 0, [1, 2, 3]) == []


@pytest.mark.parametrize("is_copied", [True, False])
def test_a_copy_that_the_scheduler_asks_for_must_be_made(is_copied):
    rank = Rank()
    rank.run("a", PROMPT, 0, [1, 2, 3])
    assert rank.ledger.step(None, [Copy(FULL, "target", np.array([2]), np.array([9]))]) == []
    if is_copied:
        rank.memory.block(9)[:] = rank.memory.block(2)
    assert rank.run("b", PROMPT, 8, [1, 9, 10]) == ([] if is_copied else [("read-holds-bytes", "changed")])


def test_in_an_unknown_layout_wrong_bytes_are_a_doubt_and_no_finding():
    rank = Rank()
    rank.memory.is_layout_known = False
    assert (rank.run("a", PROMPT, 0, [1, 2, 3]), rank.ledger.doubts) == ([], {})
    rank.memory.block(1)[:] = 0
    assert rank.run("a", [*PROMPT, 5], 10, [1, 2, 3]) == []
    assert "does not know how SOME_BACKEND lays out" in rank.ledger.doubts[0]


def loading(sources, book=None):
    """One engine computes blocks 1 and 2. Another, with its book, gets `sources` as blocks 5 and 6."""
    written = Book()
    first = Rank(written)
    first.run("a", PROMPT, 0, [1, 2, 3])
    if book is None:
        book = Book()
        book.merge(written)
    second = Rank(book)
    for block, source in zip((5, 6), sources, strict=True):
        second.memory.block(block)[:] = first.memory.block(source)
    assert second.run("b", PROMPT, 8, [5, 6, 7], loaded=8) == []
    return second


@pytest.mark.parametrize(
    ("sources", "fact"), [((1, 2), None), ((2, 1), "other-chain"), ((1, 30), "unknown-bytes")]
)
def test_a_load_is_judged_by_its_bytes(sources, fact):
    assert broken(loading(sources).ledger.conclude_loads()) == ([("load-holds-chain", fact)] if fact else [])


@pytest.mark.parametrize(
    ("failed", "steps_later", "is_excused"),
    [([5, 6], 1, True), ([5], 1, False), ([40], 1, False), ([5, 6], 20, False)],
)
def test_a_load_that_is_reported_as_failed_is_no_finding(failed, steps_later, is_excused):
    rank = loading((29, 30))
    for _ in range(steps_later):
        rank.ledger.step(None, [])
    rank.ledger.fail_loads(np.array(failed))
    assert bool(rank.ledger.conclude_loads()) != is_excused


def test_after_a_failed_load_the_request_must_go_back_and_nothing_may_hit_what_it_computed():
    def after_failure():
        rank = loading((1, 30))
        rank.ledger.fail_loads(np.array([6]))
        return rank

    assert after_failure().run("b", PROMPT, 4, [5, 6, 7], loaded=4) == []
    batch, operations = step(("b", [5, 5], 10, [5, 6, 7]), computed=4)
    assert broken(after_failure().ledger.step(batch, operations)) == [
        ("inputs-match-request", "position", "after-failed-load")
    ]
    rank = after_failure()
    rank.finish("b")
    assert rank.run("c", PROMPT, 8, [5, 6, 8]) == [("cache-hit-holds-chain", "failed-load")]


def test_a_block_that_loaded_before_the_failed_one_may_be_hit():
    rank = loading((1, 30))
    rank.ledger.fail_loads(np.array([6]))
    rank.finish("b")
    assert rank.run("c", PROMPT, 4, [5, 8, 9]) == []


def test_a_store_that_others_filled_is_a_doubt():
    rank = loading((1, 2), Book(is_whole=False))
    assert (rank.ledger.conclude_loads(), "could not empty" in rank.ledger.doubts[0]) == ([], True)


@pytest.mark.parametrize(
    ("theirs", "fact"),
    [
        (Dependencies(adapter=Adapter("mine", 1)), None),
        (Dependencies(adapter=Adapter("same weights", 1)), None),
        (Dependencies(adapter=Adapter("mine", 2)), "reloaded-adapter"),
        (Dependencies(adapter=Adapter("other", 2)), "other-adapter"),
        (Dependencies(), "other-adapter"),
        (Dependencies(adapter=Adapter("mine", 1), weights=1), "other-weights"),
    ],
)
def test_a_chain_covers_the_weights(theirs, fact):
    rank = Rank()
    rank.ledger.describe({"a": theirs, "b": Dependencies(adapter=Adapter("mine", 1))})
    rank.run("a", PROMPT, 0, [1, 2, 3])
    assert rank.run("b", PROMPT, 8, [1, 2, 4]) == ([("cache-hit-holds-chain", fact)] if fact else [])


@pytest.mark.parametrize("is_same", [True, False])
def test_a_chain_covers_embeddings_whose_ids_are_all_alike(is_same):
    ledger, other = Ledger(), PROMPT if is_same else TOKENS[10:20]
    ledger.describe({"a": Dependencies(embedded=tuple(PROMPT)), "b": Dependencies(embedded=tuple(other))})
    for name in "ab":
        ledger.admit(name, [])
    assert ledger.step(*step(("a", [0] * 10, 0, [1, 2, 3]))) == []
    assert bool(ledger.step(*step(("b", [0] * 2, 8, [1, 2, 4])))) != is_same


@given(ranks=st.integers(2, 4), run=st.sampled_from([1, 2, 4]), length=st.integers(1, 40), data=st.data())
def test_each_position_lies_on_just_one_context_parallel_rank(ranks, run, length, data):
    def findings(rank, spoil=lambda write, read: None):
        group = dataclasses.replace(FULL, shard=Shard(rank, ranks, run))
        batch, (write, read) = step(("a", TOKENS[:length], 0, list(range(1, 11))), group=group)
        own = [position for position in range(length) if position // run % ranks == rank]
        write.slot_mapping[:] = -1
        write.slot_mapping[own] = 4 + np.arange(len(own))
        read = dataclasses.replace(read, local_seq_lens=np.array([len(own)]))
        spoil(write, read)
        ledger = Ledger()
        ledger.admit("a", TOKENS[:length])
        return broken(ledger.step(batch, [write, read]))

    assert all(findings(rank) == [] for rank in range(ranks))
    position = data.draw(st.integers(0, length - 1))
    owner = position // run % ranks
    assert findings(owner, lambda write, _: write.slot_mapping.put(position, -1))[0] == (
        "scheduled-token-written",
        "no-slot",
    )
    assert findings((owner + 1) % ranks, lambda write, _: write.slot_mapping.put(position, 200)) == [
        ("position-on-one-rank", "written")
    ]
    assert findings(owner, lambda _, read: read.local_seq_lens.put(0, 99)) == [
        ("position-on-one-rank", "read")
    ]


@pytest.mark.parametrize(
    ("other", "prefix", "expected"),
    [
        (PROMPT, 8, []),
        (TOKENS[20:30], 0, []),
        (TOKENS[20:30], 8, [("read-holds-chain", "overwritten")]),
        (PROMPT, 12, [("reads-whole-context", "common-prefix")]),
    ],
)
def test_a_cascade_reads_its_prefix_through_the_first_row(other, prefix, expected):
    ledger = Ledger()
    ledger.admit("a", PROMPT)
    ledger.admit("b", other)
    assert ledger.step(*step(("a", PROMPT, 0, [1, 2, 3]), ("b", other, 0, [4, 5, 6]))) == []
    batch, (write, read) = step(("a", [5], 10, [1, 2, 3]), ("b", [5], 10, [4, 5, 6]))
    assert broken(ledger.step(batch, [write, dataclasses.replace(read, common_prefix=prefix)])) == expected
