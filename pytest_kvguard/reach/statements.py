"""Which statement each line of a file belongs to."""

import ast


def first_lines(source: str | bytes) -> dict[int, int]:
    """For each line of code, the line on which its statement starts. A block's header is a statement."""
    starts: dict[int, int] = {}
    # Outer statements come first, so those in their blocks take their own lines back.
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.stmt | ast.ExceptHandler):
            starts |= dict.fromkeys(_own_lines(node), node.lineno)
        elif isinstance(node, ast.match_case):
            last = (node.guard or node.pattern).end_lineno or 0
            starts |= dict.fromkeys(range(node.pattern.lineno, last + 1), node.pattern.lineno)
        for decorator in getattr(node, "decorator_list", ()):
            starts |= dict.fromkeys(range(decorator.lineno, decorator.end_lineno + 1), decorator.lineno)
    return starts


def _own_lines(node: ast.stmt | ast.ExceptHandler) -> range:
    parts = [part for part in ast.iter_child_nodes(node) if not isinstance(part, _BLOCK_PARTS)]
    if len(parts) == len(list(ast.iter_child_nodes(node))):
        return range(node.lineno, (node.end_lineno or node.lineno) + 1)
    ends = [getattr(each, "end_lineno", 0) for part in parts for each in ast.walk(part)]
    return range(node.lineno, max([node.lineno, *ends]) + 1)


_BLOCK_PARTS = (ast.stmt, ast.ExceptHandler, ast.match_case)
