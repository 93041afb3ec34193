"""Python's side of memory.c."""

import ctypes
import functools
import os
import threading
from typing import Any

from pytest_kvguard.virtual_gpu.triton_cpu import addresses, compiler

# As in runtime.h and memory.c.
ADDRESS_BITS = 48
UNKNOWN_EXTENT, FIRST_ARGUMENT_EXTENT, MOST_EXTENTS = 1, 2, 4096

_FLAGS = ("-O2", "-ftree-vectorize", "-ffp-contract=fast")
_ONE_AT_A_TIME = threading.Lock()  # tiles and extents are static


class Extent(ctypes.Structure):
    _fields_ = (("start", ctypes.c_uint64), ("end", ctypes.c_uint64))


class Fault(ctypes.Structure):
    """Where a kernel stopped."""

    _fields_ = (
        ("site", ctypes.c_int64),
        ("pointer", ctypes.c_uint64),
        ("extent", Extent),
        ("program", ctypes.c_int32 * 3),
    )


def _find_extent(address: int, extent: Any) -> None:
    if found := addresses.find(address):
        extent[0] = Extent(found.start, found.end)


_FINDER = ctypes.CFUNCTYPE(None, ctypes.c_uint64, ctypes.POINTER(Extent))(_find_extent)


@functools.cache
def _launcher() -> Any:
    source = compiler.own_file("memory.c") + compiler.own_file("numbers.c")
    launcher = compiler.load(compiler.build(source, _FLAGS), os.RTLD_GLOBAL).kvguard_launch
    pointer, flag = ctypes.c_void_p, ctypes.c_int32
    launcher.argtypes = (*[pointer] * 4, ctypes.c_uint64, pointer, flag, flag, ctypes.POINTER(Fault))
    return launcher


def load_program(library: str) -> Any:
    _launcher()  # first, as the program calls into its library
    return compiler.load(library).program


def run(
    program: Any,
    arguments: bytes,
    grid: bytes,
    extents: bytes,
    is_biased: bool = False,
    is_backwards: bool = False,
) -> Fault | None:
    fault, count = Fault(), len(extents) // ctypes.sizeof(Extent)
    with _ONE_AT_A_TIME:
        has_stopped = _launcher()(
            program, arguments, grid, extents, count, _FINDER, is_biased, is_backwards, fault
        )
    return fault if has_stopped else None
