"""The driver's virtual-memory calls, on which vLLM's extensible KV cache is built."""

import ctypes
import mmap
from typing import Any

from torch import Tensor

from pytest_kvguard.support.patching import returns

DEVICE_BYTES = 80 << 30
JUNK_BYTE = 0x3C  # what discarded memory holds: finite as any float, and far out of range as an index
_GRANULE = 2 << 20
_NO_ACCESS = 0
SPARSE_BYTES = 256 << 20

_libc = ctypes.CDLL(None, use_errno=True)


class MemoryDriver:
    """Reserves address space, and maps pages into it. Touching an unmapped page faults, as on a GPU."""

    dlpack_device_type = 1  # the CPU
    ensure_context = unusable_runtime_reason = uint8_tensor = returns()
    granularity = returns(_GRANULE)

    def __init__(self) -> None:
        self._reservations: dict[int, mmap.mmap] = {}
        self._committed = 0
        self._discarded: set[int] = set()  # the addresses of granules
        self.allocators_share = 1.0  # of the device, that torch's own allocator may take

    def set_allocators_share(self, fraction: float, device: Any = None) -> None:
        if not isinstance(fraction, float):
            raise TypeError(f"A memory fraction must be a float, not {fraction!r}")
        if not 0 <= fraction <= 1:
            raise ValueError(f"A memory fraction must be from 0 to 1, not {fraction}")
        self.allocators_share = fraction

    def memory_info(self, *_device: Any, **_named: Any) -> tuple[int, int]:
        return DEVICE_BYTES - self._committed, DEVICE_BYTES

    def reserve(self, size: int) -> int:
        region = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        address = ctypes.addressof(ctypes.c_char.from_buffer(region))
        self._reservations[address] = region
        _protect(address, size, _NO_ACCESS)
        return address

    def has_reserved(self, address: int) -> bool:
        return any(start <= address < start + len(region) for start, region in self._reservations.items())

    def free_reserved(self, address: int, size: int) -> None:
        self._reservations.pop(address).close()
        self._discarded = {granule for granule in self._discarded if not address <= granule < address + size}

    def create(self, size: int, *_placement: Any) -> int:
        """A handle to physical memory. Its size is all there is to know, so that is the handle."""
        self._committed += size
        return size

    def release(self, handle: int) -> None:
        self._committed -= handle

    def map(self, address: int, size: int, _handle: int) -> None:
        """Memory that was discarded comes back as junk. Pages that were never used stay untouched."""
        for granule in self._discarded.intersection(range(address, address + size, _GRANULE)):
            _protect(granule, _GRANULE, mmap.PROT_WRITE)
            ctypes.memset(granule, JUNK_BYTE, _GRANULE)
            _protect(granule, _GRANULE, _NO_ACCESS)

    def set_access(self, address: int, size: int, _device: int) -> None:
        _protect(address, size, mmap.PROT_READ | mmap.PROT_WRITE)

    def unmap(self, address: int, size: int) -> None:
        _libc.madvise(ctypes.c_void_p(address), ctypes.c_size_t(size), mmap.MADV_DONTNEED)
        self._discarded.update(range(address, address + size, _GRANULE))
        _protect(address, size, _NO_ACCESS)


def zero_sparsely(tensor: Tensor) -> Tensor:
    """Gives its pages back, which then read as zeros. A pool of many GiB costs only what is touched."""
    start, end = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
    first, last = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
    ctypes.memset(start, 0, first - start)
    ctypes.memset(last, 0, end - last)
    if _libc.madvise(ctypes.c_void_p(first), ctypes.c_size_t(last - first), mmap.MADV_DONTNEED):
        raise OSError(ctypes.get_errno(), "madvise failed")
    return tensor


def _protect(address: int, size: int, access: int) -> None:
    if _libc.mprotect(ctypes.c_void_p(address), ctypes.c_size_t(size), access):
        raise OSError(ctypes.get_errno(), "mprotect failed")


DRIVER = MemoryDriver()
