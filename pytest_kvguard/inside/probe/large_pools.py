"""In a large pool the workloads would never reach the blocks whose offsets overflow 32 bits."""

from typing import Any

from pytest_kvguard.support.patching import need

_LEAST_BYTES = 1 << 31


def is_large(cache_config: Any) -> bool:
    return bool(sum(tensor.size for tensor in need(cache_config, "kv_cache_tensors")) >= _LEAST_BYTES)


def hand_out_first(scheduler: Any, highest: bool) -> None:
    """Sorts the free blocks of a large pool by their ids."""
    if is_large(need(scheduler, "kv_cache_config")):
        free = need(scheduler, "kv_cache_manager.block_pool.free_block_queue")
        blocks = free.popleft_n(free.num_free_blocks)
        free.append_n(sorted(blocks, key=lambda block: block.block_id, reverse=highest))
