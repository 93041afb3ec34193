"""Mechanical one-line edits of a Python file. Each keeps the numbering of its lines."""

import ast
import copy
import hashlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import CodeType

from pytest_kvguard.reach.statements import first_lines

OFF_BY_ONE, SWAPPED, DROPPED, FLIPPED = KINDS = (
    "off by one",
    "swapped operand",
    "dropped statement",
    "flipped condition",
)
_OTHER_EDGE = {ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt}
_ORDERED = (ast.Sub, ast.FloorDiv, ast.Div, ast.Mod)
_ARITHMETIC = (*_ORDERED, ast.Add, ast.Mult)
_OPPOSITE = {"min": "max", "max": "min", "minimum": "maximum", "maximum": "minimum"}
_ONLY_TELLS = re.compile(r"(logger|logging|warnings)\.|tl\.(static|device)_assert")
Edit = tuple[str, ast.expr | ast.stmt, ast.expr | ast.stmt]  # its kind, a node, and what takes its place


@dataclass(frozen=True)
class Mutant:
    file: str  # under vllm/
    function: str
    function_lines: range
    kind: str
    line: int
    statement: int  # the line on which that starts
    start: int  # in the file's bytes
    end: int
    before: str
    after: str

    @property
    def id(self) -> str:
        return hashlib.sha256(repr((self.file, self.start, self.before, self.after)).encode()).hexdigest()[:8]

    def applied_to(self, source: bytes) -> bytes:
        blank_lines = b"\n" * source.count(b"\n", self.start, self.end)
        return source[: self.start] + self.after.encode() + blank_lines + source[self.end :]

    def __str__(self) -> str:
        return f"{self.file}:{self.line}, {self.function}: {' '.join(self.before.split())} -> {self.after}"


def applied(mutants: Iterable[Mutant], package: Path) -> dict[str, bytes]:
    """The files that they edit. No two may overlap."""
    edited: dict[str, bytes] = {}
    for mutant in sorted(mutants, key=lambda mutant: mutant.start, reverse=True):
        edited[mutant.file] = mutant.applied_to(
            edited.get(mutant.file) or (package / mutant.file).read_bytes()
        )
    return edited


def changes_a_closure(mutant: Mutant, source: bytes) -> bool:
    """Whether some function takes other variables from the one around it."""

    def closures(code: CodeType) -> Iterator[tuple[str, ...]]:
        if code.co_name.isidentifier():
            yield code.co_freevars
        for inner in code.co_consts:
            if isinstance(inner, CodeType):
                yield from closures(inner)

    before, after = (compile(text, mutant.file, "exec") for text in (source, mutant.applied_to(source)))
    return list(closures(before)) != list(closures(after))


def of_file(name: str, source: bytes, only_kernels: bool = False) -> list[Mutant]:
    """Of the functions' bodies, but for what only asserts, raises or logs."""
    starts, offsets = first_lines(source), [0, *(match.end() for match in re.finditer(b"\n", source))]
    mutants = {}
    for function in ast.walk(ast.parse(source)):
        if not isinstance(function, ast.FunctionDef) or (only_kernels and not is_kernel(function)):
            continue
        lines = range(function.lineno, (function.end_lineno or 0) + 1)
        for kind, old, new in (edit for node in _acting(function.body) for edit in _edits(node)):
            if isinstance(old, ast.expr) and old.lineno != old.end_lineno:
                continue
            start = offsets[old.lineno - 1] + old.col_offset
            end = offsets[(old.end_lineno or 0) - 1] + (old.end_col_offset or 0)
            after = f"({ast.unparse(new)})" if isinstance(new, ast.expr) else ast.unparse(new)
            place = (old.lineno, starts[old.lineno], start, end)
            mutant = Mutant(name, function.name, lines, kind, *place, source[start:end].decode(), after)
            mutants[mutant.id] = mutant  # an inner function comes later, and so gives its name
    return list(mutants.values())


def is_kernel(function: ast.FunctionDef) -> bool:
    return any("triton.jit" in ast.unparse(decorator) for decorator in function.decorator_list)


def _acting(nodes: list[ast.AST] | list[ast.stmt]) -> Iterator[ast.AST]:
    for node in nodes:
        if _only_tells(node):
            continue
        yield node
        annotations = (getattr(node, "annotation", None), getattr(node, "returns", None))
        yield from _acting([child for child in ast.iter_child_nodes(node) if child not in annotations])


def _only_tells(node: ast.AST) -> bool:
    if isinstance(node, ast.If):
        return all(map(_only_tells, [*node.body, *node.orelse]))
    if isinstance(node, ast.Call):
        return bool(_ONLY_TELLS.match(ast.unparse(node.func)))
    if isinstance(node, ast.Expr):
        return isinstance(node.value, ast.Constant) or _only_tells(node.value)
    return isinstance(node, ast.Assert | ast.Raise | ast.JoinedStr)


def _edits(node: ast.AST) -> Iterator[Edit]:
    match node:
        case ast.BinOp(left, operator, right) if isinstance(operator, _ARITHMETIC) and _are_numbers(node):
            yield OFF_BY_ONE, node, _one_off(node)
            if isinstance(operator, _ORDERED):
                yield SWAPPED, node, ast.BinOp(right, operator, left)
        case ast.Compare(left, [operator], [right]) if type(operator) in _OTHER_EDGE:
            yield OFF_BY_ONE, node, ast.Compare(left, [_OTHER_EDGE[type(operator)]()], [right])
            yield SWAPPED, node, ast.Compare(right, [operator], [left])
        case ast.Slice(lower, upper):
            for bound in (lower, upper):
                if isinstance(bound, ast.Name | ast.Attribute):
                    yield OFF_BY_ONE, bound, ast.BinOp(bound, ast.Sub(), ast.Constant(1))
        case ast.Call():
            yield from _edits_of_call(node)
        case ast.If(test) | ast.IfExp(test):
            yield FLIPPED, test, ast.UnaryOp(ast.Not(), test)
        case ast.BoolOp(operator, values):
            yield FLIPPED, node, ast.BoolOp(ast.Or() if isinstance(operator, ast.And) else ast.And(), values)
        case ast.Expr(ast.Call()) | ast.AugAssign() | ast.Delete() | ast.Continue() | ast.Break():
            yield DROPPED, node, ast.Pass()
        case ast.Assign([ast.Attribute() | ast.Subscript()]):
            yield DROPPED, node, ast.Pass()


def _edits_of_call(call: ast.Call) -> Iterator[Edit]:
    owner, dot, name = ast.unparse(call.func).rpartition(".")
    changed = copy.copy(call)
    if name in _OPPOSITE:
        changed.func = ast.Name(owner + dot + _OPPOSITE[name])
        yield SWAPPED, call, changed
    elif name == "cdiv" and len(call.args) == 2:
        yield OFF_BY_ONE, call, ast.BinOp(call.args[0], ast.FloorDiv(), call.args[1])


def _are_numbers(node: ast.BinOp) -> bool:
    """As far as the text shows."""
    return not any(
        isinstance(side, ast.List | ast.Tuple | ast.JoinedStr | ast.ListComp)
        or (isinstance(side, ast.Constant) and not isinstance(side.value, int))
        for side in (node.left, node.right)
    )


def _one_off(node: ast.BinOp) -> ast.expr:
    is_by_one = isinstance(node.right, ast.Constant) and node.right.value == 1
    if is_by_one and isinstance(node.op, ast.Add | ast.Sub):
        return node.left
    return ast.BinOp(node, ast.Add(), ast.Constant(1))
