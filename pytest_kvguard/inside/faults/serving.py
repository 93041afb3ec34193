"""Faults in what a step hands to the metadata builders, and in what then happens to the cache."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from pytest_kvguard.inside.faults.startup import Fired
from pytest_kvguard.inside.ledger.operations import AttentionGroup
from pytest_kvguard.inside.probe import cache_views, groups
from pytest_kvguard.inside.probe.watcher import StepWatcher
from pytest_kvguard.support.patching import around, need

_VICTIM = 20  # the position that the single-slot faults hit


def requests(common: Any) -> Iterator[tuple[int, int, range]]:
    """Each request's row, the index of its first token in the batch, and the positions that it runs."""
    starts = common.query_start_loc.tolist()
    for row, length in enumerate(common.seq_lens.tolist()):
        if count := starts[row + 1] - starts[row]:
            yield row, starts[row], range(length - count, length)


def victim_tokens(common: Any) -> list[int]:
    """Where in the batch the first prompt to run the victim's position has it, if any does."""
    for _, start, run in requests(common):
        if _VICTIM in run and len(run) > 1:
            return [start + run.index(_VICTIM)]
    return []


def _first_row_past(common: Any, computed: int) -> int | None:
    return next((row for row, _, run in requests(common) if run.start >= computed), None)


def _change_table(
    watcher: StepWatcher, fired: Fired, change: Callable[[Any, Any, AttentionGroup], None]
) -> None:
    def apply(common: Any, group: AttentionGroup) -> None:
        table = common.block_table_tensor
        before = table.clone()
        change(table, common, group)
        if not torch.equal(table, before):
            fired()

    watcher.on_metadata.append(apply)


def unsplit_table(watcher: StepWatcher, fired: Fired) -> None:
    _change_table(
        watcher, fired, lambda table, _common, group: table.floor_divide_(group.kernel_block_stride)
    )


def block_id_wraps(watcher: StepWatcher, fired: Fired) -> None:
    _change_table(watcher, fired, lambda table, _common, _group: table.bitwise_and_(0xF))


def wrong_table_entry(watcher: StepWatcher, fired: Fired) -> None:
    def misdirect(table: Any, common: Any, group: AttentionGroup) -> None:
        if (row := _first_row_past(common, group.kernel_block_size)) is not None:
            table[row, 0] = (group.num_blocks - 1) * group.kernel_block_stride

    _change_table(watcher, fired, misdirect)


def table_entry_past_pool(watcher: StepWatcher, fired: Fired) -> None:
    def misdirect(table: Any, common: Any, group: AttentionGroup) -> None:
        if (row := _first_row_past(common, group.kernel_block_size)) is not None:
            table[row, 0] = group.num_blocks * group.kernel_block_stride

    _change_table(watcher, fired, misdirect)


def read_past_end(watcher: StepWatcher, fired: Fired) -> None:
    def lengthen(common: Any, group: AttentionGroup) -> None:
        for row, _, run in list(requests(common)):
            if len(run) == 1 and run.stop % group.kernel_block_size and run.stop < common.max_seq_len:
                fired()
                common.seq_lens[row] += 1

    watcher.on_metadata.append(lengthen)


def position_on_two_ranks(watcher: StepWatcher, fired: Fired) -> None:
    def lengthen(common: Any, group: AttentionGroup) -> None:
        for row, _, run in list(requests(common)):
            is_anothers = len(run) == 1 and group.shard.owner(run.start) != group.shard.rank
            if is_anothers and common.dcp_local_seq_lens[row] % group.kernel_block_size:
                fired()
                common.dcp_local_seq_lens[row] += 1

    watcher.on_metadata.append(lengthen)


def dropped_write(watcher: StepWatcher, fired: Fired) -> None:
    def drop(common: Any, _group: AttentionGroup) -> None:
        for token in victim_tokens(common):
            fired()
            common.slot_mapping[token] = -1

    watcher.on_metadata.append(drop)


def decode_slot_shift(watcher: StepWatcher, fired: Fired) -> None:
    def shift(common: Any, group: AttentionGroup) -> None:
        for _, start, run in requests(common):
            if len(run) == 1 and run.start and run.start % group.block_size == 0:
                fired()
                common.slot_mapping[start] += 1

    watcher.on_metadata.append(shift)


def dropped_kernel_write(watcher: StepWatcher, fired: Fired) -> None:
    """Models write through many kernels of their own, so the write is undone and not stopped."""

    def drop(common: Any, group: AttentionGroup) -> None:
        if victims := victim_tokens(common):
            fired()
            watcher.junk.lose_writes(group, common.slot_mapping, victims)

    watcher.on_metadata.append(drop)


def stray_write(watcher: StepWatcher, fired: Fired) -> None:
    def clear(common: Any, group: AttentionGroup) -> None:
        row = _first_row_past(common, 1)
        if row is None or group.kv_group != 0:
            return
        layers = groups.layers(watcher.worker.vllm_config)
        attention = next(groups.builders(watcher.worker.model_runner)).attention
        for name in attention.layer_names:
            if (tensor := cache_views.tensor_of(layers[name])) is not None:
                fired()
                by_slot = cache_views.by_slot(attention.backend, tensor)
                by_slot[int(common.block_table_tensor[row, 0]), 0] = 0

    watcher.on_metadata.append(clear)


def live_block_zeroed(watcher: StepWatcher, fired: Fired) -> None:
    first_blocks: dict[str, int] = {}

    def execute(original: Callable[..., Any], output: Any) -> Any:
        for request_id in output.scheduled_cached_reqs.req_ids:
            if request_id in first_blocks:
                fired()
                output.new_block_ids_to_zero = [first_blocks.pop(request_id)]
                break
        first_blocks.update({data.req_id: data.block_ids[0][0] for data in output.scheduled_new_reqs})
        return original(output)

    def prepare() -> None:
        need(watcher.worker.model_runner, "_init_kv_zero_meta")()  # vLLM does so only for hybrid models
        around(watcher.worker, "execute_model", execute)

    watcher.on_attach.append(prepare)
