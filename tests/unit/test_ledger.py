import dataclasses
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ledgers import FULL, TOKENS, broken, ledger_with, step

from pytest_kvguard import kinds
from pytest_kvguard.inside.ledger.ledger import Ledger
from pytest_kvguard.inside.ledger.operations import (
    Copy,
    StaleInput,
    Unzeroed,
    Write,
    Zero,
)
from pytest_kvguard.inside.probe.scheduler_output import block_operations

SPLIT = dataclasses.replace(FULL, kernel_block_size=2, kernel_block_stride=2)
PACKED = dataclasses.replace(FULL, kernel_block_size=2, kernel_block_stride=5)
SLIDING = dataclasses.replace(FULL, kv_group=1, kind="sliding", span=4)
LEFT_BY_PREEMPTION = ("cache-hit-holds-chain", "never-written", "after-preemption")


def run(ledger, *rows, **options):
    return broken(ledger.step(*step(*rows, **options)))


@pytest.mark.parametrize("group", [FULL, SPLIT, PACKED], ids=["whole", "split", "packed"])
@given(
    chunks=st.lists(st.integers(1, 9), min_size=1, max_size=4),
    blocks=st.permutations(range(1, 11)),
    data=st.data(),
)
def test_any_honest_schedule_is_silent_and_any_misplaced_write_is_found(group, chunks, blocks, data):
    def findings(misplaced):
        ledger, first, found = ledger_with(a=TOKENS[: chunks[0]]), 0, []
        for count in chunks:
            batch, operations = step(("a", TOKENS[first : first + count], first, blocks), group=group)
            if first <= misplaced < first + count:
                operations[0].slot_mapping[misplaced - first] = 200
            found += ledger.step(batch, operations)
            first += count
        return found

    assert findings(misplaced=-1) == []
    position = data.draw(st.integers(0, sum(chunks) - 1))
    (finding,) = findings(position)  # once, although each later step reads it again
    assert f"reads position {position} " in finding.message


@pytest.mark.parametrize(
    ("field", "index", "value", "expected"),
    [
        ("slot_mapping", 2, -1, ("scheduled-token-written", "no-slot")),
        ("slot_mapping", 2, 1, ("null-block-untouched", "written")),
        ("slot_mapping", 2, 256, ("index-in-bounds", "slot")),
        ("slot_mapping", 2, 4, ("write-is-exclusive", "same-step")),
        ("block_table", (0, 1), 64, ("index-in-bounds", "table-entry")),
        ("block_table", (0, 1), -1, ("index-in-bounds", "table-entry")),
        ("block_table", (0, 1), 9, ("read-holds-chain", "never-written")),
        ("block_table", (0, 1), 1, ("read-holds-chain", "overwritten")),
        ("seq_lens", 0, 5, ("reads-whole-context", "too-short")),
        ("seq_lens", 0, 7, ("reads-whole-context", "too-long")),
        ("query_start_loc", 1, 5, ("scheduled-token-written", "token-count")),
        ("tokens", 3, 7, ("inputs-match-request", "prompt-token")),
        ("positions", 3, 2, ("inputs-match-request", "position")),
    ],
)
def test_each_rule_fires(field, index, value, expected):
    batch, operations = step(("a", TOKENS[:6], 0, [1, 2]))
    (owner,) = [each for each in (batch, *operations) if hasattr(each, field)]
    getattr(owner, field)[index] = value
    assert broken(ledger_with(a=TOKENS[:6]).step(batch, operations))[0] == expected


def test_the_batch_must_be_what_was_scheduled():
    row = ("a", TOKENS[:5], 0, [1, 2])
    assert run(ledger_with(a=TOKENS[:6]), row, tokens=6) == [("scheduled-token-written", "token-count")]
    for change, fact in (([], "not-in-batch"), (["a", "ghost"], "not-scheduled")):
        batch, operations = step(row)
        findings = ledger_with(a=TOKENS[:6]).step(dataclasses.replace(batch, request_ids=change), operations)
        assert broken(findings) == [("scheduled-token-written", fact)]


def test_each_group_has_its_own_query_starts():
    rows = ("a", TOKENS[:3], 0, [1]), ("b", TOKENS[5:7], 0, [2])
    batch, operations = step(*rows)
    _, more = step(("a", TOKENS[:3], 0, [3]), ("b", TOKENS[5:7], 0, [4]), group=SLIDING)
    assert ledger_with(a=TOKENS[:3], b=TOKENS[5:7]).step(batch, operations + more) == []
    more[1].query_start_loc[1] = 2
    (finding,) = ledger_with(a=TOKENS[:3], b=TOKENS[5:7]).step(batch, operations + more)
    assert (finding.rule, finding.group) == ("scheduled-token-written", 1)


def test_two_attention_groups_with_equal_values_are_checked_apart():
    row = ("a", TOKENS[:3], 0, [1])
    batch, operations = step(row)
    _, twins = step(row, group=dataclasses.replace(FULL))
    twins[0].slot_mapping[1] = 40
    findings = ledger_with(a=TOKENS[:3]).step(batch, operations + twins)
    assert broken(findings) == [("read-holds-chain", "never-written")]


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        ([4, 5, 6], []),
        ([4, 5, 6, -1], []),
        ([4, 5, 6, 40], [("write-is-exclusive", "padding")]),
        ([8, 9, 10], [("layers-write-alike", "other-slot")]),
        ([4, 5], [("layers-write-alike", "other-slot")]),
        (None, [("scheduled-token-written", "no-mapping")]),
    ],
)
def test_every_layer_writes_the_tokens_and_no_padding(slots, expected):
    batch, operations = step(("a", TOKENS[:3], 0, [1]))
    operations.append(Write(FULL, "target", "layer 1", slots and np.array(slots)))
    assert broken(ledger_with(a=TOKENS[:3]).step(batch, operations)) == expected


def test_a_hit_needs_the_same_tokens_all_the_way_back():
    ledger = ledger_with(a=TOKENS[:9], same=TOKENS[:9], other=[7, *TOKENS[1:9]])
    # A block may be hit in the step that writes it.
    assert run(ledger, ("same", TOKENS[8:9], 8, [1, 2, 4]), ("a", TOKENS[:9], 0, [1, 2, 3])) == []
    assert run(ledger, ("other", [7, *TOKENS[1:4]], 0, [5])) == []
    ledger.finish("other")
    ledger.admit("other", [7, *TOKENS[1:9]])
    (finding,) = ledger.step(*step(("other", TOKENS[8:9], 8, [5, 2, 6])))
    assert broken([finding]) == [("cache-hit-holds-chain", "overwritten")]
    assert (
        "position 4 from slot 8 (block 2, offset 0), "
        "which was last written by request 'a' for position 4 at step 1" in finding.message
    )


def test_unwritten_slots_are_named():
    (finding,) = ledger_with(a=TOKENS[:13]).step(*step(("a", TOKENS[12:13], 12, [1, 2, 7, 8])))
    assert finding.facts == ("never-written",)
    assert "never written" in finding.message
    assert "positions 0-11; slots 4-11, 28-31" in finding.message


def preempted_after_one_block():
    """Block 2 was another request's before. Block 3 has never been used."""
    ledger = ledger_with(earlier=TOKENS[20:24], victim=TOKENS[:9], reader=TOKENS[:9], other=TOKENS[30:34])
    assert run(ledger, ("earlier", TOKENS[20:24], 0, [2]), ("victim", TOKENS[:4], 0, [1])) == []
    ledger.finish("earlier")
    ledger.preempt("victim")
    return ledger


@pytest.mark.parametrize("block", [2, 3], ids=["used before", "fresh"])
def test_a_hit_on_what_a_preempted_request_had_yet_to_write_has_one_signature(block):
    (finding,) = preempted_after_one_block().step(*step(("reader", TOKENS[8:9], 8, [1, block, 4])))
    assert broken([finding]) == [LEFT_BY_PREEMPTION]
    assert "never written" in finding.message


def test_a_block_that_is_lost_after_a_preemption_has_another_signature():
    ledger = preempted_after_one_block()
    assert run(ledger, ("victim", TOKENS[4:9], 4, [1, 2, 3])) == []
    ledger.finish("victim")
    assert run(ledger, ("other", TOKENS[30:34], 0, [2])) == []
    assert run(ledger, ("reader", TOKENS[8:9], 8, [1, 2, 4])) == [("cache-hit-holds-chain", "overwritten")]


def test_one_bug_does_not_hide_another_of_its_rule():
    ledger = preempted_after_one_block()
    assert run(ledger, ("reader", TOKENS[8:9], 8, [1, 3, 4])) == [LEFT_BY_PREEMPTION]
    assert run(ledger, ("victim", TOKENS[8:9], 8, [2, 3, 5])) == [("cache-hit-holds-chain", "overwritten")]


@pytest.mark.parametrize(
    ("release", "expected"), [("finish", []), ("preempt", []), (None, [("write-is-exclusive", "in-use")])]
)
def test_a_block_may_be_reused_only_once_its_owner_lets_go(release, expected):
    ledger = ledger_with(a=TOKENS[:4], b=TOKENS[10:14])
    run(ledger, ("a", TOKENS[:4], 0, [1]))
    if release:
        getattr(ledger, release)("a")
    assert run(ledger, ("b", TOKENS[10:14], 0, [1])) == expected


def test_rejected_drafts_are_overwritten_and_never_count_as_the_real_token():
    ledger = ledger_with(a=TOKENS[:2], b=[*TOKENS[:3], 9, 9])
    run(ledger, ("a", TOKENS[:2], 0, [1, 2]))
    assert run(ledger, ("a", [TOKENS[2], 55, 56], 2, [1, 2]), drafts=2) == []
    assert run(ledger, ("b", [9], 4, [1, 3])) == [("cache-hit-holds-chain", "overwritten")]
    ledger.finish("b")
    assert run(ledger, ("a", [9], 3, [1, 2])) == []
    assert run(ledger, ("a", [10], 4, [1, 2])) == []
    assert ledger.compare_outputs({"a": [TOKENS[2], 9, 10, 11]}) == ([], 0)


@given(
    rounds=st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3), st.booleans()), min_size=1, max_size=6),
    is_async=st.booleans(),
    data=st.data(),
)
def test_any_honest_decoding_is_silent_and_any_other_token_than_was_sampled_is_found(rounds, is_async, data):
    """Each round has some drafts accepted and some rejected, and may follow a preemption."""
    ledger, blocks = Ledger(is_async=is_async), list(range(1, 11))
    ledger.admit("a-1f2e", TOKENS[:3])
    found, first, overcount = run(ledger, ("a-1f2e", TOKENS[:3], 0, blocks)), 3, 0
    for accepted, rejected, is_preempted in rounds:
        if is_preempted:
            ledger.preempt("a-1f2e")
            found += run(ledger, ("a-1f2e", TOKENS[:first], 0, blocks))
            overcount = 0
        tokens = TOKENS[first : first + 1 + accepted] + [7] * rejected
        row = ("a-1f2e", tokens, first, blocks)
        found += run(ledger, row, drafts=accepted + rejected, computed=first + overcount)
        first, overcount = first + 1 + accepted, rejected if is_async else 0
    found += run(ledger, ("a-1f2e", [TOKENS[first]], first, blocks), computed=first + overcount)
    ledger.finish("a-1f2e")
    outputs = TOKENS[3 : first + 2]
    assert (found, ledger.compare_outputs({"a": outputs})) == ([], ([], 0))
    assert ledger.compare_outputs({"a": outputs[:1]}) == ([], 0)  # as if it had been aborted
    outputs[data.draw(st.integers(0, len(outputs) - 2))] = 8
    assert broken(ledger.compare_outputs({"a": outputs})[0]) == [("inputs-match-request", "sampled-token")]


@pytest.mark.parametrize(
    ("is_async", "drafts", "first", "is_right"),
    [
        (False, 0, 4, True),
        (False, 0, 3, False),
        (True, 0, 3, False),
        (False, 2, 5, False),
        (True, 2, 4, True),
        (True, 2, 6, True),
        (True, 2, 3, False),
        (True, 2, 7, False),
    ],
)
def test_a_step_starts_where_the_scheduler_says_less_any_drafts_in_flight(is_async, drafts, first, is_right):
    ledger = ledger_with(is_async, a=TOKENS[:3])
    run(ledger, ("a", TOKENS[:3], 0, [1, 2]))
    run(ledger, ("a", TOKENS[3 : 4 + drafts], 3, [1, 2]), drafts=drafts)
    found = run(ledger, ("a", [TOKENS[first]], first, [1, 2]), computed=4 + drafts)
    assert found[:1] == ([] if is_right else [("inputs-match-request", "position")])


@pytest.mark.parametrize(("resent", "expected"), [(5, []), (9, [("inputs-match-request", "sampled-token")])])
def test_outputs_that_are_sent_again_on_resuming_are_the_ones_that_came_out(resent, expected):
    ledger = ledger_with(a=TOKENS[:3])
    run(ledger, ("a", TOKENS[:3], 0, [1]))
    ledger.preempt("a")
    ledger.admit("a", [*TOKENS[:3], resent])
    assert run(ledger, ("a", [*TOKENS[:3], resent], 0, [2])) == []
    assert broken(ledger.compare_outputs({"a": [5, 6]})[0]) == expected


def test_a_request_cannot_start_past_its_tokens():
    assert run(ledger_with(a=TOKENS[:3]), ("a", [9], 5, [1, 2])) == [("inputs-match-request", "skipped")]


def test_tokens_from_steps_that_it_never_saw_are_counted():
    ledger = ledger_with(a=TOKENS[:3], never_run=TOKENS[:3])
    run(ledger, ("a", TOKENS[:3], 0, [1]))
    assert ledger.compare_outputs({"a": [5]}) == ([], 0)
    assert ledger.compare_outputs({"a": [5, 6, 7], "never_run": [5], "unknown": [5, 6]}) == ([], 5)


@pytest.mark.parametrize(
    ("source", "expected"), [(2, []), (None, ["never-written"]), (1, ["overwritten"]), (9, ["never-written"])]
)
def test_a_copy_carries_chains(source, expected):
    ledger = ledger_with(a=TOKENS[:6], b=[*TOKENS[:6], 9])
    run(ledger, ("a", TOKENS[:6], 0, [1, 2]))
    batch, operations = step(("b", [9], 6, [1, 3]))
    if source:  # vLLM has a copy's new block zeroed first
        copy = SimpleNamespace(src_block_id=source, dst_block_id=3)
        output = SimpleNamespace(new_block_ids_to_zero=[3], kv_cache_block_copies=[copy])
        operations += block_operations(output, [FULL])
    assert broken(ledger.step(batch, operations)) == [("cache-hit-holds-chain", fact) for fact in expected]


@pytest.mark.parametrize(
    ("operation", "expected"),
    [
        (Zero(FULL, "target", np.array([2])), []),
        (Zero(FULL, "target", np.array([1])), [("write-is-exclusive", "zeroed")]),
        (Zero(FULL, "target", np.array([2]), (Unzeroed(0, "a", 2),)), [("new-block-is-zeroed", "unzeroed")]),
        (Zero(FULL, "target", np.array([64])), [("index-in-bounds", "block")]),
        (Copy(FULL, "target", np.array([1]), np.array([2])), []),
        (Copy(FULL, "target", np.array([2]), np.array([1])), [("write-is-exclusive", "copied-over")]),
    ],
)
def test_no_block_in_use_is_zeroed_or_copied_over(operation, expected):
    ledger = ledger_with(a=TOKENS[:4])
    run(ledger, ("a", TOKENS[:4], 0, [1]))
    assert broken(ledger.step(None, [operation])) == expected


def test_a_zeroed_block_is_no_cache_hit():
    ledger = ledger_with(a=TOKENS[:4], b=TOKENS[:5])
    run(ledger, ("a", TOKENS[:4], 0, [1]))
    ledger.finish("a")
    assert ledger.step(None, [Zero(FULL, "target", np.array([1]))]) == []
    assert run(ledger, ("b", TOKENS[4:5], 4, [1, 2])) == [("cache-hit-holds-chain", "zeroed")]


@pytest.mark.parametrize(
    ("blocks", "expected"), [([0, 2, 3], []), ([0, 0, 3], [("read-holds-chain", "never-written")])]
)
def test_only_the_window_is_read(blocks, expected):
    ledger = ledger_with(a=TOKENS[:9])
    run(ledger, ("a", TOKENS[:8], 0, [1, 2]), group=SLIDING)
    assert run(ledger, ("a", TOKENS[8:9], 8, blocks), group=SLIDING) == expected


@pytest.mark.parametrize(("span", "expected"), [(8, []), (12, [("read-holds-chain", "never-written")])])
def test_a_new_kind_needs_only_its_row_in_the_table(monkeypatch, span, expected):
    kind = dataclasses.replace(kinds.KINDS["full"], first_read=lambda position, span: position // span * span)
    monkeypatch.setitem(kinds.KINDS, "in-chunks", kind)
    group, ledger = dataclasses.replace(FULL, kind="in-chunks", span=span), ledger_with(a=TOKENS[:9])
    run(ledger, ("a", TOKENS[:8], 0, [1, 2]), group=group)
    assert run(ledger, ("a", TOKENS[8:9], 8, [0, 0, 3]), group=group) == expected


@pytest.mark.parametrize(("block", "expected"), [(9, []), (1, [("read-holds-chain", "other-group")])])
def test_groups_draw_on_one_pool(block, expected):
    ledger = ledger_with(a=TOKENS[:5], b=TOKENS[10:11])
    run(ledger, ("a", TOKENS[:4], 0, [1]))
    run(ledger, ("b", TOKENS[10:11], 0, [block]), group=SLIDING)
    assert run(ledger, ("a", TOKENS[4:5], 4, [1, 2])) == expected


def test_memory_follows_the_slots_used_and_not_the_pool():
    huge = dataclasses.replace(FULL, num_blocks=100_000)
    tracemalloc.start()
    assert run(ledger_with(a=TOKENS[:8]), ("a", TOKENS[:8], 0, [99_999, 5]), group=huge) == []
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000 * 10  # an index per block, where an entry per slot would take 80 bytes a block


@pytest.mark.parametrize(
    ("slots", "expected"),
    [(None, []), ([-1, -1], []), ([0, 3], []), ([-1, 4], [("write-is-exclusive", "dummy-step")])],
    ids=["no mapping", "padding", "the null block", "a real block"],
)
def test_a_dummy_step_writes_no_real_block(slots, expected):
    write = Write(FULL, "dummy step", "layer 0", slots and np.array(slots))
    assert broken(Ledger().dummy_step([write])) == expected


@pytest.mark.parametrize(
    ("length", "entry", "expected"),
    [(0, 64, []), (4, 0, []), (4, 63, []), (4, 64, [("index-in-bounds", "padding-row")])],
)
def test_a_padding_row_reads_only_within_the_pool(length, entry, expected):
    batch, (write, read) = step(("a", TOKENS[:2], 0, [1]))
    padded = dataclasses.replace(
        read,
        block_table=np.vstack([read.block_table, np.full_like(read.block_table, entry)]),
        query_start_loc=np.append(read.query_start_loc, 2),
        seq_lens=np.append(read.seq_lens, length),
    )
    assert broken(ledger_with(a=TOKENS[:2]).step(batch, [write, padded])) == expected


def test_a_stale_input_of_a_graph_is_named_with_both_values():
    batch, operations = step(("a", TOKENS[:2], 0, [1]))
    stale = StaleInput(FULL, "replay", "decode.seq_lens", "1 at [0]", "2")
    (finding,) = ledger_with(a=TOKENS[:2]).step(batch, [stale, *operations])
    assert (finding.rule, finding.facts) == ("replay-reads-step", ("decode.seq_lens",))
    assert "finds 1 at [0]. This step's has 2" in finding.message


def test_situations_tell_whose_slots_a_hit_reads_but_no_names_or_counts():
    def seen(writer, reader, has_ended):
        ledger = ledger_with(**{writer: TOKENS[:9], reader: TOKENS[:10]})
        assert ledger.step(*step((writer, TOKENS[:9], 0, [1, 2, 3]))) == []
        if has_ended:
            ledger.finish(writer)
        assert ledger.step(*step((reader, TOKENS[8:10], 8, [1, 2, 4]))) == []
        return ledger.situations.seen

    assert seen("a", "b", True) == seen("c", "d", True)
    assert "starts and hits and ends its prompt, on slots of one that is ended" in seen("a", "b", True)
    assert "starts and hits and ends its prompt, on slots of one that is running" in seen("a", "b", False)
