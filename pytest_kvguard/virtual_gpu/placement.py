"""Which memory a tensor stands for. All are CPU tensors, so the host's are marked where they are made."""

import enum
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor, UntypedStorage

# These are equal, and told apart by identity: vLLM gets HOST only by asking for the CPU by name.
DEVICE, HOST = torch.device("cpu"), torch.device("cpu")


class Place(enum.Enum):
    DEVICE = "device"
    PAGEABLE = "pageable"
    PINNED = "pinned"
    MAPPED = "mapped"  # pinned memory, as the device addresses it


ON_HOST = (Place.PAGEABLE, Place.PINNED)


def place_of(tensor: Tensor) -> Place:
    if not torch._C._has_storage(tensor):
        return Place.DEVICE
    return place_of_storage(tensor.untyped_storage())


def place_of_storage(storage: UntypedStorage) -> Place:
    return getattr(storage, "kvguard_place", Place.DEVICE)


def mark_storage(storage: UntypedStorage, place: Place) -> None:
    vars(storage)["kvguard_place"] = place


def mark(tensor: Tensor, place: Place) -> Tensor:
    """The mark is on the storage, so that every view has it."""
    if torch._C._has_storage(tensor):
        mark_storage(tensor.untyped_storage(), place)
    return tensor


def mark_new_as_hosts(result: Any) -> None:
    """For the result of a call that was given only the host's memory."""
    for tensor in tensors_in(result):
        if place_of(tensor) is Place.DEVICE:
            mark(tensor, Place.PAGEABLE)


def names_gpu(device: object) -> bool:
    return isinstance(device, str | torch.device) and str(device).startswith("cuda")


def names_host(device: object) -> bool:
    return device is HOST or (isinstance(device, str) and device == "cpu")


def borrow(storage: UntypedStorage) -> UntypedStorage:
    """The same memory, under a storage that does not own it."""
    borrowed = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), storage.device, storage.nbytes()
    )
    return cast(UntypedStorage, borrowed)


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)
    elif isinstance(value, dict):
        for item in value.values():
            yield from tensors_in(item)


def made_in(result: Any, arguments: Any) -> list[Tensor]:
    """The tensors of a call's result that are no views of its arguments."""
    given = [each.untyped_storage() for each in tensors_in(arguments) if torch._C._has_storage(each)]
    stored = (each for each in tensors_in(result) if torch._C._has_storage(each))
    return [each for each in stored if all(each.untyped_storage() is not storage for storage in given)]
