"""Faults in the scheduler's block pool and prefix cache."""

from collections.abc import Callable
from typing import Any

from pytest_kvguard.inside.faults.startup import Fired
from pytest_kvguard.support.patching import around, need, returns


def _pool(scheduler: Any) -> Any:
    return need(scheduler, "kv_cache_manager.block_pool")


def null_block_counted(scheduler: Any, fired: Fired) -> None:
    pool = _pool(scheduler)
    fired()
    pool.free_block_queue.remove(pool.blocks.pop())
    pool.num_gpu_blocks -= 1


def hash_ignores_parent(_scheduler: Any, fired: Fired) -> None:
    from vllm.v1.core import kv_cache_utils

    def orphan(original: Callable[..., Any], hasher: Any, parent: Any, *args: Any, **kwargs: Any) -> Any:
        if parent:
            fired()
        return original(hasher, None, *args, **kwargs)

    around(kv_cache_utils, "hash_block_tokens", orphan)


def evicted_block_stays_cached(scheduler: Any, fired: Fired) -> None:
    def forget_to_evict(_original: Callable[..., Any], block: Any) -> bool:
        if block.block_hash is not None:
            fired()
            block.reset_hash()
        return False

    around(_pool(scheduler), "_maybe_evict_cached_block", forget_to_evict)


def block_handed_out_twice(scheduler: Any, fired: Fired) -> None:
    pool = _pool(scheduler)
    last: list[Any] = []

    def allocate(original: Callable[..., list[Any]], count: int, *args: Any, **kwargs: Any) -> list[Any]:
        live = [block for block in last if block.ref_cnt and block.block_hash is None]
        if count == 1 and live:
            fired()
            last.clear()
            live[0].ref_cnt += 1
            return live
        blocks = original(count, *args, **kwargs)
        last[:] = blocks[-1:]
        return blocks

    around(pool, "get_new_blocks", allocate)


def window_freed_early(scheduler: Any, fired: Fired) -> None:
    _free_window_early(scheduler, fired, scheduler.cache_config.block_size)


def window_freed_a_token_early(scheduler: Any, fired: Fired) -> None:
    _free_window_early(scheduler, fired, 1)


def _free_window_early(scheduler: Any, fired: Fired, tokens: int) -> None:
    def skip_more(original: Callable[[int], int], computed: int) -> int:
        if skipped := original(computed):
            fired()
            return min(skipped + tokens, computed)
        return skipped

    for manager in need(scheduler, "kv_cache_manager.coordinator.single_type_managers"):
        around(manager, "get_num_skipped_tokens", skip_more)


def cache_never_hits(scheduler: Any, fired: Fired) -> None:
    def miss(original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        if original(*args, **kwargs):
            fired()

    around(_pool(scheduler), "get_cached_block", miss)


def reset_keeps_cache(scheduler: Any, fired: Fired) -> None:
    def claim_success(_original: Callable[..., Any]) -> bool:
        fired()
        return True

    around(_pool(scheduler), "reset_prefix_cache", claim_success)


def state_cached_off_boundary(scheduler: Any, fired: Fired) -> None:
    """A chunk ends just short of the prompt's last full block, whose state is cached as if it had not."""

    def split(_original: Callable[..., Any], request: Any, tokens: int, *hits: int) -> int:
        start, block = request.num_computed_tokens + sum(hits), need(scheduler, "block_size")
        end = (request.num_prompt_tokens - 1) // block * block - 5
        if start < end < start + tokens:
            fired()
            return int(end - start)
        return tokens

    around(scheduler, "_mamba_block_aligned_split", split)
    for manager in need(scheduler, "kv_cache_manager.coordinator.single_type_managers"):
        manager._record_mid_block_states = returns()  # the later guard against just this
