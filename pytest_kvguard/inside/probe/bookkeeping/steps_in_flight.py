"""`freed-after-last-write`. NIXL's loads wait for no kernel, so a step in flight could write over one."""

from collections.abc import Callable, Iterator
from typing import Any

from pytest_kvguard.domain.spec import NIXL_CONNECTORS
from pytest_kvguard.domain.steps import Lapse
from pytest_kvguard.inside.probe.block_accounts import checkpoints
from pytest_kvguard.inside.request_ids import request_name
from pytest_kvguard.support.patching import around, has


class StepsInFlight:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._writes: dict[int, list[tuple[str, Any]]] = {}  # by step: each request's last blocks
        self._first: Lapse | None = None
        transfers = scheduler.vllm_config.kv_transfer_config
        loads_by_nixl = transfers and transfers.kv_connector in NIXL_CONNECTORS and transfers.is_kv_consumer
        if loads_by_nixl and has(scheduler, "defer_block_free", "update_from_output"):
            around(scheduler, "schedule", self._schedule)
            around(scheduler, "update_from_output", self._end_step)

    def begin(self) -> None:
        self._first = None

    def lapses(self) -> Iterator[Lapse]:
        if self._first:
            yield self._first

    def _schedule(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        for name, block in (each for writes in self._writes.values() for each in writes):
            if not block.ref_cnt and not self._first:
                message = f"A block of {name!r} is free for a load, and a step in flight still writes to it."
                self._first = Lapse("freed-after-last-write", message, name, block.block_id)
        output = original(*args, **kwargs)
        if output.num_scheduled_tokens:
            self._writes[id(output)] = list(self._last_blocks(output))
        return output

    def _end_step(self, original: Callable[..., Any], output: Any, *args: Any, **kwargs: Any) -> Any:
        self._writes.pop(id(output), None)
        return original(output, *args, **kwargs)

    def _last_blocks(self, output: Any) -> Iterator[tuple[str, Any]]:
        manager = self._scheduler.kv_cache_manager
        for request_id, _group, block_id in checkpoints(output):
            yield request_name(request_id), manager.block_pool.blocks[block_id]
        for request_id in output.num_scheduled_tokens:
            position = self._scheduler.requests[request_id].num_computed_tokens - 1
            groups = manager.get_blocks(request_id).blocks
            for group, blocks in zip(manager.coordinator.single_type_managers, groups, strict=False):
                column = position // group.block_size
                if column < len(blocks) and not blocks[column].is_null:
                    yield request_name(request_id), blocks[column]
