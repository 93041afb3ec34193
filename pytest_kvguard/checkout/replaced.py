"""Which of a checkout's changes lie in Python that the virtual GPU replaces, and so never runs."""

import ast
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from pytest_kvguard.support import installation

_CHANGED: set[str] = set()


def note(module: ModuleType, path: str) -> None:
    """`path` names what is replaced in that module, as in `Class.method`."""
    if not module.__name__.startswith("vllm."):
        return
    package, file = installation.vllm_folder(), Path(module.__file__ or "")
    wheel = installation.built_folder()
    is_of_a_checkout = wheel != installation.source_of(package) and file.is_relative_to(package)
    if is_of_a_checkout and differs(file, wheel / file.relative_to(package), path):
        _CHANGED.add(f"{module.__name__}.{path}")


def changed() -> list[str]:
    return sorted(_CHANGED)


def differs(file: Path, released: Path, path: str) -> bool:
    """Comments and layout aside."""
    ours, theirs = file.read_bytes(), released.read_bytes() if released.is_file() else b""
    return ours != theirs and _definitions(ours, path) != _definitions(theirs, path)


def _definitions(source: bytes, path: str) -> list[str]:
    nodes: list[ast.AST] = [ast.parse(source)]
    for name in path.split("."):
        nodes = [found for node in nodes for found in _defining(node, name)]
    return [ast.dump(node) for node in nodes]


def _defining(parent: ast.AST, name: str) -> Iterator[ast.AST]:
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            if node.name == name:
                yield node
        elif isinstance(node, ast.Assign):
            if name in map(ast.unparse, node.targets):
                yield node
        elif isinstance(node, ast.AnnAssign):
            if name == ast.unparse(node.target):
                yield node
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                if name == (alias.asname or alias.name):  # the others that it imports do not count
                    yield ast.ImportFrom(node.module, [alias], node.level)
        else:  # it may lie under an `if` or a `try`
            yield from _defining(node, name)
