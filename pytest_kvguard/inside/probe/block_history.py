"""Notes what the scheduler does to each block, and what it decides on the way.

It also numbers the steps and counts evictions, but no error rests on it. So a function that this vLLM lacks
is passed over.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

from pytest_kvguard.domain.history import AFTER, SCHEDULING, Decision, Event, OnBlocks
from pytest_kvguard.inside.request_ids import request_name
from pytest_kvguard.support.event_log import EventLog, line_in, line_of
from pytest_kvguard.support.patching import around, need

Describe = Callable[[Any, tuple[Any, ...], dict[str, Any]], str | None]  # a call's result and arguments
_FOR_A_REQUEST = (
    "get_computed_blocks", "get_computed_blocks_for_connector", "cache_blocks", "free",
    "remove_skipped_blocks",
)  # fmt: skip
_CACHE_BLOCKS = ("cache_full_blocks", "cache_partial_block", "move_block_hashes")
_DEEPEST_CALL = 24


class _Serving(threading.local):
    """A separate core hashes new requests in a thread of its own."""

    request: str | None = None
    hashers: dict[str, None] | None = None  # the lines of those that have run for it


class BlockHistory:
    def __init__(self, scheduler: Any, log: EventLog) -> None:
        self.step = 0  # how many have been scheduled
        self.evictions = self.evictions_for_room = 0
        self._log, self._pool = log, need(scheduler, "kv_cache_manager.block_pool")
        self._events: list[Event] = []
        self._serving = _Serving()
        self._is_on = self._is_scheduling = False
        self._follow_pool()
        self._follow_decisions(scheduler)
        self._follow_hashes()
        around(scheduler, "schedule", self._schedule)

    def begin(self, is_on: bool) -> None:
        self._is_on, self._events = is_on, []
        self.step = self.evictions = self.evictions_for_room = 0
        self._log.clear()
        size = f"a pool of {need(self._pool, 'num_gpu_blocks')} blocks"
        self._note("made", line_of(type(self._pool).__init__), detail=size)

    def save(self) -> None:
        events, self._events = self._events, []
        self._log.add(events)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For what kvguard itself does to the pool."""
        was_on, self._is_on = self._is_on, False
        try:
            yield
        finally:
            self._is_on = was_on

    def _schedule(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._is_scheduling = True
        try:
            output = original(*args, **kwargs)
        finally:
            self._is_scheduling = False
            self.save()
        work = ("num_scheduled_tokens", "new_block_ids_to_zero", "kv_cache_block_copies")
        self.step += any(getattr(output, name, None) for name in work)
        return output

    def _note(
        self,
        action: OnBlocks | Decision,
        lines: tuple[str, ...],
        blocks: Iterable[int] = (),
        detail: str = "",
    ) -> None:
        if self._is_on:
            step, phase = (self.step + 1, SCHEDULING) if self._is_scheduling else (self.step, AFTER)
            event = Event(step, phase, action, self._serving.request, tuple(blocks), detail, lines)
            if blocks or self._events[-1:] != [event]:
                self._events.append(event)

    def _note_blocks(self, action: OnBlocks, function: Any, blocks: Iterable[Any], detail: str = "") -> None:
        if ids := [block.block_id for block in blocks if not block.is_null]:
            self._note(action, (*line_of(function), *_callers()), ids, detail)

    def _wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Within a call that is given a request, events are that request's."""

        def for_its_request(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if not self._is_on:
                return original(*args, **kwargs)
            outer = self._serving.request
            self._serving.request = _request_among(args, kwargs) or outer
            try:
                return wrapper(original, *args, **kwargs)
            finally:
                self._serving.request = outer

        if hasattr(owner, name):
            around(owner, name, for_its_request)

    def _follow_pool(self) -> None:
        def allocate(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            evictions_before = self.evictions
            blocks = original(*args, **kwargs)
            self.evictions_for_room += self.evictions - evictions_before
            self._note_blocks("allocated", original, blocks)
            return blocks

        def given_blocks(action: OnBlocks, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if args:
                blocks = list(args[0]) if isinstance(args[0], Iterator) else args[0]
                self._note_blocks(action, original, _blocks_among([blocks]))
                args = (blocks, *args[1:])
            return original(*args, **kwargs)

        def cache(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            uncached = [block for block in _blocks_among([*args, *kwargs.values()]) if not block.block_hash]
            result = original(*args, **kwargs)
            self._note_blocks("cached", original, [block for block in uncached if block.block_hash])
            return result

        def evict(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            cached = [block for block in _blocks_among(args) if block.block_hash]
            was_evicted = original(*args, **kwargs)
            self.evictions += len(cached)
            self._note_blocks(
                "evicted", original, cached, "" if was_evicted else f"but it returned {was_evicted}"
            )
            return was_evicted

        self._wrap(self._pool, "get_new_blocks", allocate)
        self._wrap(self._pool, "touch", functools.partial(given_blocks, "reused"))
        self._wrap(self._pool, "free_blocks", functools.partial(given_blocks, "freed"))
        self._wrap(self._pool, "_maybe_evict_cached_block", evict)
        for name in _CACHE_BLOCKS:
            self._wrap(self._pool, name, cache)

    def _follow_decisions(self, scheduler: Any) -> None:
        from vllm.v1.engine.core import EngineCore

        def follow(owner: Any, name: str, action: Decision, describe: Describe = lambda *_call: "") -> None:
            def decide(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
                result = original(*args, **kwargs)
                if (detail := describe(result, args, kwargs)) is not None:
                    self._note(action, line_of(original), detail=detail)
                return result

            self._wrap(owner, name, decide)

        manager = scheduler.kv_cache_manager
        for name in _FOR_A_REQUEST:
            self._wrap(manager, name, lambda original, *args, **kwargs: original(*args, **kwargs))
        follow(manager, "allocate_slots", "asked", _slots_asked)
        follow(self._pool, "get_cached_block", "looked up", lambda found, *_: "a hit" if found else "a miss")
        follow(self._pool, "reset_prefix_cache", "reset", lambda done, *_: "done" if done else "refused")
        follow(EngineCore, "_reset_caches", "reset")
        for each in need(manager, "coordinator.single_type_managers"):
            follow(
                each,
                "get_num_skipped_tokens",
                "slid",
                lambda count, *_: f"past {count} tokens" if count else None,
            )
        follow(scheduler, "_mamba_block_aligned_split", "cut", lambda count, *_: f"a chunk of {count} tokens")
        follow(scheduler, "_update_request_as_session", "streamed")
        if scheduler.connector:
            follow(scheduler.connector, "update_state_after_alloc", "loading", _tokens_loaded)
            follow(scheduler, "_connector_finished", "handed over", _blocks_offered)

    def _follow_hashes(self) -> None:
        """One event stands for all the functions that make a request's hashes."""
        from vllm.v1.core import kv_cache_utils
        from vllm.v1.request import Request

        def hash_request(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            hashers = self._serving.hashers = {}
            try:
                return original(*args, **kwargs)
            finally:
                self._serving.hashers = None
                if hashers:
                    self._note("hashed", tuple(hashers))

        def note_hasher(
            line: tuple[str, ...], original: Callable[..., Any], *args: Any, **kwargs: Any
        ) -> Any:
            if self._serving.hashers is not None:
                self._serving.hashers |= dict.fromkeys(line)
            return original(*args, **kwargs)

        self._wrap(Request, "update_block_hashes", hash_request)
        for name, value in list(vars(kv_cache_utils).items()):
            if callable(value) and (
                name == "hash_block_tokens" or name.endswith(("hash_keys", "extra_keys"))
            ):
                around(kv_cache_utils, name, functools.partial(note_hasher, line_of(value)))


def _request_among(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    first = args[0] if args else kwargs.get("request")
    request_id = getattr(first, "request_id", first)
    return request_name(request_id) if isinstance(request_id, str) else None


def _blocks_among(values: Iterable[Any]) -> list[Any]:
    listed = (value if isinstance(value, list | tuple) else [value] for value in values)
    return [each for some in listed for each in some if hasattr(each, "block_hash")]


def _slots_asked(blocks: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    tokens = args[1] if len(args) > 1 else kwargs.get("num_new_tokens")
    refusal = ", and was refused" if blocks is None else ""
    return f"for {tokens} tokens and {kwargs.get('num_lookahead_tokens', 0)} ahead{refusal}"


def _tokens_loaded(_result: Any, args: tuple[Any, ...], _kwargs: dict[str, Any]) -> str | None:
    return f"{args[2]} tokens" if len(args) > 2 and args[2] else None


def _blocks_offered(result: Any, *_call: Any) -> str | None:
    parameters = result[-1] if isinstance(result, tuple) else None
    return f"blocks {parameters.get('remote_block_ids')}" if isinstance(parameters, dict) else None


def _callers() -> list[str]:
    """The nearest line of vLLM, and that of the scheduler or connector which led there."""
    lines: list[str] = []
    frame: FrameType | None = sys._getframe(1)
    for _ in range(_DEEPEST_CALL):
        if not (frame := frame and frame.f_back):
            break
        module = frame.f_globals.get("__name__", "")
        if not module.startswith("pytest_kvguard"):
            is_outside_the_managers = ".sched." in module or ".v1.core." not in module
            if not lines or is_outside_the_managers:
                lines.append(line_in(frame.f_code, frame.f_lineno))
            if is_outside_the_managers:
                break
    return lines
