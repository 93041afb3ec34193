"""Takes the place of vLLM's compiled sleep allocator. What is kept and restored stays vLLM's choice."""

import ctypes
from collections.abc import Callable

from torch import UntypedStorage

from pytest_kvguard.domain.errors import OutOfBoundsError
from pytest_kvguard.virtual_gpu import widened, work
from pytest_kvguard.virtual_gpu.memory import JUNK_BYTE

Handle = tuple[int, int, int, int]  # the device, the size, the address, and the physical memory

# A freed block stays in its pool on a GPU too, so it may be unmapped and copied like any other.
_storages: dict[int, UntypedStorage] = {}  # by address
_unmapped: set[int] = set()
_on_allocation: Callable[[Handle], None] | None = None


def init_module(on_allocation: Callable[[Handle], None], _on_release: Callable[[int], Handle]) -> None:
    global _on_allocation
    _on_allocation = on_allocation


def allocate(storage: UntypedStorage) -> None:
    """Each storage is an allocation of its own, so no neighbour's backup saves it by chance."""
    assert _on_allocation is not None
    address = storage.data_ptr()
    _storages[address] = storage
    _on_allocation((0, storage.nbytes(), address, 0))


def python_unmap_and_release(_device: int, size: int, address: int, _memory: int) -> None:
    if _is_in_place(address):
        ctypes.memset(address, JUNK_BYTE, size)
        widened.forget_storage(_storages[address])
        _unmapped.add(address)


def python_create_and_map(_device: int, size: int, address: int, _memory: int) -> None:
    if address not in _unmapped or not _is_in_place(address):
        return
    _unmapped.remove(address)
    if ctypes.string_at(address, size).count(JUNK_BYTE) != size:
        raise OutOfBoundsError(
            f"A tensor of {size} bytes that {work.caller()} wakes was written while it slept. "
            "On a GPU that memory is unmapped."
        )


def has_unmapped(address: int) -> bool:
    return address in _unmapped


def _is_in_place(address: int) -> bool:
    """A storage that is resized moves, and gives up its old memory."""
    return _storages[address].data_ptr() == address
