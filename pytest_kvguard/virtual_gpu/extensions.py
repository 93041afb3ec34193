"""Loads vLLM's compiled extensions without a driver, so that they register their op schemas."""

import ctypes
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from pytest_kvguard.support import installation
from pytest_kvguard.virtual_gpu import sleep

_EXTENSIONS = ("_C*.so", "_moe*.so", "_flashkda*.so", "_flashmla*.so", "vllm_flash_attn/*.so")


def load() -> None:
    with tempfile.TemporaryDirectory() as folder:
        empty_driver = Path(folder, "libcuda.so.1")
        flags = ["-shared", f"-Wl,-soname,{empty_driver.name}", "-xc", os.devnull, "-o", str(empty_driver)]
        subprocess.run([*installation.c_compiler(), *flags], check=True)
        ctypes.CDLL(str(empty_driver), mode=os.RTLD_GLOBAL)
    # ctypes always binds at once, which needs the driver's symbols; dlopen itself can bind lazily.
    dlopen = ctypes.CDLL(None).dlopen
    for pattern in _EXTENSIONS:
        for library in installation.vllm_folder().glob(pattern):
            dlopen(bytes(library), os.RTLD_LAZY)
    sys.modules["vllm.cumem_allocator"] = sleep  # the real one calls the driver on import
