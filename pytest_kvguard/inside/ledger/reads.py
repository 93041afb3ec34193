"""Works out which slots attention reads for each request, and judges its lengths and its table."""

import math
from typing import Any, NamedTuple

import numpy as np

from pytest_kvguard.inside.ledger.cache import Cache
from pytest_kvguard.inside.ledger.operations import DraftPass, Ints, Read
from pytest_kvguard.inside.ledger.requests import Request, Row


class Context(NamedTuple):
    """What one request reads in one group."""

    read: Read
    request: Request
    positions: Ints
    slots: Ints

    @property
    def chains(self) -> Ints:
        chains: Ints = self.request.chain[self.positions]
        return chains

    def part(self, chosen: Any) -> "Context":
        return Context(self.read, self.request, self.positions[chosen], self.slots[chosen])


class Reads:
    def __init__(self, cache: Cache) -> None:
        self._breach = cache.breach

    def contexts(self, read: Read, rows: list[Row]) -> list[Context]:
        group, rows = read.group, _cut_into_chunks(rows, read.group.chunk)
        starts, lengths = read.query_start_loc.tolist(), read.seq_lens.tolist()
        if not self.has_room(read, rows):
            return []
        contexts = []
        for index, row in enumerate(rows):
            self._check_lengths(read, index, row, starts[index : index + 2], lengths[index])
            if context := self.context(read, index, row):
                is_read_again = context.positions >= group.first_read(row.positions.stop)
                row.request.holds[group] = context.slots[is_read_again]
                self._check_owner(context, row)
                contexts.append(context)
        for index in range(len(rows), _room(read)):
            self._read_padding(read, index, lengths[index])
        return contexts

    def has_room(self, operation: Read | DraftPass, rows: list[Row]) -> bool:
        if (room := _room(operation)) < len(rows):
            what = f"attention is given {room} requests, but {len(rows)} are scheduled."
            self._breach("scheduled-token-written", "not-in-batch", what, operation)
        return room >= len(rows)

    def _check_lengths(self, read: Read, index: int, row: Row, query: list[int], length: int) -> None:
        request, start, positions, _ = row
        if query != [start, start + len(positions)]:
            what = (
                f"{request.label} has {len(positions)} tokens scheduled, from {start} in the batch, "
                f"but attention is given {query[1] - query[0]}, from {query[0]}."
            )
            self._breach("scheduled-token-written", "token-count", what, read, request.name)
        end = _chunk_start(positions.start, read.group.chunk) + length  # a row starts with its chunk
        if end != positions.stop:
            what = (
                f"{request.label} ends at position {positions[-1]}, but attention is given a length of {end}."
            )
            fact = "too-long" if end > positions.stop else "too-short"
            self._breach("reads-whole-context", fact, what, read, request.name)
        shard = read.group.shard
        if shard.ranks > 1 and read.local_seq_lens is not None:
            held, given = len(shard.own(range(positions.stop))), read.local_seq_lens[index]
            if held != given:
                what = (
                    f"context-parallel rank {shard.rank} holds {held} of the {positions.stop} positions of "
                    f"{request.label}, but attention is told that it holds {given}."
                )
                self._breach("position-on-one-rank", "read", what, read, request.name)
        if read.common_prefix > positions.start:
            what = (
                f"{request.label} runs position {positions.start}, but cascade attention gives every query "
                f"the first {read.common_prefix} positions, with no causal mask."
            )
            self._breach("reads-whole-context", "common-prefix", what, read, request.name)

    def context(self, read: Read, index: int, row: Row) -> Context | None:
        group, request, table = read.group, row.request, read.block_table[index]
        size, origin = group.kernel_block_size, _chunk_start(row.positions.start, group.chunk)
        first = max(group.first_read(row.positions.start), origin)
        positions = group.shard.own(range(first, row.positions.stop))
        columns, offsets = np.divmod(group.shard.places(positions - origin), size)
        if len(columns) and columns[-1] >= len(table):
            length = row.positions.stop
            what = f"{request.label} reads {length} positions through {len(table)} columns of {size}."
            self._breach("index-in-bounds", "short-row", what, read, request.name)
            return None
        entries = table[columns].astype(np.int64)
        if read.common_prefix:
            entries = np.where(positions < read.common_prefix, read.block_table[0, columns], entries)
        blocks, parts = np.divmod(entries, group.kernel_block_stride)
        outside = (blocks < 0) | (blocks >= group.num_blocks) | (parts * size >= group.block_size)
        if outside.any():
            at = int(np.argmax(outside))
            what = (
                f"{request.label} reads position {positions[at]} through table entry {entries[at]}, "
                f"outside a pool of {group.num_blocks} blocks."
            )
            self._breach("index-in-bounds", "table-entry", what, read, request.name)
            return None
        return Context(read, request, positions, blocks * group.block_size + parts * size + offsets)

    def _check_owner(self, context: Context, row: Row) -> None:
        read, group = context.read, context.read.group
        if read.common_prefix:  # another's blocks will do there, if they hold the same chains
            context = context.part(context.positions >= read.common_prefix)
        if len(unowned := row.unowned(group, context.slots // group.block_size)):
            what = (
                f"{row.request.label} reads position {context.positions[unowned[0]]} from "
                f"{group.describe(context.slots[unowned[0]])}, which the scheduler does not hold for it. "
                "Any request may be given that block, and overwrite it."
            )
            self._breach("block-is-owned", "read", what, read, row.request.name, context.slots[unowned[0]])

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


def _chunk_start(position: int, chunk: int) -> int:
    return position // chunk * chunk if chunk else 0


def _room(operation: Read | DraftPass) -> int:
    return min(len(operation.query_start_loc) - 1, len(operation.seq_lens), len(operation.block_table))


def _cut_into_chunks(rows: list[Row], chunk: int) -> list[Row]:
    if not chunk:
        return rows
    pieces = []
    for request, start, positions, owned in rows:
        for origin in range(_chunk_start(positions.start, chunk), positions.stop, chunk):
            piece = range(max(origin, positions.start), min(origin + chunk, positions.stop))
            pieces.append(Row(request, start + piece.start - positions.start, piece, owned))
    return pieces
