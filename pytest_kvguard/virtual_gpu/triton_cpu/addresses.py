"""Finds the tensor behind an address that a kernel has loaded from memory, or was given as a number.

Such an address can only have come from `data_ptr()`, so that call is watched.
"""

import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

_address_of_tensor = torch._C.TensorBase.data_ptr
_address_of_storage = torch.UntypedStorage.data_ptr


class Allocation(NamedTuple):
    start: int
    end: int
    storage: "weakref.ref[torch.UntypedStorage]"

    def overlaps(self, other: "Allocation") -> bool:
        return self.start < other.end and other.start < self.end

    def holds(self, other: "Allocation") -> bool:
        return self.start <= other.start and other.end <= self.end


_handed_out: dict[int, Allocation] = {}
_found: list[Allocation] = []  # kernels ask for the same few at each step, and graphs keep thousands alive


def _note(storage: torch.UntypedStorage) -> int:
    key, start = id(storage), _address_of_storage(storage)
    end = start + storage.nbytes()
    known = _handed_out.get(key)
    if start and not (known and known.start == start and known.end == end):
        forget = _handed_out.pop  # the module may be gone before the storage is
        _handed_out[key] = Allocation(start, end, weakref.ref(storage, lambda _dead: forget(key, None)))
        if any(map(_handed_out[key].overlaps, _found)):
            _found.clear()
    return start


def _data_ptr(tensor: torch.Tensor) -> int:
    with torch._C.DisableTorchFunction():
        address = _address_of_tensor(tensor)
        if address:
            _note(tensor.untyped_storage())
    return address


def find(address: int) -> Allocation | None:
    """The largest, as several storages may wrap one buffer."""
    if known := _largest_around(address, _found):
        return known
    every = _handed_out.copy().values()
    allocation = _largest_around(address, every)
    if allocation and all(map(allocation.holds, filter(allocation.overlaps, every))):
        _found.append(allocation)
    return allocation


def _largest_around(address: int, allocations: Iterable[Allocation]) -> Allocation | None:
    around = [each for each in allocations if each.start <= address < each.end]
    return max(filter(_is_live, around), key=lambda each: each.end - each.start, default=None)


def _is_live(allocation: Allocation) -> bool:
    """A storage that is resized moves."""
    storage = allocation.storage()
    return storage is not None and _address_of_storage(storage) == allocation.start


def install() -> None:
    patches: list[tuple[Any, Any]] = [(torch.Tensor, _data_ptr), (torch.UntypedStorage, _note)]
    for owner, data_ptr in patches:
        owner.data_ptr = data_ptr
