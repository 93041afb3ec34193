"""Judges a drafter's passes over its own cache.

Its first pass follows the target over the step's tokens, and each later one runs a draft; or else one pass
does both. A wrong slot there costs only accepted drafts, so no logprob would show it.
"""

import dataclasses

import numpy as np

from pytest_kvguard import kinds
from pytest_kvguard.domain.dependencies import PAST_THE_LENGTH
from pytest_kvguard.inside.ledger import draft_attention
from pytest_kvguard.inside.ledger.cache import Cache
from pytest_kvguard.inside.ledger.contents import Contents
from pytest_kvguard.inside.ledger.draft_hits import DraftHits
from pytest_kvguard.inside.ledger.draft_runs import DraftRuns
from pytest_kvguard.inside.ledger.operations import (
    AttentionGroup,
    Bytes,
    DraftContext,
    DraftPass,
    Ints,
    Operation,
    Read,
)
from pytest_kvguard.inside.ledger.reads import Context, Reads
from pytest_kvguard.inside.ledger.requests import Row
from pytest_kvguard.inside.ledger.shadow import DRAFT, ENTRY
from pytest_kvguard.inside.ledger.writes import Writes

_FURTHEST_DRAFT = 64
# A drafter's key depends on the next token too, which its chain leaves out. So a rewrite may change nothing.
_ANY_TOKEN = -1


class Drafts:
    def __init__(self, cache: Cache, writes: Writes, reads: Reads, contents: Contents) -> None:
        self._cache, self._writes, self._reads, self._contents = cache, writes, reads, contents
        self._breach = cache.breach
        self.runs, self._hits = DraftRuns(cache), DraftHits(cache)

    def judge(self, operation: DraftPass, rows: list[Row]) -> list[Context]:
        """Gives the parts of the requests' contexts that are settled, and that the pass has read."""
        starts = operation.query_start_loc.tolist()
        if not self._reads.has_room(operation, rows):
            return []
        padding = operation.slot_mapping[starts[len(rows)] :]
        if len(strays := padding[padding >= operation.group.block_size]):
            what = f"a padding token writes {operation.group.describe(strays[0])}."
            self._breach("write-is-exclusive", "padding", what, operation, slot=strays[0])
        slots, entries, reaches = [], [], []
        for index, row in enumerate(rows):
            own = operation.slot_mapping[starts[index] : starts[index + 1]]
            if operation.context_slots is not None:
                own = np.concatenate([_accepted(operation.context_slots, row), own])
                own = self._without_wrapped(operation, row, own)
            positions = self._positions_written(operation, row, own)
            if operation.number == 0:
                reach = self._check_first_pass(operation, index, row, positions)
            else:
                reach = self.runs.advance(operation, index, row, positions[positions >= 0])
            queries = starts[index + 1] - starts[index]
            self._check_attention(operation, row, starts[index], positions[len(positions) - queries :])
            slots.append(own[positions >= 0])
            entries.append(self._entries(row, positions[positions >= 0], are_drafts=operation.number > 0))
            reaches.append(reach)
        written = np.concatenate(slots), np.concatenate(entries)
        self._writes.store(operation, *written)
        if operation.number == 0:
            self._check_bytes(operation.bytes_left, rows, *written)
        contexts = [self._context(operation, index, row, reaches[index]) for index, row in enumerate(rows)]
        settled = [context for context in contexts if context and operation.number == 0]
        for context in settled:
            self._hits.judge(operation, context)
        return settled

    def judge_context(self, operation: DraftContext, rows: list[Row]) -> None:
        slots, entries = [], []
        for row in rows:
            own = _accepted(operation.context_slots, row)
            positions = self._positions_written(operation, row, own)
            self._check_settled(operation, row, positions)
            slots.append(own[positions >= 0])
            entries.append(self._entries(row, positions[positions >= 0], are_drafts=False))
        written = np.concatenate(slots), np.concatenate(entries)
        self._writes.store(operation, *written)
        self._check_bytes(operation.bytes_left, rows, *written)

    def _without_wrapped(self, operation: DraftPass, row: Row, slots: Ints) -> Ints:
        """A mask past its table may wrap round into the last block. What follows from that is not news."""
        group, length = operation.group, operation.max_model_len
        positions = row.positions.start + np.arange(len(slots))
        last_block = _slots_of(row, group, np.array([length - 1])) // group.block_size
        is_past_table = positions >= operation.block_table.shape[1] * group.kernel_block_size
        keeps_offset = (slots - positions) % group.kernel_block_size == 0
        is_wrapped = is_past_table & keeps_offset & (slots >= 0) & (slots // group.block_size == last_block)
        if is_wrapped.any():
            position, slot = positions[is_wrapped][0], slots[is_wrapped][0]
            what = (
                f"{row.request.label} writes position {position}, which is past max_model_len, over "
                f"{group.describe(slot)}."
            )
            self._breach("drafter-follows-target", PAST_THE_LENGTH, what, operation, row.request.name, slot)
            self._contents.forget(operation.bytes_left, slots[is_wrapped], _ANY_TOKEN)
        return np.where(is_wrapped, -1, slots)

    def _positions_written(self, operation: Operation, row: Row, slots: Ints) -> Ints:
        """The position that each slot stands for, by the scheduler's blocks, or else -1."""
        group = operation.group
        open_positions = group.shard.own(range(row.positions.start, row.positions.stop + _FURTHEST_DRAFT))
        position_of = dict(
            zip(_slots_of(row, group, open_positions).tolist(), open_positions.tolist(), strict=True)
        )
        position_of[-1] = -1
        positions = np.array([position_of.get(slot, -1) for slot in slots.tolist()], dtype=np.int64)
        if len(strays := slots[(positions < 0) & (slots >= 0)]):
            name, writes = row.request.name, f"{row.request.label} writes {group.describe(strays[0])}"
            if strays[0] < group.block_size:
                what = f"{writes}, in the null block. It has no block for that position."
                self._breach("null-block-untouched", "written", what, operation, name, strays[0])
            elif len(row.unowned(group, strays[:1] // group.block_size)):
                what = f"{writes}, which the scheduler does not hold for it."
                self._breach("block-is-owned", "written", what, operation, name, strays[0])
            else:
                what = (
                    f"{writes}, which holds a position before {row.positions.start}, where its step starts."
                )
                self._breach("drafter-follows-target", "earlier-position", what, operation, name, strays[0])
        return positions

    def _check_settled(self, operation: Operation, row: Row, positions: Ints) -> None:
        """It must write each token that is no draft. Those of rejected drafts it may leave out."""
        request, first = row.request, row.positions.start
        due = operation.group.shard.own(range(first, request.settled))
        # A block that no draft of its own will read may be cached, and read by another's.
        due = due[(due >= _first_needed(row, operation.group)) | (_slots_of(row, operation.group, due) >= 0)]
        offsets = np.flatnonzero(positions >= 0)
        if len(missing := np.setdiff1d(due, positions)):
            what = (
                f"{request.label} has position {missing[0]} in this step, but it is given no slot of its own."
            )
            self._breach("scheduled-token-written", "no-slot", what, operation, request.name)
        elif len(shifted := offsets[positions[offsets] != first + offsets]):
            due, taken = first + shifted[0], positions[shifted[0]]
            what = f"{request.label} writes position {due} to the slot of position {taken}."
            self._breach("drafter-follows-target", "other-slot", what, operation, request.name)

    def _check_first_pass(self, operation: DraftPass, index: int, row: Row, positions: Ints) -> range:
        request, first = row.request, row.positions.start
        self.runs.begin(operation, index, row, positions)
        self._hits.note(operation, index, row)
        self._check_settled(operation, row, positions)
        length = int(operation.seq_lens[index])
        if length != min(first + len(positions), operation.max_model_len):
            what = f"{request.label} runs {len(positions)} tokens from {first}, with a length of {length}."
            fact = "too-long" if length > first + len(positions) else "too-short"
            self._breach("reads-whole-context", fact, what, operation, request.name)
        return range(first, request.settled)

    def _check_attention(self, operation: DraftPass, row: Row, start: int, positions: Ints) -> None:
        length = positions.max(initial=-1) + 1
        # At the end of the length positions stop advancing, and an image's tokens may see each other.
        if not operation.attention or not 0 < length < operation.max_model_len:
            return
        if row.request.dependencies.embedded:
            return
        slots = _slots_of(row, operation.group, np.arange(length))
        if (slots >= 0).all():
            draft_attention.judge(self._cache, operation, row, start, positions, slots)

    def _context(self, operation: DraftPass, index: int, row: Row, reach: range) -> Context | None:
        """Its table must lead where the scheduler's blocks do."""
        if not reach:
            return None
        group = operation.group
        read = Read(
            group, operation.in_pass, operation.block_table, operation.query_start_loc, operation.seq_lens
        )
        context = self._reads.context(read, index, row._replace(positions=reach))
        if context is None:
            return None
        context = context.part(context.positions >= _first_needed(row, group))
        if len(wrong := np.flatnonzero(context.slots != _slots_of(row, group, context.positions))):
            what = (
                f"{row.request.label} reads position {context.positions[wrong[0]]} from "
                f"{group.describe(context.slots[wrong[0]])}, which is not the scheduler's block for it."
            )
            self._breach("block-is-owned", "read", what, operation, row.request.name, context.slots[wrong[0]])
        if operation.number == 0:
            row.request.holds[group] = context.slots[
                context.positions >= group.first_read(row.positions.stop)
            ]
        return context

    def _entries(self, row: Row, positions: Ints, are_drafts: bool) -> Ints:
        entries = np.zeros(len(positions), dtype=ENTRY)
        entries["writer"], entries["position"], entries["step"] = (
            row.request.number,
            positions,
            self._cache.step,
        )
        entries["chain"] = DRAFT
        if not are_drafts:
            is_run = positions < row.positions.stop
            entries["chain"][is_run] = row.request.chain[positions[is_run]]
        return entries

    def _check_bytes(self, look: Bytes, rows: list[Row], slots: Ints, entries: Ints) -> None:
        group = look.group
        # MTP masks its input at position 0, so the zeros of a new block may be just what it writes.
        must_change = ~np.isin(look.slots_before, slots[entries["position"] == 0])
        look = dataclasses.replace(
            look, slots_before=look.slots_before[must_change], before=look.before[must_change]
        )
        self._contents.write(look, slots, np.full(len(slots), _ANY_TOKEN), rows)
        # The later passes write these, perhaps all within one graph.
        ahead = [range(row.positions.stop, row.positions.stop + _FURTHEST_DRAFT) for row in rows]
        later = np.concatenate(
            [_slots_of(row, group, group.shard.own(each)) for row, each in zip(rows, ahead, strict=True)]
        )
        self._contents.expect_unseen_writes(look, later[later >= 0], _ANY_TOKEN)


def _first_needed(row: Row, group: AttentionGroup) -> int:
    """Drafts in the middle of a prompt are thrown away, whatever they have read."""
    if not kinds.KINDS[group.kind].is_read_only_by_drafts:
        return 0
    return group.first_read(max(len(row.request.known), row.request.settled))


def _accepted(context_slots: Ints, row: Row) -> Ints:
    """Rejected drafts come last, and have no slot."""
    own: Ints = np.trim_zeros(context_slots[row.start : row.start + len(row.positions)] + 1, "b") - 1
    return own


def _slots_of(row: Row, group: AttentionGroup, positions: Ints) -> Ints:
    """By the scheduler's blocks. -1 where it holds none."""
    assert row.owned is not None
    columns, offsets = np.divmod(group.shard.places(positions), group.block_size)
    held = np.array([*row.owned[group.kv_group], -1], dtype=np.int64)
    blocks = held[np.minimum(columns, len(held) - 1)]
    return np.where(blocks > 0, blocks * group.block_size + offsets, -1)
