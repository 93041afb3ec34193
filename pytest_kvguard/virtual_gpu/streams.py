"""Streams and events. They order nothing, but say which work the host has waited for."""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from pytest_kvguard.domain.errors import CaptureError, SetupError
from pytest_kvguard.support.patching import returns
from pytest_kvguard.virtual_gpu import downloads, in_flight, kernels, raw_copies, widened, work
from pytest_kvguard.virtual_gpu.placement import DEVICE

_numbers = itertools.count()
_issued: dict[int, int] = {}  # by stream: how much work it has been given
_finished: dict[int, int] = {}  # by stream: how much of its work the host has waited for
_polled: dict[int, int] = {}  # and how much it has asked after
_by_handle: "weakref.WeakValueDictionary[int, Stream]" = weakref.WeakValueDictionary()


class Event:
    elapsed_time = returns(0.0)

    def __init__(self, *_args: Any, **_kwargs: Any) -> None:
        self.clock: dict[int, int] = {}

    def record(self, stream: "Stream | None" = None) -> None:
        self.clock = dict((stream or current()).clock)

    def wait(self, stream: "Stream | None" = None) -> None:
        (stream or current()).wait_event(self)

    def synchronize(self) -> None:
        _wait("Event.synchronize", self.clock)

    def query(self) -> bool:
        return _poll("Event.query", self.clock)


class Stream:
    device, device_index, priority = DEVICE, 0, 0
    priority_range = staticmethod(returns((0, -3)))

    def __init__(self, *_args: Any, **_kwargs: Any) -> None:
        self.cuda_stream = self.stream_id = next(_numbers)
        self.clock = {self.stream_id: 0}
        self._outer: list[Stream] = []
        _by_handle[self.cuda_stream] = self

    def wait_event(self, event: "Event | Stream") -> None:
        _advance(self.clock, event.clock)

    def wait_stream(self, stream: "Stream") -> None:
        self.wait_event(stream)

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self) -> None:
        _wait("Stream.synchronize", self.clock)

    def query(self) -> bool:
        return _poll("Stream.query", self.clock)

    def __enter__(self) -> Self:
        self._outer.append(current())
        torch.cuda.set_stream(self)  # type: ignore[arg-type]  # vLLM wraps it, to keep a copy
        return self

    def __exit__(self, *_error: Any) -> None:
        torch.cuda.set_stream(self._outer.pop())  # type: ignore[arg-type]


DEFAULT = Stream()


class _Current(threading.local):
    stream = DEFAULT


_current = _Current()


def current(*_device: Any, **_named: Any) -> Stream:
    return _current.stream


def with_handle(handle: int) -> Stream | None:
    return _by_handle.get(handle)


def set_current(stream: Stream) -> None:
    _current.stream = stream


@contextlib.contextmanager
def using(stream: Stream | None) -> Iterator[None]:
    with stream or contextlib.nullcontext():
        yield


def reads(pinned: Tensor, reader: str) -> None:
    """Work on the current stream reads the host's memory, at a time of the device's choosing."""
    in_flight.begin_read(pinned, reader, *_issue())


def writes(*tensors: Tensor) -> None:
    """Work on the current stream writes the device's memory."""
    widened.forget(tensors)
    if not in_flight.is_watching() or work.is_capturing():
        return
    raw_copies.excuse(current().clock)
    if tensors:
        downloads.note_writes(tensors, current().clock, *_issue())


def downloads_from(source: Tensor) -> None:
    """A copy to the host, blocking or not, reads the device's memory on the current stream."""
    if in_flight.is_watching():
        _advance(current().clock, _finished)
        downloads.require_written(source, current().clock)


def fills(pinned: Tensor, source: Tensor) -> None:
    """A copy on the current stream brings `source` to the host, at a time of the device's choosing."""
    if in_flight.is_watching():
        downloads.begin(pinned, source, *_issue())


def copies(batch: Sequence[raw_copies.Copy], stream: Stream) -> None:
    """Copies by address run on that stream, at a time of the device's choosing."""
    issued = _issue(stream)
    if in_flight.is_watching():
        raw_copies.begin(batch, stream.clock, *issued)


def _issue(stream: Stream | None = None) -> tuple[int, int]:
    stream = stream or current()
    stream.clock[stream.stream_id] += 1
    _issued[stream.stream_id] = stream.clock[stream.stream_id]
    return stream.stream_id, stream.clock[stream.stream_id]


def host_waits(action: str) -> None:
    """For the current stream, as any blocking transfer does."""
    _wait(action, current().clock)


def synchronize(*_device: Any, **_named: Any) -> None:
    _wait("synchronize", _issued)


def _advance(clock: dict[int, int], other: in_flight.Clock) -> None:
    for stream, tick in dict(other).items():
        clock[stream] = max(tick, clock.get(stream, 0))


def _poll(action: str, clock: in_flight.Clock) -> bool:
    """Work is unfinished when it is first asked after, and finished the next time."""
    refuse_in_capture(f"{action} asks after the device")
    _advance(_polled, _finished)
    if all(in_flight.covers(_polled, stream, tick) for stream, tick in clock.items()):
        _wait(action, clock)
        return True
    _advance(_polled, clock)
    return False


def _wait(action: str, clock: in_flight.Clock) -> None:
    if work.STATE.is_unseen:
        return
    refuse_in_capture(f"{action} waits for the device")
    _advance(_finished, clock)
    in_flight.finish(_finished)
    downloads.finish(_finished)
    raw_copies.finish(_finished)


def refuse_in_capture(what: str) -> None:
    if not work.is_capturing():
        return
    line = work.caller()
    if line.partition(":")[0] in {hook.partition(":")[0] for hook in kernels.users_hooks()}:
        raise SetupError(
            f"A stand-in from KVGUARD_KERNELS cannot be captured in a graph: at {line}, {what}. "
            "Call it through kernels.launch (docs/backends.md), or set eager = true."
        )
    raise CaptureError(f"At {line}, {what} during the capture of a graph. CUDA forbids that.")
