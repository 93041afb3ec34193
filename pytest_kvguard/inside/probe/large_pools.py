"""In a large pool the workloads would never reach the blocks whose offsets overflow 32 bits."""

from typing import Any

from pytest_kvguard.support.patching import need

_LEAST_BYTES = 1 << 31


def is_large(cache_config: Any) -> bool:
    size = sum(tensor.size for tensor in need(cache_config, "kv_cache_tensors"))
    if not size and need(cache_config, "kv_cache_groups"):
        # From vLLM 0.36 the scheduler is told of no tensors.
        block = max(need(stage, "bytes_per_block") for stage in need(cache_config, "pipeline_stages"))
        size = need(cache_config, "num_blocks") * block
    return bool(size >= _LEAST_BYTES)


def hand_out_first(scheduler: Any, highest: bool) -> None:
    """Sorts the free blocks of a large pool by their ids."""
    if is_large(need(scheduler, "kv_cache_config")):
        free = need(scheduler, "kv_cache_manager.block_pool.free_block_queue")
        blocks = free.popleft_n(free.num_free_blocks)
        is_reversed = highest == _gives_the_oldest_first(free, blocks[:2])
        free.append_n(sorted(blocks, key=lambda block: block.block_id, reverse=is_reversed))


def _gives_the_oldest_first(empty_queue: Any, blocks: list[Any]) -> bool:
    """A fork may evict in another order."""
    empty_queue.append_n(blocks)
    given = [empty_queue.popleft_n(1)[0].block_id for _ in blocks]
    return given == [block.block_id for block in blocks]
