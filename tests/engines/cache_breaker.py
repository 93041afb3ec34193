"""A kernel hook that breaks vLLM's prefix cache in the way that the engine's seed picks."""

import functools

from pytest_kvguard.support.patching import after, around

NEVER_HITS, IGNORES_RESETS, TURNS_CACHING_OFF = range(201, 204)
UNDERESTIMATES, LOSES_A_LINK, KEEPS_REQUESTS, LOSES_ENCODER_SLOT, HIDES_EVICTIONS, TELLS_NO_PARENT = range(
    204, 210
)
ZEROES_NOTHING, CACHES_NO_LAST_STEP, MASKS_NOTHING, NEVER_PAUSES, RESTARTS_NOTHING = range(210, 215)
TELLS_NO_SALT, MISSES_UNTIL_RESET = 215, 216
KEEPS_HASHES, KEEPS_A_PLACE, PUBLISHES_NOTHING, TELLS_NO_IMAGE, TELLS_NO_KIND = range(217, 222)
EVICTS_NEWEST, EVICTS_WHAT_IT_FREES, SWAPS_KINDS, KEEPS_NO_INTERVAL = range(222, 226)


def register(_kernels):
    from vllm.engine.arg_utils import EngineArgs
    from vllm.v1.core.sched.scheduler import Scheduler

    create_config, create_scheduler = EngineArgs.create_engine_config, Scheduler.__init__

    def create_other_config(arguments, *args, **kwargs):
        if arguments.seed == TURNS_CACHING_OFF:
            arguments.enable_prefix_caching = False
        elif arguments.seed == KEEPS_NO_INTERVAL:
            arguments.prefix_cache_retention_interval = 0
        return create_config(arguments, *args, **kwargs)

    def create_broken_scheduler(scheduler, *args, **kwargs):
        create_scheduler(scheduler, *args, **kwargs)
        pool, seed = scheduler.kv_cache_manager.block_pool, scheduler.vllm_config.model_config.seed
        if seed == NEVER_HITS:
            pool.get_cached_block = lambda *_: None
        elif seed == MISSES_UNTIL_RESET:
            pool.get_cached_block = lambda *_: None
            after(pool, "reset_prefix_cache", lambda *_: vars(pool).pop("get_cached_block", None))
        elif seed == EVICTS_NEWEST:  # which is no fault
            _evict_newest_first(pool.free_block_queue)
        elif seed == EVICTS_WHAT_IT_FREES:
            around(pool, "free_blocks", functools.partial(_free_and_evict, pool))
        elif seed == IGNORES_RESETS:
            pool.reset_prefix_cache = lambda: True
        elif seed == ZEROES_NOTHING:
            scheduler.needs_kv_cache_zeroing = False
        elif seed == CACHES_NO_LAST_STEP:
            scheduler.kv_cache_manager.cache_blocks = lambda *_: None
        elif seed == NEVER_PAUSES:
            scheduler.set_pause_state = lambda _state: None
        elif seed == RESTARTS_NOTHING:
            scheduler.reset_prefix_cache = lambda *_args, **_kwargs: True
        elif seed == MASKS_NOTHING:
            scheduler.get_grammar_bitmask = lambda _output: None
            scheduler.structured_output_manager.accept_tokens = lambda *_: True
        else:
            _break_records(scheduler, seed)

    EngineArgs.create_engine_config, Scheduler.__init__ = create_other_config, create_broken_scheduler


def _evict_newest_first(queue):
    def take_newest(take, count):
        blocks = take(queue.num_free_blocks)
        queue.append_n(blocks[: len(blocks) - count])
        return blocks[len(blocks) - count :]

    around(queue, "popleft_n", take_newest)


def _free_and_evict(pool, free, blocks, *args, **kwargs):
    blocks = list(blocks)
    pool.evict_blocks({block.block_id for block in blocks if not block.is_null})
    return free(blocks, *args, **kwargs)


def _break_records(scheduler, seed):
    manager = scheduler.kv_cache_manager
    pool, (group,) = manager.block_pool, manager.coordinator.single_type_managers[:1]
    queue = pool.free_block_queue

    def lose_link(_blocks):
        queue.fake_free_list_head.next_free_block.prev_free_block = queue.fake_free_list_tail

    if seed == UNDERESTIMATES:
        group._get_num_evictable_blocks = lambda _blocks: 0
    elif seed == LOSES_A_LINK:
        after(queue, "popleft_n", lose_link)
    elif seed == KEEPS_REQUESTS:
        scheduler.ever_scheduled = set()
        after(
            scheduler, "schedule", lambda output: scheduler.ever_scheduled.update(output.num_scheduled_tokens)
        )
    elif seed == LOSES_ENCODER_SLOT:
        scheduler.encoder_cache_manager.num_freeable_slots -= 1
    elif seed == HIDES_EVICTIONS:
        pool._emit_block_removed_events = lambda _hashes: None
    elif seed == KEEPS_HASHES:
        pool.cached_block_hash_to_block.pop = lambda _key, block_id: pool.blocks[block_id]
    elif seed == KEEPS_A_PLACE:
        after(queue, "popleft_n", lambda blocks: vars(queue).update(_cached_head=next(iter(blocks), None)))
    elif seed == PUBLISHES_NOTHING:
        after(scheduler, "schedule", lambda _output: manager.take_events())
    elif seed == TELLS_NO_KIND:
        manager.kv_cache_event_metadata = [(None, None)]
    elif seed == SWAPS_KINDS:
        manager.kv_cache_event_metadata = manager.kv_cache_event_metadata[::-1]
    elif seed in (TELLS_NO_SALT, TELLS_NO_IMAGE):
        after(pool, "_build_block_stored_event", lambda event: setattr(event, "extra_keys", None))
    elif seed == TELLS_NO_PARENT:
        after(pool, "_build_block_stored_event", lambda event: setattr(event, "parent_block_hash", None))
