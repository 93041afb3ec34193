"""Edits that change no result, made everywhere at once."""

import ast
import builtins

from editing.mutants import is_kernel

_MIRRORED = {ast.Lt: ast.Gt, ast.Gt: ast.Lt, ast.LtE: ast.GtE, ast.GtE: ast.LtE}
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
# The scheduler's pool gives its newest block first, even a cached one before an empty one. A connector's
# store has the same classes and keeps its order, since this one would leave it nothing to load.
OTHER_EVICTION_ORDER = """

_create = KVCacheManager.__init__


def _create_with_newest_first(self, *args, **kwargs):
    _create(self, *args, **kwargs)
    queue = self.block_pool.free_block_queue
    take = queue.popleft_n

    def take_newest(n):
        blocks = take(queue.num_free_blocks if n else 0)
        queue.append_n(blocks[: len(blocks) - n])
        return blocks[len(blocks) - n :][::-1]

    queue.popleft_n = take_newest


KVCacheManager.__init__ = _create_with_newest_first
"""


def rewritten(source: bytes) -> bytes:
    tree = ast.parse(source)
    for function in ast.walk(tree):
        if isinstance(function, ast.FunctionDef):
            _rename_locals(function)
    text = ast.unparse(_Equivalents().visit(tree))
    if "class KVCacheManager:" in text:
        text += OTHER_EVICTION_ORDER
    return text.encode()


def _rename_locals(function: ast.FunctionDef) -> None:
    """Only in a function with no scope inside it, and only names that nothing but an assignment binds."""
    nodes = [node for statement in function.body for node in ast.walk(statement)]
    names = [node for node in nodes if isinstance(node, ast.Name)]
    if any(isinstance(node, (*_SCOPES, ast.Global, ast.Nonlocal, ast.Match)) for node in nodes):
        return
    if any(name.id in ("locals", "vars", "eval") for name in names):
        return
    kept = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)} | set(dir(builtins))
    kept |= {(node.asname or node.name).partition(".")[0] for node in nodes if isinstance(node, ast.alias)}
    kept |= {node.name or "" for node in nodes if isinstance(node, ast.ExceptHandler)}
    stored = [name.id for name in names if isinstance(name.ctx, ast.Store)]
    targets = [node.target for node in nodes if isinstance(node, ast.comprehension)]
    kept |= {name.id for target in targets for name in ast.walk(target) if isinstance(name, ast.Name)}
    renamed = {old: f"local_{number}" for number, old in enumerate(dict.fromkeys(stored)) if old not in kept}
    for name in names:
        name.id = renamed.get(name.id, name.id)


class _Equivalents(ast.NodeTransformer):
    def __init__(self) -> None:
        self._is_in_kernel = False

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        outer, self._is_in_kernel = self._is_in_kernel, is_kernel(node)
        self.generic_visit(node)
        self._is_in_kernel = outer
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        acts = any(isinstance(each, ast.Call | ast.NamedExpr) for each in ast.walk(node))
        if len(node.ops) > 1 or type(node.ops[0]) not in _MIRRORED or acts:
            return node
        return ast.Compare(node.comparators[0], [_MIRRORED[type(node.ops[0])]()], [node.left])

    def visit_If(self, node: ast.If) -> ast.AST:
        self.generic_visit(node)
        if not node.orelse or self._is_in_kernel:  # Triton has no `not` for every type of condition
            return node
        return ast.If(ast.UnaryOp(ast.Not(), node.test), node.orelse, node.body)
