"""Judges what changes slots: a step's writes, and the blocks that are zeroed or copied before them."""

from typing import Any

import numpy as np

from pytest_kvguard.inside.ledger.cache import Cache, ranges
from pytest_kvguard.inside.ledger.operations import AttentionGroup, Copy, Ints, Operation, Write, Zero
from pytest_kvguard.inside.ledger.requests import Request, Row
from pytest_kvguard.inside.ledger.shadow import ENTRY, NEVER_WRITTEN, ZEROED

Written = tuple[Ints, Ints]  # slots, and where in the batch the token of each is


class Writes:
    def __init__(self, cache: Cache) -> None:
        self._cache, self._breach = cache, cache.breach

    def zero(self, zero: Zero) -> None:
        if self._is_in_pool(zero, zero.blocks):
            slots = self._cache.shadow(zero.group).slots_of(zero.blocks)
            entries = np.zeros(len(slots), dtype=ENTRY)
            entries["chain"], entries["step"] = ZEROED, self._cache.step
            self._replace(zero, slots, entries, "zeroed", "zeroing new blocks clears")
            self._cache.note("zeroed", zero.group, zero.blocks)
            if zero.unzeroed:
                self._report_unzeroed(zero)

    def _report_unzeroed(self, zero: Zero) -> None:
        first = zero.unzeroed[0]
        what = (
            f"the runner was told to zero block {first.block}, and {first.layer} holds old bytes there.\n"
            "Those may be NaN, which a kernel that reads past a request's end spreads."
        )
        self._breach("new-block-is-zeroed", "unzeroed", what, zero, slot=first.block * zero.group.block_size)

    def copy(self, copy: Copy) -> bool:
        """Gives whether its blocks exist."""
        if not self._is_in_pool(copy, np.concatenate([copy.sources, copy.destinations])):
            return False
        shadow = self._cache.shadow(copy.group)
        entries = shadow.entries(shadow.slots_of(copy.sources))
        slots = shadow.slots_of(copy.destinations)
        self._replace(copy, slots, entries, "copied-over", "a block copy overwrites")
        self._cache.note("copied", copy.group, copy.destinations, detail=f"from {ranges(copy.sources)}")
        return True

    def _is_in_pool(self, operation: Operation, blocks: Ints) -> bool:
        outside = blocks[(blocks < 0) | (blocks >= operation.group.num_blocks)]
        if len(outside):
            what = f"block {outside[0]} is copied or zeroed, in a pool of {operation.group.num_blocks}."
            self._breach("index-in-bounds", "block", what, operation)
        return not len(outside)

    def _replace(self, operation: Operation, slots: Ints, entries: Ints, fact: str, action: str) -> None:
        """Stores what no request writes, so that any request which holds the slots loses by it."""
        shadow = self._cache.shadow(operation.group)
        before = shadow.entries(slots)
        shadow.store(slots, entries)
        changed = np.flatnonzero(before["chain"] != entries["chain"])
        for holder in self._cache.requests.live.values():
            if len(lost := changed[_is_held(holder, operation.group, slots[changed])]):
                place = self._in_use(operation.group, slots[lost[0]], holder, before[lost[0]])
                self._breach(
                    "write-is-exclusive", fact, f"{action} {place}", operation, holder.name, slots[lost[0]]
                )

    def write(self, writes: list[Write], rows: list[Row]) -> dict[AttentionGroup, Written]:
        tokens = np.zeros(sum(len(row.positions) for row in rows), dtype=ENTRY)
        tokens["step"] = self._cache.step
        for request, start, positions, _ in rows:
            own = tokens[start : start + len(positions)]
            own["writer"], own["position"] = request.number, positions
            own["chain"] = request.chain[positions.start : positions.stop]
        # A group has one shadow, which is true of all its layers as long as they write alike.
        applied: dict[AttentionGroup, tuple[Write, Ints]] = {}
        written = {}
        for write in writes:
            slots = self._slots_written(write, tokens)
            if slots is None:
                continue
            if write.group in applied:
                self._compare_writes(*applied[write.group], write, slots, tokens)
                continue
            applied[write.group] = write, slots
            stored = self._usable(write, slots, tokens)
            self.store(write, slots[stored], tokens[stored])
            self._check_owners(write, slots, rows)
            written[write.group] = slots[stored], stored
            for request, start, positions, _ in rows:
                taken = slots[start : start + len(positions)]
                blocks = taken[taken >= 0] // write.group.block_size
                self._cache.note("written", write.group, blocks, request.name, _span(positions))
        return written

    def _slots_written(self, write: Write, tokens: Ints) -> Ints | None:
        """One for each token of the batch."""
        if write.slot_mapping is None:
            what = f"{write.writer} is given no slot mapping, so it stores none of the step's tokens."
            self._breach("scheduled-token-written", "no-mapping", what, write)
            return None
        slots, padding = write.slot_mapping[: len(tokens)], write.slot_mapping[len(tokens) :]
        if len(strays := padding[padding >= 0]):
            what = f"a padding token writes {write.group.describe(strays[0])}."
            self._breach("write-is-exclusive", "padding", what, write, slot=strays[0])
        if len(slots) < len(tokens):
            slots = np.concatenate([slots, np.full(len(tokens) - len(slots), -1)])
        return slots

    def _compare_writes(
        self, first: Write, first_slots: Ints, other: Write, slots: Ints, tokens: Ints
    ) -> None:
        if len(differing := np.flatnonzero(slots != first_slots)):
            at = differing[0]
            what = (
                f"{self._cache.token(tokens[at])} is written to slot {first_slots[at]} by {first.writer}, "
                f"but to slot {slots[at]} by {other.writer}."
            )
            self._breach(
                "layers-write-alike", "other-slot", what, other, self._cache.writer(tokens[at]), slots[at]
            )

    def _usable(self, write: Write, slots: Ints, tokens: Ints) -> Ints:
        """The indices of the tokens that go to a slot of the pool."""
        group = write.group
        is_usable = _is_usable(group, slots)
        is_own = group.shard.owner(tokens["position"]) == group.shard.rank
        for at in np.flatnonzero(is_own & ~is_usable):
            self._report_unusable(write, slots[at], tokens[at])
        if len(doubled := np.flatnonzero(~is_own & (slots >= 0))):
            token = tokens[doubled[0]]
            what = (
                f"{self._cache.token(token)} belongs to context-parallel rank "
                f"{group.shard.owner(token['position'])}, but rank {group.shard.rank} writes it too, "
                f"to {group.describe(slots[doubled[0]])}."
            )
            self._breach(
                "position-on-one-rank", "written", what, write, self._cache.writer(token), slots[doubled[0]]
            )
        return np.flatnonzero(is_usable)

    def store(self, write: Operation, slots: Ints, tokens: Ints) -> None:
        group, shadow = write.group, self._cache.shadow(write.group)
        before = shadow.entries(slots)
        shadow.store(slots, tokens)
        if len(lost := np.flatnonzero(shadow.chains(slots) != tokens["chain"])):
            winner = self._cache.last_write(shadow.entries(slots)[lost[0]])
            place = group.describe(slots[lost[0]])
            what = f"{self._cache.token(tokens[lost[0]])} shares {place} with a write {winner}."
            self._breach(
                "write-is-exclusive",
                "same-step",
                what,
                write,
                self._cache.writer(tokens[lost[0]]),
                slots[lost[0]],
            )
        self._check_holders(write, slots, tokens, before)
        # KV groups draw on one pool, so a block written by one is lost to the others.
        for other, theirs in self._cache.shadows.items():
            if other.kv_group != group.kv_group:
                theirs.lose_to_other_group(slots // group.block_size, tokens)

    def _report_unusable(self, write: Write, slot: Any, token: Any) -> None:
        group, whose, name = write.group, self._cache.token(token), self._cache.writer(token)
        if slot < 0:
            what = f"{whose} has slot {slot}, so it is never written."
            self._breach("scheduled-token-written", "no-slot", what, write, name, slot)
        elif slot < group.block_size:
            what = f"{whose} is written to the null block, at slot {slot}."
            self._breach("null-block-untouched", "written", what, write, name, slot)
        else:
            what = f"{whose} is written to {group.describe(slot)}, in a pool of {group.num_blocks}."
            self._breach("index-in-bounds", "slot", what, write, name, slot)

    def _check_holders(self, write: Operation, slots: Ints, tokens: Ints, before: Ints) -> None:
        changed = np.flatnonzero((before["chain"] != tokens["chain"]) & (before["chain"] != NEVER_WRITTEN))
        if not len(changed):
            return
        for holder in self._cache.requests.live.values():
            rivals = changed[tokens["writer"][changed] != holder.number]
            if len(lost := rivals[_is_held(holder, write.group, slots[rivals])]):
                place = self._in_use(write.group, slots[lost[0]], holder, before[lost[0]])
                what = f"{self._cache.token(tokens[lost[0]])} overwrites {place}"
                self._breach("write-is-exclusive", "in-use", what, write, holder.name, slots[lost[0]])
                return

    def _check_owners(self, write: Write, slots: Ints, rows: list[Row]) -> None:
        group = write.group
        for row in rows:
            own = slots[row.start : row.start + len(row.positions)]
            for at in row.unowned(group, own // group.block_size):
                if _is_usable(group, own[at]):  # else it is reported
                    what = (
                        f"{row.request.label} writes position {row.positions[at]} to "
                        f"{group.describe(own[at])}, which the scheduler does not hold for it."
                    )
                    self._breach("block-is-owned", "written", what, write, row.request.name, own[at])
                    return

    def _in_use(self, group: AttentionGroup, slot: Any, holder: Request, entry: Any) -> str:
        return f"{group.describe(slot)}, which {holder.label} is using. It {self._cache.contents(entry)}."


def _span(positions: range) -> str:
    return f"positions {positions[0]}-{positions[-1]}" if len(positions) > 1 else f"position {positions[0]}"


def _is_usable(group: AttentionGroup, slots: Ints) -> Ints:
    """In the pool, and past its null block."""
    return (slots >= group.block_size) & (slots < group.num_blocks * group.block_size)


def _is_held(holder: Request, group: AttentionGroup, slots: Ints) -> Ints:
    if group not in holder.holds or not len(slots):
        return np.zeros(len(slots), dtype=bool)
    return np.isin(slots, holder.holds[group])
