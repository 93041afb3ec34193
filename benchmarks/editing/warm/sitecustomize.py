"""In a fork server that outlives its run, gives each child the functions that the copy of vLLM has by now."""

import gc
import linecache
import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

_thaw = gc.unfreeze  # which the server replaces


def _edited_files() -> set[Path]:
    """The copy's other files are links."""
    package = Path(sys.modules["vllm"].__path__[0])
    return {file for file in package.rglob("*.py") if not file.is_symlink()}


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


class _Swapper:
    def __init__(self) -> None:
        self._server = os.getpid()
        self._functions: defaultdict[str, list[FunctionType]] = defaultdict(list)
        self._kernels: defaultdict[str, list[Any]] = defaultdict(list)
        self._imported_edited: set[Path] = set()

    def take_stock(self) -> None:
        """Once, and in the server: to walk the heap in a child would copy all of it."""
        if os.getpid() != self._server or self._functions or "vllm" not in sys.modules:
            return
        _thaw()
        kernel = sys.modules["triton.runtime.jit"].JITCallable
        for each in gc.get_objects():
            if type(each) is FunctionType:
                self._functions[each.__code__.co_filename].append(each)
            elif issubclass(type(each), kernel):
                self._kernels[each.fn.__code__.co_filename].append(each)
        gc.freeze()
        self._imported_edited = _edited_files()

    def swap(self) -> None:
        if os.getppid() != self._server or not self._functions:
            return
        for file in self._imported_edited | _edited_files():
            self._swap_file(str(file))

    def _swap_file(self, file: str) -> None:
        module = compile(Path(file).read_bytes(), file, "exec")
        codes = {(code.co_qualname, code.co_firstlineno): code for code in _codes(module)}
        for function in self._functions[file]:
            old = function.__code__
            if old.co_name != "<lambda>":  # a line may have several
                function.__code__ = codes.get((old.co_qualname, old.co_firstlineno), old)
        linecache.cache.pop(file, None)
        for kernel in self._kernels[file]:
            sys.modules["triton.runtime.jit"].JITCallable.__init__(kernel, kernel.fn)


if "pytest_kvguard.inside.server" in sys.orig_argv:
    _swapper = _Swapper()
    os.register_at_fork(before=_swapper.take_stock, after_in_child=_swapper.swap)
