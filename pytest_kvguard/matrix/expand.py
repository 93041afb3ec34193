"""From a suite's tables to its cases."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from pytest_kvguard.errors import SetupError
from pytest_kvguard.fuzz import scenarios
from pytest_kvguard.matrix.case import Case
from pytest_kvguard.matrix.suite import Block

MAX_CASES = 10_000
Point = dict[str, Any]
_DEFAULTS = Case().axis_values()
_COPIED = (
    "engine", "env", "checks", "workloads", "needs_real_gpu", "refused",
    "token_budget", "timeout", "reference", "gsm8k", "fuzz",
)  # fmt: skip


def expand(
    blocks: Sequence[Block],
    overrides: dict[str, list[Any]] | None = None,
    runners: Sequence[str] = ("v2",),
    seed: int = 0,
) -> list[Case]:
    """`overrides` replace whole axes; `runners` are the generations that vLLM has, oldest first."""
    overrides = overrides or {}
    grids = [{**block.named_axes(), **overrides} for block in blocks]
    size = sum(
        math.prod(map(len, grid.values())) * (block.fuzz.engines if "fuzz" in block.checks else 1)
        for block, grid in zip(blocks, grids, strict=True)
    )
    if size > MAX_CASES:
        raise SetupError(
            f"The matrix has {size:,} cases, over the limit of {MAX_CASES:,}. Split it, or narrow an axis."
        )

    cases: dict[str, Case] = {}
    for block, grid in zip(blocks, grids, strict=True):
        for case in _cases(block, grid, runners, seed):
            earlier = cases.setdefault(case.id, case)
            if earlier is case:
                continue
            # Replacing an axis can make two tables meet, which is not the suite's mistake.
            if not overrides or (earlier.model, earlier.gsm8k) != (case.model, case.gsm8k):
                raise SetupError(f"The case {case.id} occurs twice. Exclude it from one [[matrix]] table.")
            cases[case.id] = _merged(earlier, case)
    return list(cases.values())


def _merged(first: Case, second: Case) -> Case:
    both = first.workloads and second.workloads and tuple(dict.fromkeys(first.workloads + second.workloads))
    return dataclasses.replace(
        first,
        checks=tuple(dict.fromkeys(first.checks + second.checks)),
        workloads=both,
        required=first.required or second.required,
        needs_real_gpu=first.needs_real_gpu and second.needs_real_gpu,
    )


def _cases(block: Block, grid: dict[str, list[Any]], runners: Sequence[str], seed: int) -> Iterator[Case]:
    grid = {**grid, "runner": _available(grid.get("runner", ["auto"]), runners)}
    points = [
        {**_DEFAULTS, **dict(zip(grid, values, strict=True))} for values in itertools.product(*grid.values())
    ]
    points = [
        point
        for point in points
        if not any(rule.matches(_as_typed(point, runners)) for rule in block.exclude)
    ]
    shared = {name: getattr(block, name) for name in _COPIED}
    own_axes = {axis: values for axis, values in block.named_axes().items() if axis != "runner"}
    for point in _pairwise(points, list(grid)) if block.pairwise else points:
        # The suite vouches for the values that it names, not for those that replaced them.
        is_own = all(point[axis] in values for axis, values in own_axes.items())
        known = tuple(rule for rule in block.known_failure if rule.cases.matches(_as_typed(point, runners)))
        case = Case(**point, **shared, required=is_own and block.required, known_failures=known)
        if "fuzz" in block.checks:
            yield from scenarios.engines(case, seed)
        else:
            yield case


def _available(asked: list[str], runners: Sequence[str]) -> list[str]:
    """The runner is an axis only where vLLM has both generations."""
    named = [runners[0] if name == "oldest" and runners else name for name in asked]
    present = [name for name in named if name == "auto" or name in runners]
    if not present:
        return named[:1]  # reported as not run
    return list(dict.fromkeys(present)) if len(runners) > 1 else ["auto"]


def _as_typed(point: Point, runners: Sequence[str]) -> Point:
    return {**point, "runner": runners[0]} if point["runner"] == "auto" and len(runners) == 1 else point


def _pairwise(points: list[Point], axes: list[str]) -> list[Point]:
    """Greedily picks points until every pair of values that can occur together does."""
    pairs = [set(itertools.combinations([(axis, point[axis]) for axis in axes], 2)) for point in points]
    uncovered = set().union(*pairs)
    chosen = []
    while uncovered:
        best = max(range(len(points)), key=lambda index: len(pairs[index] & uncovered))
        uncovered -= pairs[best]
        chosen.append(best)
    return [points[index] for index in sorted(chosen)] or points
