"""`state-bytes-cleared`. A state's bytes may be NaN as keys, and kernels read past a request's end."""

from collections.abc import Iterator
from typing import Any

from pytest_kvguard.domain.steps import Lapse
from pytest_kvguard.inside.probe.block_accounts import checkpoints
from pytest_kvguard.inside.probe.groups import specs
from pytest_kvguard.inside.request_ids import request_name
from pytest_kvguard.support.patching import after, has


class StaleStates:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._held_a_state: set[int] = set()
        self._first: Lapse | None = None
        groups = dict(enumerate(scheduler.kv_cache_config.kv_cache_groups))
        keys = {index: _dtypes(group, "dtype") for index, group in groups.items()}
        self._attention = [index for index in groups if keys[index]]
        key_dtypes = set[Any]().union(*keys.values())
        self._states = [index for index, group in groups.items() if _dtypes(group, "dtypes") - key_dtypes]
        if self._states and scheduler.connector is None:  # a load fills a block with no zeroing
            after(scheduler, "schedule", self._follow)

    def begin(self) -> None:
        self._held_a_state, self._first = set(), None

    def lapses(self) -> Iterator[Lapse]:
        if self._first:
            yield self._first

    def _follow(self, output: Any) -> None:
        if not has(output, "new_block_ids_to_zero"):
            return
        self._held_a_state -= set(output.new_block_ids_to_zero or ())
        self._held_a_state -= {
            copy.dst_block_id for copy in getattr(output, "kv_cache_block_copies", ()) or ()
        }
        self._held_a_state.update(block for _, group, block in checkpoints(output) if group in self._states)
        for request_id in output.num_scheduled_tokens:
            rows = self._scheduler.kv_cache_manager.get_block_ids(request_id)
            self._held_a_state.update(block for group in self._states for block in rows[group])
            self._judge_last_blocks(request_id, rows)

    def _judge_last_blocks(self, request_id: str, rows: tuple[list[int], ...]) -> None:
        length, name = self._scheduler.requests[request_id].num_computed_tokens, request_name(request_id)
        managers = self._scheduler.kv_cache_manager.coordinator.single_type_managers
        for group in self._attention:
            column, filled = divmod(length, managers[group].block_size)
            if not filled:
                continue
            for block in self._held_a_state.intersection(rows[group][column : column + 1]):
                message = (
                    f"Request {name!r} ends inside block {block}, which held a state and was not zeroed."
                )
                self._first = self._first or Lapse("state-bytes-cleared", message, name, block)


def _dtypes(group: Any, field: str) -> set[Any]:
    """An attention layer's spec has a `dtype`, and a state's has `dtypes`."""
    found = [getattr(spec, field) for spec in specs(group) if has(spec, field)]
    return {dtype for each in found for dtype in (each if isinstance(each, tuple) else [each])}
