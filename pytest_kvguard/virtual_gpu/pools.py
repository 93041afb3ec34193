"""torch's memory pools, which tell the sleep allocator of the device's tensors that are made in them."""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode

from pytest_kvguard.domain.errors import MissingKernelError
from pytest_kvguard.virtual_gpu import sleep, work
from pytest_kvguard.virtual_gpu.placement import Place, made_in, place_of_storage

_numbers = itertools.count(2)  # the graphs' own pool is 1
_by_id: "weakref.WeakValueDictionary[object, MemPool]" = weakref.WeakValueDictionary()


class PluggableAllocator:
    def __init__(self, _library: str | None, allocates: str, _frees: str) -> None:
        if allocates != "my_malloc":  # the sleep allocator's
            raise MissingKernelError(f"the pluggable allocator {allocates}")
        self._allocator = self


class MemPool:
    def __init__(self, allocator: PluggableAllocator | None = None, **_settings: Any) -> None:
        self.id = (0, next(_numbers))
        self._can_sleep = allocator is not None
        self._storages: dict[int, UntypedStorage] = {}  # by address
        _by_id[self.id] = self

    def adopt(self, storages: Iterable[UntypedStorage]) -> None:
        for storage in storages:
            is_own = storage.device.type == "cpu" and storage.resizable()  # not a file's, nor a reservation's
            is_on_device = is_own and storage.nbytes() and place_of_storage(storage) is Place.DEVICE
            if self._can_sleep and is_on_device and storage.data_ptr() not in self._storages:
                self._storages[storage.data_ptr()] = storage
                sleep.allocate(storage)

    def snapshot(self) -> list[dict[str, Any]]:
        return [_segment(address, storage) for address, storage in self._storages.items()]


def _segment(address: int, storage: UntypedStorage) -> dict[str, Any]:
    is_used = torch._C._storage_Use_Count(storage._cdata) > 1 and storage.data_ptr() == address
    block = {"address": address, "state": "active_allocated" if is_used else "inactive"}
    return {"address": address, "allocated_size": storage.nbytes() if is_used else 0, "blocks": [block]}


def with_id(pool_id: object) -> MemPool | None:
    return _by_id.get(pool_id)


class _Current(threading.local):
    made: "list[weakref.ref[UntypedStorage]] | None" = None  # in the innermost pool


_current = _Current()


def note(made: Iterable[Tensor]) -> None:
    if _current.made is not None:
        _current.made += [weakref.ref(tensor.untyped_storage()) for tensor in made]


class _Allocations(TorchDispatchMode):
    supports_higher_order_operators = True

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if not work.is_capturing():  # a graph has a pool of its own
            with torch._C.DisableTorchFunction():
                is_of_data = op is torch.ops.aten.lift_fresh.default  # which is handed what it makes
                note(made_in(result, () if is_of_data else (args, kwargs)))
        return result


@contextlib.contextmanager
def use_mem_pool(pool: MemPool, device: Any = None) -> Iterator[None]:
    """The pool adopts them at the end, by when the host's have been marked, and temporaries have gone."""
    made: list[weakref.ref[UntypedStorage]] = []
    outer, _current.made = _current.made, made
    try:
        with _Allocations():  # type: ignore[no-untyped-call]
            yield
    finally:
        _current.made = outer
    pool.adopt(storage for each in made if (storage := each()) is not None)


def install() -> None:
    for module in (torch.cuda, torch.cuda.memory):
        vars(module).update(
            MemPool=MemPool, use_mem_pool=use_mem_pool, CUDAPluggableAllocator=PluggableAllocator
        )
