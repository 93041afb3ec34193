"""Rules on the pool of blocks: `pool-holds-request`, `cache-holds-pool` and `cache-dtype-agrees`."""

import math

from pytest_kvguard import kinds
from pytest_kvguard.checks.geometry import regions
from pytest_kvguard.checks.geometry.audit import Audit, Part
from pytest_kvguard.checks.geometry.history import Evidence
from pytest_kvguard.domain.snapshot import Cache, Group, SizeCopy

_HOLDS_POOL = "cache-holds-pool"


def check(audit: Audit) -> None:
    state = audit.state
    if not state.block_counts:
        return  # which leaves Part.POOL uncompared, and so is a gap
    pool = state.block_counts[0]
    in_scheduler = audit.core.block_counts if audit.core else []
    for copy in in_scheduler:
        audit.compares(_HOLDS_POOL, copy.where, part=Part.SCHEDULER_POOL)
        if copy.value > pool.value:
            why = "The scheduler hands out blocks that do not exist."
            audit.report(_HOLDS_POOL, [Evidence.of(copy), Evidence.of(pool)], why)
    audit.compares("pool-holds-request", pool.where, part=Part.POOL)
    _holds_request(audit, pool, min(copy.value for copy in state.block_counts + in_scheduler))
    for group in state.groups:
        for cache in group.caches:
            if not _cache_is_sound(audit, group, cache, pool):
                break  # the group's other layers would say the same


def _holds_request(audit: Audit, pool: SizeCopy, blocks: int) -> None:
    """A group of an unknown kind counts as needing nothing, so `needed` is never too high."""
    state = audit.state
    needed = 0
    for group in audit.known_groups:
        if group.has_layers:
            tokens = kinds.KINDS[group.kind].widest_read(state.max_model_len, group.span)
            needed += math.ceil(tokens / (group.block_size * group.context_parallel)) + group.draft_blocks
    usable = blocks - 1
    if usable < needed:
        why = (
            f"A full-length request needs {needed} blocks. Less the null block there are {usable}, "
            "so it waits for ever."
        )
        audit.report("pool-holds-request", [Evidence.of(pool), Evidence.of_length(state)], why)


def _cache_is_sound(audit: Audit, group: Group, cache: Cache, pool: SizeCopy) -> bool:
    audit.compares(_HOLDS_POOL, cache.layer, group)
    slots = _usable_slots(cache, group)
    if audit.knows(group) and slots < pool.value * group.block_size:
        evidence = [Evidence.of_cache(cache, f"{slots} slots"), Evidence.of(pool)]
        why = f"The pool's last blocks of {group.block_size} lie outside this tensor."
        audit.report(_HOLDS_POOL, evidence, why, group)
        return False

    end = regions.of_tensor(cache).end
    if end > cache.storage_bytes:
        evidence = [Evidence.of_cache(cache, end), Evidence("storage", cache.storage_bytes, "bytes")]
        audit.report(_HOLDS_POOL, evidence, "The view reaches past its storage.", group)
        return False

    if not audit.knows(group):  # its layers may view their blocks as they please
        return True
    audit.compares("cache-dtype-agrees", cache.layer, group)
    if cache.item_bytes != cache.spec_item_bytes:
        evidence = [
            Evidence.of_cache(cache, cache.dtype),
            Evidence("spec", f"{cache.spec_item_bytes}-byte items", f"groups[{group.index}]"),
        ]
        audit.report("cache-dtype-agrees", evidence, "Blocks were sized for another dtype.", group)
        return False
    return True


def _usable_slots(cache: Cache, group: Group) -> int:
    if cache.kernel_block_stride:  # the tensor then spans other layers' kernel blocks too
        return regions.whole_blocks(cache, group.block_size) * group.block_size
    return cache.blocks * cache.tokens_per_block
