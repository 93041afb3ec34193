"""Reads the scheduler's block pool: whose each block is, and whether all have come back."""

import collections
from collections.abc import Iterable, Iterator
from typing import Any

from pytest_kvguard.support.patching import need


def owned(manager: Any, request_ids: Iterable[str]) -> dict[str, list[list[int]]]:
    """A block that has fewer references than holders is nobody's: the pool will give it away too soon."""
    held = {request_id: need(manager, "get_blocks")(request_id).blocks for request_id in request_ids}
    holders = collections.Counter(
        block.block_id for groups in held.values() for group in groups for block in group
    )
    return {
        request_id: [
            [
                block.block_id if block.ref_cnt >= holders[block.block_id] or block.is_null else -1
                for block in group
            ]
            for group in groups
        ]
        for request_id, groups in held.items()
    }


def checkpoints(output: Any) -> Iterator[tuple[str, int, int]]:
    """A step may leave states in blocks that are in no table. Gives the request, group and block of each."""
    for group, by_request in (getattr(output, "mamba_prefill_checkpoints", None) or {}).items():
        for request_id, (_offset, block_id) in by_request.items():
            yield request_id, group, block_id


def fault(pool: Any, free_at_start: int) -> tuple[str | None, int | None]:
    """Of a pool that no request or transfer should be using, with a block that shows it."""
    if miscounted := [block for block in need(pool, "blocks") if block.ref_cnt < 0 and not block.is_null]:
        block_id = miscounted[0].block_id
        return f"block {block_id} has been freed more often than it was taken", block_id
    free = need(pool, "get_num_free_blocks")()
    if free < free_at_start:
        held = [block.block_id for block in pool.blocks if block.ref_cnt and not block.is_null]
        some = ", ".join(map(str, held[:6]))
        return f"{free_at_start - free} blocks are still held, such as {some}", next(iter(held), None)
    if free > free_at_start:
        return (
            f"{free} blocks are counted as free, where there were {free_at_start}: some were freed twice",
            None,
        )
    return None, None
