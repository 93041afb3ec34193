"""From a suite's tables to its cases."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from pytest_kvguard.domain.ask import DEFAULT_WORKLOADS, LIMITS, Ask
from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.fuzz import scenarios
from pytest_kvguard.matrix import axes
from pytest_kvguard.matrix.case import Case
from pytest_kvguard.matrix.suite import MatrixTable

MAX_CASES = 10_000
_STRICTNESS = (False, "if-present", "on-real-gpu", True)
Point = dict[str, Any]
_COPIED = (
    "engine", "env", "checks", "workloads", "waive", "needs_real_gpu", "refused",
    "token_budget", "timeout", "reference", "gsm8k", "fuzz", "prefiller",
)  # fmt: skip


def expand(
    tables: Sequence[MatrixTable],
    overrides: dict[str, list[Any]] | None = None,
    runners: Sequence[str] = ("v2",),
    seed: int = 0,
) -> list[Case]:
    """`overrides` replace whole axes; `runners` are the generations that vLLM has, oldest first."""
    overrides = overrides or {}
    grids = [{**table.named_axes(), **overrides} for table in tables]
    size = sum(
        math.prod(map(len, grid.values())) * (table.fuzz.engines if "fuzz" in table.checks else 1)
        for table, grid in zip(tables, grids, strict=True)
    )
    if size > MAX_CASES:
        raise SetupError(
            f"The matrix has {size:,} cases, over the limit of {MAX_CASES:,}. Split it, or narrow an axis."
        )

    cases: dict[str, Case] = {}
    for table, grid in zip(tables, grids, strict=True):
        for case in _cases(table, grid, runners, seed):
            earlier = cases.setdefault(case.id, case)
            if (earlier.spec, earlier.ask) == (case.spec, case.ask):  # as where two included suites meet
                continue
            # Replacing an axis can make two tables meet, which is not the suite's mistake.
            may_meet = overrides or _with_all_workloads(earlier) == _with_all_workloads(case)
            if not may_meet or _unmergeable(earlier) != _unmergeable(case):
                raise SetupError(
                    f"The case {case.id} occurs twice, and differs. Exclude it from one [[matrix]] table."
                )
            cases[case.id] = _merged(earlier, case)
    return list(cases.values())


def _with_all_workloads(case: Case) -> Case:
    """Two suites may hold one case, the quicker of them with `shapes`."""
    ask = case.ask
    if ask.has_default_workloads or ask.has_shapes:
        return case.replace(workloads=(DEFAULT_WORKLOADS, *ask.named_workloads))
    return case


def _unmergeable(case: Case) -> tuple[object, ...]:
    return case.spec.model, case.ask.gsm8k, case.ask.reference


def _merged(earlier: Case, later: Case) -> Case:
    """It asks all that either asked, and waives only what both did."""
    first, second = earlier.ask, later.ask
    if first.refused != second.refused:  # one was written for values that an option has replaced
        return later if first.refused else earlier
    workloads = None
    if first.workloads and second.workloads:
        workloads = tuple(dict.fromkeys(first.workloads + second.workloads))
    elif named := first.workloads or second.workloads:
        workloads = tuple(dict.fromkeys((DEFAULT_WORKLOADS, *named)))
    return earlier.replace(
        checks=tuple(dict.fromkeys(first.checks + second.checks)),
        workloads=workloads,
        waive=tuple(name for name in first.waive if name in second.waive),
        required=max(first.required, second.required, key=_STRICTNESS.index),
        needs_real_gpu=first.needs_real_gpu and second.needs_real_gpu,
        known_failures=first.known_failures + second.known_failures,
        **_larger_limits(first, second),
    )


def _larger_limits(first: Ask, second: Ask) -> dict[str, Any]:
    """A default depends on the engine, so it is compared later."""
    both = {name: (getattr(first, name), getattr(second, name)) for name in LIMITS}
    defaulted = [name for name, asked in both.items() if any(asked) and not all(asked)]
    larger = {name: max(filter(None, asked), default=None) for name, asked in both.items()}
    return {**larger, "defaulted_limits": tuple(sorted({*first.defaulted_limits, *defaulted}))}


def _cases(
    table: MatrixTable, grid: dict[str, list[Any]], runners: Sequence[str], seed: int
) -> Iterator[Case]:
    grid = {**grid, "runner": _available(grid.get("runner", ["auto"]), runners)}
    points = [
        {**axes.DEFAULTS, **dict(zip(grid, values, strict=True))}
        for values in itertools.product(*grid.values())
    ]
    points = [
        point
        for point in points
        if not any(rule.matches(_as_typed(point, runners)) for rule in table.exclude)
    ]
    shared = {name: getattr(table, name) for name in _COPIED}
    own_axes = {axis: values for axis, values in table.named_axes().items() if axis != "runner"}
    for point in _pairwise(points, list(grid)) if table.pairwise else points:
        # The suite vouches for the values that it names, not for those that replaced them.
        is_own = all(point[axis] in values for axis, values in own_axes.items())
        known = tuple(rule for rule in table.known_failure if rule.cases.matches(_as_typed(point, runners)))
        case = Case(**point, **shared, required=is_own and table.required, known_failures=known)
        if "fuzz" in table.checks:
            for changes in scenarios.engines(case.spec, table.fuzz.engines, seed):
                yield case.replace(**changes)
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


def _pairwise(points: list[Point], names: list[str]) -> list[Point]:
    """Greedily picks points until every pair of values that can occur together does."""
    pairs = [set(itertools.combinations([(axis, point[axis]) for axis in names], 2)) for point in points]
    uncovered = set().union(*pairs)
    chosen = []
    while uncovered:
        best = max(range(len(points)), key=lambda index: len(pairs[index] & uncovered))
        uncovered -= pairs[best]
        chosen.append(best)
    return [points[index] for index in sorted(chosen)] or points
