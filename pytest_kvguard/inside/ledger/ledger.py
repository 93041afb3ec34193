"""The slot ledger: a shadow record of which token chain each KV slot holds.

A key depends on exactly the tokens up to its position, so a slot is right for a reader if and only if
it was last written with the reader's own chain.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pytest_kvguard.domain.findings import Finding
from pytest_kvguard.inside.ledger.operations import (
    AttentionGroup,
    Batch,
    Copy,
    Ints,
    Operation,
    Read,
    StaleInput,
    StateUse,
    Write,
    Zero,
)
from pytest_kvguard.inside.ledger.requests import Request, Requests, Row
from pytest_kvguard.inside.ledger.rules import Breaches, Rule
from pytest_kvguard.inside.ledger.shadow import ENTRY, NEVER_WRITTEN, OTHER_GROUP, ZEROED, Shadow
from pytest_kvguard.inside.ledger.states import States

_CONTENTS = {NEVER_WRITTEN: "never-written", OTHER_GROUP: "other-group", ZEROED: "zeroed"}
_LEFT_BY_PREEMPTION = ("never-written", "after-preemption")
_MOST_RANGES = 6


class Ledger:
    """One rank's record of one run. It is told of requests and operations, and knows nothing of vLLM."""

    def __init__(self, rank: int = 0, is_async: bool = False) -> None:
        self._step = 0
        self._breaches = Breaches(rank)
        self._requests = Requests(self._breaches, is_async)
        self._shadows: dict[AttentionGroup, Shadow] = {}
        self._states = States(self._breaches)
        # For each position that a preempted request had yet to run: the chain before it, and the last step.
        self._interrupted: dict[int, int] = {}

    def admit(self, request_id: str, known_tokens: Sequence[int], name: str | None = None) -> None:
        self._requests.admit(request_id, name or request_id, known_tokens, self._step + 1)

    def preempt(self, request_id: str) -> None:
        if request := self._requests.live.get(request_id):
            parents = request.chain[max(request.settled - 1, 0) :]
            self._interrupted |= dict.fromkeys(parents.tolist(), self._step)
            request.cached, request.drafts, request.has_drafted = None, [], False
            request.holds.clear()

    def finish(self, request_id: str) -> None:
        self._requests.live.pop(request_id, None)

    def step(self, batch: Batch | None, operations: Sequence[Operation]) -> list[Finding]:
        """Zeroes, copies, writes and then reads, as a worker does. A step of no tokens has no batch."""
        self._step += 1
        for stale in operations:
            if isinstance(stale, StaleInput):
                self._report_stale(stale)
        for zero in operations:
            if isinstance(zero, Zero):
                self._zero(zero)
        for copy in operations:
            if isinstance(copy, Copy):
                self._copy(copy)
        if batch and (rows := self._requests.follow(batch, self._step)):
            self._write_all([write for write in operations if isinstance(write, Write)], rows)
            for read in operations:
                if isinstance(read, Read):
                    self._read(read, rows)
            self._use_states([use for use in operations if isinstance(use, StateUse)], rows, batch.tokens)
        return self._breaches.take()

    def dummy_step(self, writes: Sequence[Write]) -> list[Finding]:
        """A step for no request, as an idle data-parallel rank runs. It may write only to the null block."""
        for write in writes:
            slots = write.slot_mapping
            if slots is not None and len(strays := slots[slots >= write.group.block_size]):
                what = f"{write.writer} writes {write.group.describe(strays[0])}, though no request is run."
                self._breach("write-is-exclusive", "dummy-step", what, write)
        return self._breaches.take()

    def compare_outputs(self, outputs: Mapping[str, Sequence[int]]) -> tuple[list[Finding], int]:
        """Takes each request's output tokens. Also gives how many came out of steps that it never saw."""
        unseen = self._requests.compare_outputs(outputs)
        return self._breaches.take(), unseen

    def _use_states(self, uses: list[StateUse], rows: list[Row], tokens: Ints) -> None:
        self._states.step(self._step, uses, rows, tokens)
        for use in uses:
            blocks = np.array([stored.block for stored in use.stored if stored.after is not None], dtype=int)
            if use.row < len(rows) and len(blocks):
                writes = np.zeros(len(blocks), dtype=ENTRY)
                writes["writer"], writes["step"] = rows[use.row].request.number, self._step
                writes["position"] = rows[use.row].positions[-1]
                for shadow in self._shadows.values():
                    shadow.lose_to_other_group(blocks, writes)

    def _report_stale(self, stale: StaleInput) -> None:
        what = (
            f"the graph reads the attention metadata's {stale.field} where it lay at the capture, and finds "
            f"{stale.held}. This step's has {stale.due}: it was not put in the buffer that the graph reads."
        )
        self._breach("replay-reads-step", stale.field, what, stale)

    def _zero(self, zero: Zero) -> None:
        if self._is_in_pool(zero, zero.blocks):
            slots = self._shadow(zero.group).slots_of(zero.blocks)
            entries = np.zeros(len(slots), dtype=ENTRY)
            entries["chain"], entries["step"] = ZEROED, self._step
            self._replace(zero, slots, entries, "zeroed", "zeroing new blocks clears")

    def _copy(self, copy: Copy) -> None:
        if self._is_in_pool(copy, np.concatenate([copy.sources, copy.destinations])):
            shadow = self._shadow(copy.group)
            entries = shadow.entries(shadow.slots_of(copy.sources))
            slots = shadow.slots_of(copy.destinations)
            self._replace(copy, slots, entries, "copied-over", "a block copy overwrites")

    def _is_in_pool(self, operation: Operation, blocks: Ints) -> bool:
        outside = blocks[(blocks < 0) | (blocks >= operation.group.num_blocks)]
        if len(outside):
            what = f"block {outside[0]} is copied or zeroed, in a pool of {operation.group.num_blocks}."
            self._breach("index-in-bounds", "block", what, operation)
        return not len(outside)

    def _replace(self, operation: Operation, slots: Ints, entries: Ints, fact: str, action: str) -> None:
        """Stores what no request writes, so that any request which holds the slots loses by it."""
        shadow = self._shadow(operation.group)
        before = shadow.entries(slots)
        shadow.store(slots, entries)
        changed = np.flatnonzero(before["chain"] != entries["chain"])
        for holder in self._requests.live.values():
            if len(lost := changed[_is_held(holder, operation.group, slots[changed])]):
                place = self._in_use(operation.group, slots[lost[0]], holder, before[lost[0]])
                self._breach("write-is-exclusive", fact, f"{action} {place}", operation)

    def _write_all(self, writes: list[Write], rows: list[Row]) -> None:
        tokens = np.zeros(sum(len(row.positions) for row in rows), dtype=ENTRY)
        tokens["step"] = self._step
        for request, start, positions in rows:
            own = tokens[start : start + len(positions)]
            own["writer"], own["position"] = request.number, positions
            own["chain"] = request.chain[positions.start : positions.stop]
        # A group has one shadow, which is true of all its layers as long as they write alike.
        applied: dict[AttentionGroup, tuple[Write, Ints]] = {}
        for write in writes:
            slots = self._slots_written(write, tokens)
            if slots is None:
                continue
            if write.group in applied:
                self._compare_writes(*applied[write.group], write, slots, tokens)
            else:
                applied[write.group] = write, slots
                self._write(write, slots, tokens)

    def _slots_written(self, write: Write, tokens: Ints) -> Ints | None:
        """One for each token of the batch."""
        if write.slot_mapping is None:
            what = f"{write.writer} is given no slot mapping, so it stores none of the step's tokens."
            self._breach("scheduled-token-written", "no-mapping", what, write)
            return None
        slots, padding = write.slot_mapping[: len(tokens)], write.slot_mapping[len(tokens) :]
        if len(strays := padding[padding >= 0]):
            what = f"a padding token writes {write.group.describe(strays[0])}."
            self._breach("write-is-exclusive", "padding", what, write)
        if len(slots) < len(tokens):
            slots = np.concatenate([slots, np.full(len(tokens) - len(slots), -1)])
        return slots

    def _compare_writes(
        self, first: Write, first_slots: Ints, other: Write, slots: Ints, tokens: Ints
    ) -> None:
        if len(differing := np.flatnonzero(slots != first_slots)):
            at = differing[0]
            what = (
                f"{self._token(tokens[at])} is written to slot {first_slots[at]} by {first.writer}, "
                f"but to slot {slots[at]} by {other.writer}."
            )
            self._breach("layers-write-alike", "other-slot", what, other)

    def _write(self, write: Write, slots: Ints, tokens: Ints) -> None:
        group, shadow = write.group, self._shadow(write.group)
        usable = (slots >= group.block_size) & (slots < group.num_blocks * group.block_size)
        if not usable.all():
            for slot, token in zip(slots[~usable], tokens[~usable], strict=True):
                self._report_unusable(write, slot, token)
            slots, tokens = slots[usable], tokens[usable]
        before = shadow.entries(slots)
        shadow.store(slots, tokens)
        if len(lost := np.flatnonzero(shadow.chains(slots) != tokens["chain"])):
            winner = self._last_write(shadow.entries(slots)[lost[0]])
            place = group.describe(slots[lost[0]])
            what = f"{self._token(tokens[lost[0]])} shares {place} with a write {winner}."
            self._breach("write-is-exclusive", "same-step", what, write)
        self._check_holders(write, slots, tokens, before)
        # KV groups draw on one pool, so a block written by one is lost to the others.
        for other, theirs in self._shadows.items():
            if other.kv_group != group.kv_group:
                theirs.lose_to_other_group(slots // group.block_size, tokens)

    def _report_unusable(self, write: Write, slot: Any, token: Any) -> None:
        group, whose = write.group, self._token(token)
        if slot < 0:
            what = f"{whose} has slot {slot}, so it is never written."
            self._breach("scheduled-token-written", "no-slot", what, write)
        elif slot < group.block_size:
            what = f"{whose} is written to the null block, at slot {slot}."
            self._breach("null-block-untouched", "written", what, write)
        else:
            what = f"{whose} is written to {group.describe(slot)}, in a pool of {group.num_blocks}."
            self._breach("index-in-bounds", "slot", what, write)

    def _check_holders(self, write: Write, slots: Ints, tokens: Ints, before: Ints) -> None:
        changed = np.flatnonzero((before["chain"] != tokens["chain"]) & (before["chain"] != NEVER_WRITTEN))
        if not len(changed):
            return
        for holder in self._requests.live.values():
            rivals = changed[tokens["writer"][changed] != holder.number]
            if len(lost := rivals[_is_held(holder, write.group, slots[rivals])]):
                place = self._in_use(write.group, slots[lost[0]], holder, before[lost[0]])
                what = f"{self._token(tokens[lost[0]])} overwrites {place}"
                self._breach("write-is-exclusive", "in-use", what, write)
                return

    def _read(self, read: Read, rows: list[Row]) -> None:
        group, rows = read.group, _cut_into_chunks(rows, read.group.chunk)
        starts, lengths = read.query_start_loc.tolist(), read.seq_lens.tolist()
        if (room := min(len(starts) - 1, len(lengths), len(read.block_table))) < len(rows):
            what = f"attention is given {room} requests, but {len(rows)} are scheduled."
            self._breach("scheduled-token-written", "not-in-batch", what, read)
            return
        for index, (request, start, positions) in enumerate(rows):
            if starts[index : index + 2] != [start, start + len(positions)]:
                what = (
                    f"{request.label} has {len(positions)} tokens scheduled, from {start} in the batch, "
                    f"but attention is given {starts[index + 1] - starts[index]}, from {starts[index]}."
                )
                self._breach("scheduled-token-written", "token-count", what, read)
            origin = _chunk_start(positions.start, group.chunk)  # the row's table and length start here
            if origin + lengths[index] != positions.stop:
                what = (
                    f"{request.label} ends at position {positions[-1]}, "
                    f"but attention is given a length of {origin + lengths[index]}."
                )
                fact = "too-long" if origin + lengths[index] > positions.stop else "too-short"
                self._breach("reads-whole-context", fact, what, read)
            context = range(max(group.first_read(positions.start), origin), positions.stop)
            slots = self._slots_read(read, index, request, context)
            if slots is None:
                continue
            request.holds[group] = slots[max(group.first_read(context.stop) - context.start, 0) :]
            is_wrong = self._shadow(group).chains(slots) != request.chain[context.start : context.stop]
            if is_wrong.any():
                self._report_reads(read, request, context.start + np.flatnonzero(is_wrong), slots[is_wrong])
        for index in range(len(rows), room):
            self._read_padding(read, index, lengths[index])

    def _read_padding(self, read: Read, row: int, length: int) -> None:
        """What a padding row computes is thrown away, but a kernel still follows its table."""
        group = read.group
        entries = read.block_table[row, : math.ceil(max(length, 0) / group.kernel_block_size)]
        if len(outside := entries[(entries < 0) | (entries >= group.num_blocks * group.kernel_block_stride)]):
            what = (
                f"row {row} is padding, but has a length of {length}, and reads through table entry "
                f"{outside[0]}, outside a pool of {group.num_blocks} blocks."
            )
            self._breach("index-in-bounds", "padding-row", what, read)

    def _slots_read(self, read: Read, row: int, request: Request, context: range) -> Ints | None:
        group, table = read.group, read.block_table[row]
        size, origin = group.kernel_block_size, _chunk_start(context.start, group.chunk)
        if context.stop - origin > len(table) * size:
            what = f"{request.label} reads {context.stop} positions through {len(table)} columns of {size}."
            self._breach("index-in-bounds", "short-row", what, read)
            return None
        columns, offsets = np.divmod(np.arange(context.start, context.stop) - origin, size)
        blocks, parts = np.divmod(table[columns].astype(np.int64), group.kernel_block_stride)
        outside = (blocks < 0) | (blocks >= group.num_blocks) | (parts * size >= group.block_size)
        if outside.any():
            at = int(np.argmax(outside))
            what = (
                f"{request.label} reads position {context[at]} through table entry {table[columns[at]]}, "
                f"outside a pool of {group.num_blocks} blocks."
            )
            self._breach("index-in-bounds", "table-entry", what, read)
            return None
        slots: Ints = blocks * group.block_size + parts * size + offsets
        return slots

    def _report_reads(self, read: Read, request: Request, positions: Ints, slots: Ints) -> None:
        """Slots that are wrong in different ways get a finding each, so that one bug cannot hide another."""
        entries = self._shadow(read.group).entries(slots)
        parents = request.chain[np.maximum(positions - 1, 0)].tolist()
        ways: dict[tuple[bool, tuple[str, ...]], list[int]] = {}
        for index, (position, entry) in enumerate(zip(positions.tolist(), entries.tolist(), strict=True)):
            chain, _, _, written_at = entry
            facts: tuple[str, ...] = (_CONTENTS.get(chain, "overwritten"),)
            preempted_at = self._interrupted.get(parents[index])
            if preempted_at is not None and (written_at <= preempted_at or chain == ZEROED):
                facts = _LEFT_BY_PREEMPTION
            ways.setdefault((position < (request.cached or 0), facts), []).append(index)
        for (is_hit, facts), indices in ways.items():
            at = indices[0]
            contents = self._contents(entries[at])
            if facts == _LEFT_BY_PREEMPTION and entries[at]["chain"] != NEVER_WRITTEN:
                contents = f"was never written for these tokens, and {contents}"
            place = read.group.describe(slots[at])
            lines = [
                f"{request.label} reads position {positions[at]} from {place}, which {contents}.",
                f"{len(indices)} of its slots do not hold its tokens: "
                f"positions {_ranges(positions[indices])}; slots {_ranges(slots[indices])}.",
            ]
            if is_hit:
                lines.append(f"The prefix cache gave it its first {request.cached} positions.")
            if facts == _LEFT_BY_PREEMPTION:
                lines.append(
                    f"A request with these tokens was preempted after step {self._interrupted[parents[at]]}, "
                    "before it had run that position."
                )
            rule: Rule = "cache-hit-holds-chain" if is_hit else "read-holds-chain"
            self._breaches.add(rule, facts, self._step, "\n".join(lines), read)

    def _shadow(self, group: AttentionGroup) -> Shadow:
        if group not in self._shadows:
            self._shadows[group] = Shadow(group)
        return self._shadows[group]

    def _breach(self, rule: Rule, fact: str, what: str, operation: Operation) -> None:
        self._breaches.add(rule, (fact,), self._step, what, operation)

    def _token(self, entry: Any) -> str:
        return f"request {self._requests.names[entry['writer']]!r}, position {entry['position']}"

    def _in_use(self, group: AttentionGroup, slot: Any, holder: Request, entry: Any) -> str:
        return f"{group.describe(slot)}, which {holder.label} is using. It {self._contents(entry)}."

    def _contents(self, entry: Any) -> str:
        if entry["chain"] == NEVER_WRITTEN:
            return "was never written"
        if entry["chain"] == ZEROED:
            return f"was zeroed at step {entry['step']}"
        return f"was last written {self._last_write(entry)}"

    def _last_write(self, entry: Any) -> str:
        name = self._requests.names[entry["writer"]]
        where = ", in another group" if entry["chain"] == OTHER_GROUP else ""
        return f"by request {name!r} for position {entry['position']} at step {entry['step']}{where}"


def _chunk_start(position: int, chunk: int) -> int:
    return position // chunk * chunk if chunk else 0


def _cut_into_chunks(rows: list[Row], chunk: int) -> list[Row]:
    if not chunk:
        return rows
    pieces = []
    for request, start, positions in rows:
        for origin in range(_chunk_start(positions.start, chunk), positions.stop, chunk):
            piece = range(max(origin, positions.start), min(origin + chunk, positions.stop))
            pieces.append(Row(request, start + piece.start - positions.start, piece))
    return pieces


def _is_held(holder: Request, group: AttentionGroup, slots: Ints) -> Ints:
    if group not in holder.holds or not len(slots):
        return np.zeros(len(slots), dtype=bool)
    return np.isin(slots, holder.holds[group])


def _ranges(numbers: Ints) -> str:
    ranges = np.split(numbers, np.flatnonzero(np.diff(numbers) != 1) + 1)
    shown = [f"{each[0]}-{each[-1]}" if len(each) > 1 else str(each[0]) for each in ranges[:_MOST_RANGES]]
    if len(ranges) > _MOST_RANGES:
        shown.append("...")
    return ", ".join(shown)
