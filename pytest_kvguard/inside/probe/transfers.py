"""Follows a connector's loads in the scheduler, and makes those fail that a workload names."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pytest_kvguard.domain.steps import Lapse
from pytest_kvguard.inside.probe import load_errors
from pytest_kvguard.inside.probe.notes import Notes
from pytest_kvguard.inside.request_ids import request_name
from pytest_kvguard.support.patching import around, need

_LOADING, _ABORTED = "WAITING_FOR_REMOTE_KVS", "FINISHED_ABORTED"


@dataclass
class _Load:
    tokens: int
    end: int | None = None  # of the positions that it fills; known once the scheduler has finished its step
    output: Any = None  # the step that it is a part of, if the connector loads synchronously
    is_doomed: bool = False  # whether the worker has been told to report it as failed


class Transfers:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._is_worker_told = load_errors.is_reported_by_worker(scheduler.vllm_config, scheduler.connector)
        self.begin()
        around(scheduler.connector, "update_state_after_alloc", self._promise)
        around(scheduler, "update_from_output", self._take_output)
        around(scheduler, "finish_requests", self._finish)

    def begin(self) -> None:
        self.to_fail: set[str] = set()  # by name, as are the next three
        self.to_hold: set[str] = set()
        self.failed: list[str] = []
        self.aborted: list[str] = []
        self.is_synchronous = False
        self.lapses: list[Lapse] = []
        self._loads: dict[str, _Load] = {}  # by request id
        self._held: set[str] = set()  # likewise
        self._failed_blocks: list[int] = []
        self._spoilt_blocks: list[int] = []

    @property
    def is_any_loading(self) -> bool:
        return any(map(self._is_live, self._loads))

    def annotate(self, output: Any, notes: Notes) -> None:
        notes.failed_blocks, self._failed_blocks = self._failed_blocks, []
        notes.spoilt_blocks, self._spoilt_blocks = self._spoilt_blocks, []
        for request_id, load in list(self._loads.items()):
            request, tokens = (
                self._scheduler.requests.get(request_id),
                output.num_scheduled_tokens.get(request_id),
            )
            if request is None:
                del self._loads[request_id]
                continue
            computed = request.num_computed_tokens - (tokens or 0)
            if load.end is None:
                load.end, load.output = computed, output if tokens else None
                self.is_synchronous |= bool(tokens)
                if self._is_worker_told and not tokens:
                    self._doom(request_id, load, notes)
            if tokens and (load.output is None or load.output is output):
                notes.loaded[request_id] = max(computed - (load.end - load.tokens), 0)
                if load.output is None:
                    del self._loads[request_id]

    def _doom(self, request_id: str, load: _Load, notes: Notes) -> None:
        if request_name(request_id) in self.to_fail - self.to_hold:
            groups, load.is_doomed = self._blocks_of(request_id, load), True
            notes.doomed[request_id] = _to_spoil(groups[0]) if len(groups) == 1 else None

    def _promise(self, original: Callable[..., Any], request: Any, blocks: Any, tokens: int) -> Any:
        if tokens:
            self._loads[request.request_id] = _Load(tokens)
        return original(request, blocks, tokens)

    def _take_output(self, original: Callable[..., Any], output: Any, reply: Any) -> Any:
        if self.to_hold:
            reply = copy.copy(reply)  # an idle step's is one object for all such steps
            self._hold_back(reply)
        received = getattr(reply.kv_connector_output, "finished_recving", None) or ()
        for request_id, load in list(self._loads.items()):
            is_over = load.output is output or request_id in received
            if is_over and self._is_live(request_id):
                self._end_load(request_id, load, reply)
            if load.output is output:
                del self._loads[request_id]
        if results := reply.kv_connector_output:
            self._failed_blocks += results.invalid_block_ids
        return original(output, reply)

    def _hold_back(self, reply: Any) -> None:
        from vllm.v1.outputs import KVConnectorOutput

        results = reply.kv_connector_output or KVConnectorOutput()
        ended = {*self._held, *(results.finished_recving or ())}
        if not ended:
            return
        self._held = {each for each in ended if request_name(each) in self.to_hold and self._is_live(each)}
        results.finished_recving, reply.kv_connector_output = ended - self._held, results

    def _end_load(self, request_id: str, load: _Load, reply: Any) -> None:
        from vllm.v1.outputs import KVConnectorOutput

        name, groups = request_name(request_id), self._blocks_of(request_id, load)
        blocks = [block for group in groups for block in group]
        results = reply.kv_connector_output = reply.kv_connector_output or KVConnectorOutput()
        if name in self.to_fail and len(groups) == 1:
            spoilt = _to_spoil(blocks)
            self._require_report(name, load, is_reported=results.invalid_block_ids.issuperset(spoilt))
            results.invalid_block_ids = {*results.invalid_block_ids, *spoilt}
            self._spoilt_blocks += spoilt
        elif name in self.to_fail and load.output is None and hasattr(results, "failed_recving"):
            self._require_report(name, load, is_reported=request_id in results.failed_recving)
            results.failed_recving = {*results.failed_recving, request_id}  # several groups fail as a whole
            self._spoilt_blocks += blocks
        self.to_fail.discard(name)
        if request_id in getattr(results, "failed_recving", ()):
            self._failed_blocks += blocks
            self.failed.append(name)
        elif not results.invalid_block_ids.isdisjoint(blocks):
            self.failed.append(name)

    def _require_report(self, name: str, load: _Load, is_reported: bool) -> None:
        if load.is_doomed and not is_reported:
            message = f"The connector said that {name!r} failed to load, and the scheduler was not told."
            self.lapses.append(Lapse("failed-load-is-reported", message, name))

    def _blocks_of(self, request_id: str, load: _Load) -> list[list[int]]:
        manager, end = self._scheduler.kv_cache_manager, load.end or load.tokens
        sizes = [need(each, "block_size") for each in need(manager, "coordinator.single_type_managers")]
        return [
            [block for block in blocks[(end - load.tokens) // size : math.ceil(end / size)] if block]
            for blocks, size in zip(manager.get_block_ids(request_id), sizes, strict=True)
        ]

    def _is_live(self, request_id: str) -> bool:
        request = self._scheduler.requests.get(request_id)
        return request is not None and not request.is_finished()

    def _finish(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        waiting = [
            self._scheduler.requests[request_id]
            for request_id in self._loads
            if self._is_live(request_id) and self._scheduler.requests[request_id].status.name == _LOADING
        ]
        result = original(*args, **kwargs)
        self.aborted += [request_name(each.request_id) for each in waiting if each.status.name == _ABORTED]
        return result


def _to_spoil(blocks: list[int]) -> list[int]:
    """What has loaded before the failure should be kept."""
    return blocks[1:] or blocks
