"""What each slot of one attention group holds, and who put it there."""

from typing import Any

import numpy as np

from pytest_kvguard.inside.ledger.operations import AttentionGroup, Ints

ENTRY = np.dtype([("chain", np.uint64), ("writer", np.int32), ("position", np.int32), ("step", np.int32)])
# In place of a chain.
NEVER_WRITTEN = 0
OTHER_GROUP = 1
ZEROED = 2
FAILED_LOAD = 3  # or computed from one
DRAFT = 4  # a drafter's guess


class Shadow:
    """A block gets a row of entries when it is first written. Row 0 stands for all the others."""

    def __init__(self, group: AttentionGroup, entry: np.dtype[Any] = ENTRY) -> None:
        self._block_size = group.block_size
        self._row_of_block = np.zeros(group.num_blocks, dtype=np.int64)
        self._entries = np.zeros(4 * group.block_size, dtype=entry)
        self._rows_used = 1

    def chains(self, slots: Ints) -> Ints:
        return self._entries["chain"][self._index(slots)]

    def entries(self, slots: Ints) -> Ints:
        return self._entries[self._index(slots)]

    def store(self, slots: Ints, entries: Ints) -> None:
        self._make_room(slots // self._block_size)
        self._entries[self._index(slots)] = entries

    def lose_to_other_group(self, blocks: Ints, writes: Ints) -> None:
        """Each of `writes` went to the block beside it, through another KV group's tensors."""
        rows = self._row_of_block[blocks]
        if rows.any():
            marks = writes[rows > 0]
            marks["chain"] = OTHER_GROUP
            self._entries.reshape(-1, self._block_size)[rows[rows > 0]] = marks[:, None]

    def spoil(self, blocks: Ints, computed_from: dict[int, int]) -> None:
        """Those blocks failed to load. Each of those requests computed from them, from that position on."""
        for writer, first in computed_from.items():
            is_spoilt = (self._entries["writer"] == writer) & (self._entries["position"] >= first)
            self._entries["chain"][is_spoilt] = FAILED_LOAD
        entries = np.zeros(len(blocks) * self._block_size, dtype=ENTRY)
        entries["chain"] = FAILED_LOAD
        self.store(self.slots_of(blocks), entries)

    def slots_of(self, blocks: Ints) -> Ints:
        slots: Ints = blocks[:, None] * self._block_size + np.arange(self._block_size)
        return slots.ravel()

    def _index(self, slots: Ints) -> Ints:
        blocks, offsets = np.divmod(slots, self._block_size)
        index: Ints = self._row_of_block[blocks] * self._block_size + offsets
        return index

    def _make_room(self, blocks: Ints) -> None:
        new = np.unique(blocks[self._row_of_block[blocks] == 0])
        self._row_of_block[new] = np.arange(self._rows_used, self._rows_used + len(new))
        self._rows_used += len(new)
        needed = self._rows_used * self._block_size
        if needed > len(self._entries):
            self._entries = np.concatenate([self._entries, np.zeros(needed, dtype=self._entries.dtype)])
