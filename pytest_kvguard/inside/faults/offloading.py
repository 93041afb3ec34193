"""Faults in a connector that keeps blocks on the host."""

import collections
from collections.abc import Callable, Iterable
from typing import Any

from pytest_kvguard.inside.faults.startup import Fired
from pytest_kvguard.support.patching import around, need


def load_misplaced(scheduler: Any, fired: Fired) -> None:
    """The connector is given the request's first two blocks in the wrong order."""

    def allocated(original: Callable[..., Any], request: Any, blocks: Any, tokens: int) -> Any:
        first, *others = blocks.blocks
        if tokens and len(first) > 1 and not first[0].block_hash:
            fired()
            blocks = type(blocks)(([first[1], first[0], *first[2:]], *others))
        return original(request, blocks, tokens)

    around(need(scheduler, "connector"), "update_state_after_alloc", allocated)


def stored_block_freed_twice(scheduler: Any, fired: Fired) -> None:
    """A store that has fallen behind a window holds some blocks twice, and gives them back in one call."""
    pool = need(scheduler, "kv_cache_manager.block_pool")

    def free(original: Callable[..., Any], blocks: Iterable[Any], *args: Any, **kwargs: Any) -> None:
        listed = list(blocks)
        original(listed, *args, **kwargs)
        for block_id, count in collections.Counter(block.block_id for block in listed).items():
            block = pool.blocks[block_id]
            if count > 1 and not block.ref_cnt and not block.is_null:
                fired()
                pool.free_block_queue.append(block)

    around(pool, "free_blocks", free)
