"""Unfinished copies by address, as offloaders make. Both ends must stay as they are until the copy is over.

A pool's blocks share one storage, so these are judged by their bytes, and not by who wrote that storage.
"""

import ctypes
import threading
from collections.abc import Sequence
from dataclasses import dataclass

from torch import UntypedStorage

from pytest_kvguard.domain.errors import StreamRaceError
from pytest_kvguard.virtual_gpu import in_flight, work


@dataclass(frozen=True)
class Span:
    start: int
    size: int
    storage: UntypedStorage | None  # kept alive, so that its bytes can be looked at later

    def contents(self) -> bytes:
        return ctypes.string_at(self.start, self.size)


@dataclass(frozen=True)
class Copy:
    source: Span
    target: Span


@dataclass(frozen=True)
class _Batch:
    copies: list[Copy]
    stream: int
    tick: int
    line: str


_batches: list[_Batch] = []
_lock = threading.Lock()  # an offloader may copy in a thread of its own


def begin(copies: Sequence[Copy], follows: in_flight.Clock, stream: int, tick: int) -> None:
    """`follows` is the work that the stream has waited for, whose results these copies may overwrite."""
    written = {copy.target.start for copy in copies}
    watched = [copy for copy in copies if copy.source.storage is not None and copy.target.storage is not None]
    with _lock:
        for batch in _batches:
            if in_flight.covers(follows, batch.stream, batch.tick):
                batch.copies[:] = [
                    each
                    for each in batch.copies
                    if written.isdisjoint((each.source.start, each.target.start))
                ]
        _batches.append(_Batch(watched, stream, tick, work.caller()))


def excuse(follows: in_flight.Clock) -> None:
    """A kernel that has waited for a copy may change either end of it."""
    _take(follows)


def finish(clock: in_flight.Clock) -> None:
    """The host has waited for the work up to `clock`."""
    for batch in _take(clock):
        changed = [each for each in batch.copies if each.source.contents() != each.target.contents()]
        if changed:
            StreamRaceError(  # noted and not raised, as in `in_flight`
                f"The source or the target of {len(changed)} of the {len(batch.copies)} copies at "
                f"{batch.line} was written by work that had not waited for them.\n"
                "On a GPU the copy may come last, and then it carries or overwrites the newer bytes."
            )


def _take(clock: in_flight.Clock) -> list[_Batch]:
    if not _batches:
        return []
    with _lock:
        over = [each for each in _batches if in_flight.covers(clock, each.stream, each.tick)]
        _batches[:] = [each for each in _batches if not in_flight.covers(clock, each.stream, each.tick)]
    return over
