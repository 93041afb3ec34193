"""Puts the chosen fault into a worker or the scheduler. A fault reports when it really changes something."""

import functools
from collections.abc import Callable
from typing import Any

from pytest_kvguard.inside.faults import (
    dependence,
    drafting,
    graphs,
    hand_overs,
    layers,
    offloading,
    scheduling,
    serving,
    startup,
    states,
)
from pytest_kvguard.inside.faults.startup import Fired
from pytest_kvguard.inside.probe.watcher import StepWatcher
from pytest_kvguard.support import journal
from pytest_kvguard.support.journal import Entry, ProbeConfig

IN_WORKER: dict[str, Callable[[StepWatcher, Fired], None]] = {
    "block-size-mismatch": startup.block_size_mismatch,
    "stale-length": startup.stale_length,
    "narrow-table": startup.narrow_table,
    "unsupported-kernel-block": startup.unsupported_kernel_block,
    "aliased-layers": startup.aliased_layers,
    "unsplit-table": serving.unsplit_table,
    "block-id-wraps": serving.block_id_wraps,
    "wrong-table-entry": serving.wrong_table_entry,
    "table-entry-past-pool": serving.table_entry_past_pool,
    "read-past-end": serving.read_past_end,
    "position-on-two-ranks": serving.position_on_two_ranks,
    "dropped-write": serving.dropped_write,
    "decode-slot-shift": serving.decode_slot_shift,
    "dropped-kernel-write": serving.dropped_kernel_write,
    "stray-write": serving.stray_write,
    "live-block-zeroed": serving.live_block_zeroed,
    "wrong-decode-token": layers.wrong_decode_token,
    "repeated-position": layers.repeated_position,
    "layer-without-slots": layers.layer_without_slots,
    "layer-slot-shift": layers.layer_slot_shift,
    "other-groups-slots": layers.other_groups_slots,
    "other-groups-table": layers.other_groups_table,
    "graph-table-copied": graphs.table_copied,
    "graph-slots-copied": graphs.slots_copied,
    "graph-schedule-copied": graphs.schedule_copied,
    "graph-lengths-freed": graphs.lengths_freed,
    "graph-longest-frozen": graphs.longest_frozen,
    "graph-padding-writes": graphs.padding_keeps_slots,
    "graph-waits-in-capture": graphs.wait_in_attention,
    "dummy-step-writes": graphs.dummy_step_writes,
    "pinned-buffer-reused": graphs.pinned_buffer_reused,
    "events-ignored": graphs.events_ignored,
    "cache-scale-dropped": layers.cache_scale_dropped,
    "mask-one-late": layers.mask_one_late,
    "wrong-state-index": states.wrong_state_index,
    "initial-state-lost": states.initial_state_lost,
    "stale-state-reused": states.stale_state_reused,
    "wrong-accepted-count": states.wrong_accepted_count,
    "zeroing-skipped": states.zeroing_skipped,
    "boundary-copy-skipped": states.boundary_copy_skipped,
    "tables-lost-in-sleep": dependence.tables_lost_in_sleep,
    "drafter-ignores-rejections": drafting.rejections_ignored,
    "drafter-skips-attention": drafting.decodes_unattended,
}
IN_SCHEDULER: dict[str, Callable[[Any, Fired], None]] = {
    "null-block-counted": scheduling.null_block_counted,
    "hash-ignores-parent": scheduling.hash_ignores_parent,
    "evicted-block-stays-cached": scheduling.evicted_block_stays_cached,
    "cache-never-hits": scheduling.cache_never_hits,
    "reset-keeps-cache": scheduling.reset_keeps_cache,
    "block-handed-out-twice": scheduling.block_handed_out_twice,
    "window-freed-early": scheduling.window_freed_early,
    "state-cached-off-boundary": scheduling.state_cached_off_boundary,
    "swapped-hand-over": hand_overs.swapped_blocks,
    "window-freed-a-token-early": scheduling.window_freed_a_token_early,
    "hash-ignores-salt": dependence.hash_ignores_salt,
    "hash-ignores-adapter": dependence.hash_ignores_adapter,
    "hash-ignores-embeddings": dependence.hash_ignores_embeddings,
    "hash-ignores-images": dependence.hash_ignores_images,
    "stream-keeps-hash": dependence.stream_keeps_hash,
    "sleep-keeps-cache": dependence.sleep_keeps_cache,
    "load-misplaced": offloading.load_misplaced,
    "stored-block-freed-twice": offloading.stored_block_freed_twice,
    "no-blocks-for-drafts": drafting.no_blocks_for_drafts,
}


def into_worker(config: ProbeConfig, watcher: StepWatcher) -> None:
    rank = watcher.worker.rank
    if config.fault in IN_WORKER and config.fault_rank in (None, rank):
        IN_WORKER[config.fault](watcher, _reporter(config, f"rank{rank}"))


def into_scheduler(config: ProbeConfig, scheduler: Any) -> None:
    if config.fault in IN_SCHEDULER and config.fault_rank is None:
        IN_SCHEDULER[config.fault](scheduler, _reporter(config, "core"))


def _reporter(config: ProbeConfig, writer: str) -> Fired:
    """It writes once, however often the fault fires."""
    return functools.cache(lambda: journal.write(config.folder, writer, Entry(fault_fired=True)))
