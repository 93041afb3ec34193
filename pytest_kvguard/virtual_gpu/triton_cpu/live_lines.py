"""Which lines of a kernel's Python a variant can run."""

import ast
import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from triton.compiler.code_generator import CodeGenerator

from pytest_kvguard.support.patching import around


class _Watcher:
    """Triton skips a branch that constants rule out, but compiles what follows a return that they choose."""

    def __init__(self) -> None:
        self.lines: dict[str, set[int]] = {}
        self._has_returned = False
        self._chosen_at_run_time: list[list[ast.stmt]] = []

    def visit(self, original: Callable[..., Any], generator: Any, node: Any) -> Any:
        had_returned = self._has_returned
        is_in_source = isinstance(node, ast.stmt) and hasattr(node, "lineno")  # Triton makes some of its own
        if is_in_source and not had_returned:
            self.lines.setdefault(generator.file_name, set()).add(generator.begin_line + node.lineno)
        result = original(generator, node)
        if isinstance(node, ast.Return):
            self._has_returned = True
        elif isinstance(node, ast.FunctionDef):
            self._has_returned = had_returned
        return result

    def visit_then_else_blocks(
        self, original: Callable[..., Any], generator: Any, node: ast.If, *rest: Any
    ) -> Any:
        self._chosen_at_run_time += [node.body, node.orelse]
        return original(generator, node, *rest)

    def visit_compound_statement(self, original: Callable[..., Any], generator: Any, statements: Any) -> None:
        had_returned = self._has_returned
        original(generator, statements)
        if statements in self._chosen_at_run_time:
            self._has_returned = had_returned


@contextlib.contextmanager
def of_what_is_compiled() -> Iterator[dict[str, set[int]]]:
    """By file."""
    watcher = _Watcher()
    names = ("visit", "visit_then_else_blocks", "visit_compound_statement")
    with mock.patch.multiple(CodeGenerator, **{name: getattr(CodeGenerator, name) for name in names}):
        for name in names:
            around(CodeGenerator, name, getattr(watcher, name))
        yield watcher.lines
