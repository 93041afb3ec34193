"""Unfinished copies to the host. Each must follow what writes its source, and precede the host's reading."""

import dataclasses
import math
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from pytest_kvguard.domain.errors import HostRaceError, StreamRaceError
from pytest_kvguard.support.addresses import Address
from pytest_kvguard.virtual_gpu import in_flight, work


@dataclass(frozen=True)
class _Write:
    stream: int
    tick: int
    line: str


@dataclass(frozen=True)
class _Download:
    stream: int
    tick: int
    target: Address
    source: Address
    is_borrowed: bool  # another stream's allocator would hand the source out again, once it is freed
    line: str


_downloads: list[_Download] = []
_lock = threading.Lock()


def _wanted() -> list[_Download]:
    """Nobody can read a target that has been freed. Call it with the lock held."""
    return [each for each in _downloads if each.target.storage() is not None]


def note_writes(tensors: Iterable[Tensor], follows: in_flight.Clock, stream: int, tick: int) -> None:
    """`follows` is the work that the stream has waited for."""
    write = _Write(stream, tick, work.caller())
    with _lock:
        unordered = [each for each in _wanted() if not in_flight.covers(follows, each.stream, each.tick)]
    for tensor in tensors:
        storage = tensor.untyped_storage()
        vars(storage)["kvguard_write"] = write
        for download in unordered:
            if download.source.storage() is storage and _overlap(
                download.source.span, Address.of(tensor).span
            ):
                StreamRaceError(  # noted and not raised, as in `in_flight`
                    f"The work at {write.line} writes {tensor.dtype} {tuple(tensor.shape)} on a stream that "
                    f"has not waited for the copy at {download.line}, which reads it."
                )


def record_stream(tensor: Tensor, stream: Any) -> None:
    with work.Unseen():
        storage = tensor.untyped_storage()
        vars(storage).setdefault("kvguard_streams", set()).add(stream.stream_id)
        with _lock:
            _downloads[:] = [
                dataclasses.replace(each, is_borrowed=False)
                if each.source.storage() is storage and each.stream == stream.stream_id
                else each
                for each in _downloads
            ]


def require_written(source: Tensor, follows: in_flight.Clock) -> None:
    write: _Write | None = vars(source.untyped_storage()).get("kvguard_write")
    if write and not in_flight.covers(follows, write.stream, write.tick):
        StreamRaceError(  # noted and not raised, as in `in_flight`
            f"The copy at {work.caller()} reads {source.dtype} {tuple(source.shape)} on a stream that has "
            f"not waited for the work at {write.line}, which writes it."
        )


def begin(target: Tensor, source: Tensor, stream: int, tick: int) -> None:
    marks = vars(source.untyped_storage())
    is_foreign = "kvguard_write" in marks and marks["kvguard_write"].stream != stream
    is_borrowed = is_foreign and stream not in marks.get("kvguard_streams", ())
    new = _Download(stream, tick, Address.of(target), Address.of(source), is_borrowed, work.caller())
    with _lock:
        _downloads[:] = [*(each for each in _downloads if not _supersedes(new, each)), new]


def _supersedes(new: _Download, old: _Download) -> bool:
    """Nobody will see what the old one brings, so its source no longer matters."""
    outer, inner = new.target.span, old.target.span
    is_dense = len(outer) == math.prod(new.target.shape) * new.target.dtype.itemsize
    return new.stream == old.stream and is_dense and _contains(outer, inner)


def finish(clock: in_flight.Clock) -> None:
    with _lock:
        wanted = _wanted()
        _downloads[:] = [each for each in wanted if not in_flight.covers(clock, each.stream, each.tick)]
    for each in wanted:
        if each.is_borrowed and each.source.storage() is None:
            StreamRaceError(  # noted and not raised, as in `in_flight`
                f"The source of the copy at {each.line} was freed before the host had waited for that copy.\n"
                "It belongs to another stream, which may reuse it at once. Keep it, or call record_stream."
            )


def is_any_unfinished() -> bool:
    return bool(_downloads)


def host_reads(*tensors: Tensor) -> None:
    if _downloads:
        for tensor in tensors:
            _check(Address.of(tensor).span)


def host_picks_from(tensor: Tensor) -> None:
    """It reads only some elements, which may lie beside a copy that fills only part of the tensor."""
    span = Address.of(tensor).span
    download = _writing(span)
    if download and _contains(download.target.span, span):
        _check(span)


def as_array(tensor: Tensor, array: np.ndarray) -> np.ndarray:
    """To take an array over such memory is harmless. To look into it is not."""
    return array.view(_Arriving) if _downloads and _writing(Address.of(tensor).span) else array


def _overlap(first: range, second: range) -> bool:
    return max(first.start, second.start) < min(first.stop, second.stop)


def _contains(outer: range, inner: range) -> bool:
    return outer.start <= inner.start and inner.stop <= outer.stop


def _writing(span: range) -> _Download | None:
    with _lock:
        return next((each for each in _wanted() if _overlap(span, each.target.span)), None)


def _check(span: range) -> None:
    if download := _writing(span):
        HostRaceError(  # noted and not raised, as in `in_flight`
            f"At {work.caller()} the host read a pinned buffer before it had waited for the copy at "
            f"{download.line}, which fills it.\n"
            f"It is {download.target.dtype} {download.target.shape}. "
            "On a GPU that runs behind the host it would not have arrived."
        )


class _Arriving(np.ndarray):
    def _read(self) -> np.ndarray:
        plain = self.view(np.ndarray)
        _check(range(*np.lib.array_utils.byte_bounds(plain)))
        return plain

    def tolist(self) -> Any:
        return self._read().tolist()

    def copy(self, *args: Any, **kwargs: Any) -> Any:
        return self._read().copy(*args, **kwargs)

    def astype(self, *args: Any, **kwargs: Any) -> Any:
        cast = super().astype(*args, **kwargs)
        return cast if np.may_share_memory(self, cast) else self._read().astype(*args, **kwargs)

    def __getitem__(self, index: Any) -> Any:
        picked = super().__getitem__(index)
        return picked if np.may_share_memory(self, picked) else self._read()[index]

    def __array_ufunc__(self, ufunc: Any, method: Any, *inputs: Any, **kwargs: Any) -> Any:
        if "out" in kwargs:
            kwargs["out"] = tuple(map(_plain, kwargs["out"]))
        return getattr(ufunc, method)(*map(_plain, inputs), **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._read().__reduce_ex__(protocol)


def _plain(value: Any) -> Any:
    return value._read() if isinstance(value, _Arriving) else value
