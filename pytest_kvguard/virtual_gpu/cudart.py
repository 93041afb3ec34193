"""The calls of CUDA's runtime and driver that take bare addresses: registering host memory, and copying."""

import contextlib
import ctypes
import enum
import importlib
import traceback
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

from pytest_kvguard.domain.errors import MissingKernelError, OutOfBoundsError
from pytest_kvguard.support.patching import around, returns
from pytest_kvguard.virtual_gpu import streams, widened, work
from pytest_kvguard.virtual_gpu.placement import Place, mark_storage, place_of_storage
from pytest_kvguard.virtual_gpu.raw_copies import Copy, Span
from pytest_kvguard.virtual_gpu.triton_cpu import addresses


class Status(enum.IntEnum):
    SUCCESS = 0
    INVALID_VALUE = 1
    ALREADY_REGISTERED = 712
    NOT_REGISTERED = 713


_registered: dict[int, int] = {}  # the end of each range, by its start
_allocated: list[ctypes.Array[ctypes.c_char]] = []  # kept until the engine ends


def host_register(start: int, size: int, flags: int = 0) -> Status:
    if not start or size <= 0:
        return Status.INVALID_VALUE
    if _registrations_over(start, size):
        return Status.ALREADY_REGISTERED
    _registered[start] = start + size
    _move_whole_storage(start, start + size, Place.PAGEABLE, Place.PINNED)
    return Status.SUCCESS


def host_unregister(start: int) -> Status:
    if start not in _registered:
        return Status.NOT_REGISTERED
    _move_whole_storage(start, _registered.pop(start), Place.PINNED, Place.PAGEABLE)
    return Status.SUCCESS


def host_alloc(size: int, flags: int = 0) -> tuple[int, Status]:
    buffer = ctypes.create_string_buffer(size)
    start = ctypes.addressof(buffer)
    _allocated.append(buffer)
    return start, host_register(start, size)


def _registrations_over(start: int, size: int) -> list[range]:
    return [
        range(low, high) for low, high in _registered.copy().items() if low < start + size and start < high
    ]


def _move_whole_storage(start: int, end: int, origin: Place, destination: Place) -> None:
    allocation = addresses.find(start)
    if allocation and allocation.start == start and allocation.end <= end:
        storage = allocation.storage()
        if storage is not None and place_of_storage(storage) is origin:
            mark_storage(storage, destination)


def _span(name: str, verb: str, start: int, size: int) -> Span:
    allocation, registrations = addresses.find(start), _registrations_over(start, size)
    if registrations and not (start in registrations[0] and start + size <= registrations[0].stop):
        raise OutOfBoundsError(
            f"{name} {verb} {size} bytes across the edge of a registered range of the host's memory, "
            f"at {work.caller()}"
        )
    if allocation and start + size > allocation.end:
        raise OutOfBoundsError(
            f"{name} {verb} {size} bytes from byte {start - allocation.start} of a tensor of "
            f"{allocation.end - allocation.start} bytes, at {work.caller()}"
        )
    if not allocation and not registrations:
        raise OutOfBoundsError(f"{name} {verb} {start:#x}, which is in no live tensor, at {work.caller()}")
    return Span(start, size, allocation.storage() if allocation else None)


def copy(
    name: str, sources: Sequence[int], targets: Sequence[int], sizes: Sequence[int], stream: streams.Stream
) -> None:
    if work.is_capturing():
        raise MissingKernelError(f"{name} during the capture of a graph")
    if min(sizes, default=0) < 0:
        raise OutOfBoundsError(f"{name} is given a size of {min(sizes)} bytes, at {work.caller()}")
    batch = [
        Copy(_span(name, "reads", source, size), _span(name, "writes", target, size))
        for source, target, size in zip(sources, targets, sizes, strict=True)
        if size
    ]
    for each in batch:
        ctypes.memmove(each.target.start, each.source.start, each.source.size)
        if each.target.storage is not None:
            widened.forget_storage(each.target.storage)
    streams.copies(batch, stream)


def _memcpy_batch_async(targets: int, sources: int, sizes: int, count: int, *rest: int) -> int:
    """The first three are the addresses of arrays. The rest are hints, and last the stream."""
    stream = streams.with_handle(rest[-1])
    if stream is None or stream is streams.DEFAULT:
        return Status.INVALID_VALUE
    array = (ctypes.c_uint64 * count).from_address
    try:
        copy("cuMemcpyBatchAsync", list(array(sources)), list(array(targets)), list(array(sizes)), stream)
    except Exception:  # ctypes would let it pass for a success
        traceback.print_exc()
        return Status.INVALID_VALUE
    return Status.SUCCESS


memcpy_batch_async = ctypes.CFUNCTYPE(ctypes.c_uint, *[ctypes.c_size_t] * 9)(_memcpy_batch_async)


def _find_in_driver(original: Callable[..., Any], symbol: bytes, *args: Any) -> Any:
    if symbol != b"cuMemcpyBatchAsync":
        return original(symbol, *args)
    return Status.SUCCESS, ctypes.cast(memcpy_batch_async, ctypes.c_void_p).value, Status.SUCCESS


def _memcpy(target: int, source: int, size: int) -> None:
    copy("cudaMemcpy", [source], [target], [size], streams.current())
    streams.host_waits("cudaMemcpy")


class TorchBinding:
    """`torch.cuda.cudart()`. A class of our own, so that asking for what it lacks is seen as our gap."""

    cudaHostRegister = staticmethod(host_register)
    cudaHostUnregister = staticmethod(host_unregister)
    cudaGetLastError = staticmethod(returns(Status.SUCCESS))


class Library(TorchBinding):
    """vLLM's own binding."""

    cudaMemcpy = staticmethod(_memcpy)
    cudaHostAlloc = staticmethod(host_alloc)
    # Only the capturing thread is held to a capture's rules here, so there is no mode to relax.
    lib = types.SimpleNamespace(cudaThreadExchangeStreamCaptureMode=returns(Status.SUCCESS))


def install() -> None:
    vars(torch.cuda).update(cudart=returns(TorchBinding()))
    with contextlib.suppress(ImportError):
        around(importlib.import_module("cuda.bindings.driver"), "cuGetProcAddress", _find_in_driver)
