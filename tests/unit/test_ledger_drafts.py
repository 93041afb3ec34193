"""A drafter's passes, after steps of the target that are right."""

import dataclasses

import numpy as np
import pytest
from ledgers import BLOCKS, DRAFTER, TOKENS, Memory, broken, honest_pass, step

from pytest_kvguard.inside.ledger.ledger import Ledger
from pytest_kvguard.inside.ledger.operations import Bytes, DraftContext


def of_drafter(found, may_blame_target=False):
    drafters = [(rule, *facts) for rule, whose, *facts in broken(found) if whose == "drafter"]
    assert may_blame_target or len(drafters) == len(found)
    return drafters


def findings(spoil=None, second_start=8, owned=BLOCKS):
    """A prompt of 6, then a step of three tokens whose last is rejected, and then one more."""
    ledger, memory, found = Ledger(), Memory(), []
    ledger.admit("a", TOKENS[:6])
    steps = [(range(6), 0, 6), (range(6, 9), 2, second_start), (range(8, 12), 3, 12)]
    # Each step's tokens, and what the drafter takes: the next ones, with the sampled after the last accepted.
    runs = [[TOKENS[position] + index for position in each[0]] for index, each in enumerate(steps)]
    next_tokens = [[*runs[0][1:], runs[1][0]], [runs[1][1], runs[2][0], 0], [*runs[2][1:], 0]]
    for index, (positions, drafts, start) in enumerate(steps):
        tokens = runs[index]
        batch, operations = step(("a", tokens, positions.start, BLOCKS), drafts=drafts)
        found += ledger.step(dataclasses.replace(batch, owned={"a": [owned]}), operations)
        for number, run in enumerate([positions, range(start, start + 1), range(start + 1, start + 2)]):
            operation = honest_pass(memory, number, run, [0] if number else next_tokens[index])
            for slot in operation.slot_mapping:
                memory.write(slot, [index, number, slot])
            if spoil:
                spoil(index, operation, memory)
            found += ledger.draft([operation])
    return of_drafter(found, may_blame_target=owned != BLOCKS)


def test_an_honest_drafter_is_silent():
    assert findings() == []


@pytest.mark.parametrize(
    ("number", "field", "index", "value", "expected"),
    [
        (0, "slot_mapping", 0, -1, ("scheduled-token-written", "no-slot")),
        (0, "slot_mapping", 2, 13, ("drafter-follows-target", "other-slot")),
        (0, "seq_lens", 0, 8, ("reads-whole-context", "too-short")),
        (0, "block_table", (0, 0), 9, ("block-is-owned", "read")),
        (0, "tokens", 0, 1, ("drafter-follows-target", "token")),
        (0, "tokens", 1, 1, ("drafter-follows-target", "token")),
        (1, "slot_mapping", 0, 2, ("null-block-untouched", "written")),
        (1, "slot_mapping", 0, 40, ("block-is-owned", "written")),
        (1, "slot_mapping", 0, 5, ("drafter-follows-target", "earlier-position")),
        (2, "seq_lens", 0, 11, ("reads-whole-context", "too-long")),
        (2, "block_table", (0, 1), 9, ("block-is-owned", "read")),
    ],
)
def test_each_rule_fires(number, field, index, value, expected):
    def spoil(step_index, operation, _memory):
        if (step_index, operation.number) == (1, number):
            getattr(operation, field)[index] = value

    assert findings(spoil)[0] == expected


@pytest.mark.parametrize("start", [7, 9])
def test_drafts_must_start_where_the_accepted_tokens_end(start):
    assert findings(second_start=start)[0] == ("drafter-follows-target", "first-draft")


def test_drafts_need_blocks_of_their_own():
    assert ("block-is-owned", "written") in findings(owned=BLOCKS[:2])


def test_a_write_that_no_pass_shows_is_found_by_its_bytes():
    def spoil(step_index, operation, memory):
        if (step_index, operation.number) == (1, 2):
            memory.write(5, [0])

    assert findings(spoil) == [("read-holds-bytes", "changed")]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"slot_mapping": -1}, ("scheduled-token-written", "no-slot")),
        ({"slot_mapping": 12, "seq_lens": 9, "final_lengths": 9}, ("drafter-follows-target", "later-draft")),
    ],
)
def test_a_later_pass_must_write_and_move_on(changes, expected):
    def spoil(step_index, operation, _memory):
        for field, value in changes.items():
            if (step_index, operation.number) == (1, 2):
                getattr(operation, field)[0] = value

    assert findings(spoil) == [expected]


def test_a_decodes_write_that_is_lost_in_every_pass_is_found():
    def spoil(_step_index, _operation, memory):
        memory.slots[10] = Memory().slots[10]

    assert findings(spoil) == [("write-changes-bytes", "unchanged")]


@pytest.mark.parametrize(
    ("ahead", "first_chunk", "given", "facts"),
    [
        (1, 4, TOKENS[1:5], None),
        (1, 4, [*TOKENS[1:4], 1], ("token",)),
        (1, 4, [*TOKENS[1:4], TOKENS[5]], ("token", "last-token-after-chunk")),
        (0, 4, [*TOKENS[:4], 1], None),  # a draft model writes that position again
        (0, 6, TOKENS[:7], None),
        (0, 6, [*TOKENS[:6], 1], ("token",)),  # but its drafts follow the sampled token
    ],
)
def test_the_token_after_a_step_is_the_requests_next(ahead, first_chunk, given, facts):
    ledger, memory = Ledger(), Memory()
    ledger.admit("a", TOKENS[:6])

    def run(first, end):
        batch, operations = step(("a", TOKENS[first:end], first, BLOCKS))
        return ledger.step(dataclasses.replace(batch, owned={"a": [BLOCKS]}), operations)

    assert run(0, first_chunk) == []
    operation = dataclasses.replace(honest_pass(memory, 0, range(len(given)), given), tokens_ahead=ahead)
    for slot in operation.slot_mapping:
        memory.write(slot, [slot])
    assert ledger.draft([operation]) == []
    expected = [("drafter-follows-target", "drafter", *facts)] if facts else []
    assert broken(run(first_chunk, first_chunk + 1)) == expected


def findings_of_all_at_once(spoil=None, last_drafts=2):
    """Half a prompt with no drafts, its other half, a step whose last draft is rejected, and one more."""
    ledger, memory, found = Ledger(), Memory(), []
    ledger.admit("a", TOKENS[:6])
    last = (range(8, 9 + last_drafts), last_drafts, 9 + last_drafts)
    steps = [(range(3), 0, None), (range(3, 6), 0, 6), (range(6, 9), 2, 8), last]
    for index, (positions, drafts, sampled) in enumerate(steps):
        tokens = [TOKENS[position] for position in positions]
        batch, operations = step(("a", tokens, positions.start, BLOCKS), drafts=drafts)
        found += ledger.step(dataclasses.replace(batch, owned={"a": [BLOCKS]}), operations)
        context = honest_pass(memory, 0, positions, [])
        slots = np.where(np.array(positions) < (sampled or positions.stop), context.slot_mapping, -1)
        operation = DraftContext(DRAFTER, "drafter's pass", slots, context.bytes_left)
        if sampled:
            queries = honest_pass(memory, 0, range(sampled, sampled + 3), [TOKENS[sampled], 3, 3])
            operation = dataclasses.replace(
                queries, context_slots=slots, tokens_ahead=0, bytes_left=context.bytes_left
            )
            slots = np.concatenate([slots, queries.slot_mapping])
        written = slots[slots >= 0].tolist()
        if spoil:
            spoil(index, operation, written)
        for slot in written:
            memory.write(slot, [index, slot])
        found += ledger.draft([operation])
    return of_drafter(found)


def test_an_honest_drafter_of_all_drafts_at_once_is_silent():
    assert findings_of_all_at_once() == []


@pytest.mark.parametrize(
    ("at_step", "field", "index", "value", "expected"),
    [
        (0, "context_slots", 1, -1, ("scheduled-token-written", "no-slot")),
        (0, "context_slots", 1, 40, ("block-is-owned", "written")),
        (2, "context_slots", 0, -1, ("scheduled-token-written", "no-slot")),
        (2, "context_slots", 1, -1, ("drafter-follows-target", "other-slot")),
        (2, "slot_mapping", 2, -1, ("scheduled-token-written", "no-slot")),
        (2, "seq_lens", 0, 8, ("reads-whole-context", "too-short")),
        (2, "tokens", 0, 1, ("drafter-follows-target", "token")),
    ],
)
def test_each_rule_fires_for_such_a_drafter(at_step, field, index, value, expected):
    def spoil(step_index, operation, _written):
        if step_index == at_step:
            getattr(operation, field)[index] = value

    assert findings_of_all_at_once(spoil)[0] == expected


def test_such_a_drafter_needs_a_slot_even_for_a_single_draft():
    def spoil(step_index, operation, _written):
        if step_index == 2:
            operation.slot_mapping[1] = -1

    assert findings_of_all_at_once(last_drafts=1) == []
    assert ("scheduled-token-written", "no-slot") in findings_of_all_at_once(spoil, last_drafts=1)


def test_such_a_drafter_must_write_the_tokens_that_it_names():
    def spoil(step_index, _operation, written):
        if step_index == 0:
            del written[1]

    assert findings_of_all_at_once(spoil)[0] == ("write-changes-bytes", "unchanged")


def findings_of_a_window(blocks, written_from, kind="draft-window", window=4):
    """A prompt of 12 in one step, and then drafts. Block 0 is the null block."""
    group = dataclasses.replace(DRAFTER, kind=kind, span=window, kv_group=1)
    ledger, memory = Ledger(), Memory()
    ledger.admit("a", TOKENS[:12])
    batch, operations = step(("a", TOKENS[:12], 0, BLOCKS))
    assert ledger.step(dataclasses.replace(batch, owned={"a": [BLOCKS, blocks]}), operations) == []
    slots = np.array([4 * blocks[at // 4] + at % 4 if at >= written_from else -1 for at in range(15)])
    written = slots[written_from:]
    operation = dataclasses.replace(
        honest_pass(memory, 0, range(12, 15), [1, 3, 3]),
        group=group,
        slot_mapping=slots[12:],
        context_slots=slots[:12],
        block_table=np.array([blocks]),
        tokens_ahead=0,
        bytes_left=Bytes(group, "drafter's pass", memory, written, memory.fingerprints(written)),
    )
    for slot in written:
        memory.write(slot, [slot])
    return [(rule, *facts) for rule, _drafter, *facts in broken(ledger.draft([operation]))]


@pytest.mark.parametrize(("blocks", "written_from"), [([0, 0, 7, 8], 8), ([5, 6, 7, 8], 0)])
def test_a_drafters_window_needs_blocks_only_where_its_drafts_read(blocks, written_from):
    assert findings_of_a_window(blocks, written_from) == []
    assert findings_of_a_window(blocks, written_from, window=5) == []


@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param({"blocks": [0, 0, 7, 8], "window": 6}, id="a position short"),
        pytest.param({"blocks": [0, 6, 7, 8]}, id="a block that may be cached"),
        pytest.param({"blocks": [0, 0, 7, 8], "kind": "sliding"}, id="an ordinary window"),
    ],
)
def test_it_must_write_all_that_a_draft_may_read(arguments):
    assert findings_of_a_window(written_from=8, **arguments)[0] == ("scheduled-token-written", "no-slot")


@pytest.mark.parametrize(
    ("slot", "expected"),
    [
        (-1, []),
        (8, [("drafter-follows-target", "past-the-length")]),
        (11, [("drafter-follows-target", "other-slot")]),
        (40, [("block-is-owned", "written")]),
    ],
)
def test_a_mask_past_the_length_is_named_only_if_it_wraps_into_the_last_block(slot, expected):
    ledger, memory = Ledger(), Memory()
    ledger.admit("a", TOKENS[:6])
    batch, operations = step(("a", TOKENS[:6], 0, BLOCKS[:2]))
    assert ledger.step(dataclasses.replace(batch, owned={"a": [BLOCKS[:2]]}), operations) == []
    context = honest_pass(memory, 0, range(6), [])
    operation = dataclasses.replace(
        honest_pass(memory, 0, range(6, 9), [TOKENS[6], 3, 3]),
        context_slots=context.slot_mapping,
        bytes_left=context.bytes_left,
        tokens_ahead=0,
        seq_lens=np.array([8]),
        block_table=np.array([BLOCKS[:2]]),
        max_model_len=8,
    )
    operation.slot_mapping[-1] = slot
    for written in range(4, 12):
        memory.write(written, [written])
    assert [(rule, *facts) for rule, _, *facts in broken(ledger.draft([operation]))] == expected


@pytest.mark.parametrize(
    ("following", "expected"),
    [(TOKENS[4], []), (TOKENS[4] + 1, [("cache-hit-holds-chain", "other-next-token")])],
)
def test_a_hit_suits_only_a_request_with_the_same_next_token(following, expected):
    ledger, memory, found = Ledger(), Memory(), []
    for name, prompt, start in (("a", TOKENS[:6], 0), ("b", [*TOKENS[:4], following, 9], 4)):
        ledger.admit(name, prompt)
        batch, operations = step((name, prompt[start:], start, BLOCKS))
        found += ledger.step(dataclasses.replace(batch, owned={name: [BLOCKS]}), operations)
        operation = honest_pass(memory, 0, range(start, 6), [*prompt[start + 1 :], 0])
        for slot in operation.slot_mapping:
            memory.write(slot, [start, slot])
        found += ledger.draft([operation])
        ledger.finish(name)
    assert of_drafter(found) == expected
