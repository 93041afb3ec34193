"""The chart of a case's logprob errors."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from pytest_kvguard.domain.record import CaseRecord

WIDTH, HEIGHT = 720, 150
_LOWEST, _HIGHEST = 1e-4, 1e2  # the chart's logarithmic scale


class Point(NamedTuple):
    x: float
    y: float
    is_bad: bool
    label: str


@dataclass(frozen=True)
class Chart:
    """Logprob error by position, in SVG coordinates."""

    points: list[Point]
    boundaries: list[float]
    tolerance: float
    ticks: list[tuple[float, str]]
    last_position: int


def _height_of(error: float | None) -> float:
    clipped = _HIGHEST if error is None else min(max(error, _LOWEST), _HIGHEST)
    return round(HEIGHT * math.log(_HIGHEST / clipped) / math.log(_HIGHEST / _LOWEST), 1)


def chart_of(case: CaseRecord) -> Chart | None:
    if not case.logprobs or not case.logprobs.by_position:
        return None
    errors, tolerance = case.logprobs.by_position, case.logprobs.tolerance
    last, block = max(max(errors), 1), int(case.resolved.get("block_size") or 16)

    def across(position: int) -> float:
        return round(WIDTH * math.sqrt(position / last), 1)  # most positions lie near the start

    return Chart(
        points=[
            Point(
                across(position),
                _height_of(error),
                error is None or error > tolerance,
                f"position {position}: {'NaN' if error is None else error}",
            )
            for position, error in sorted(errors.items())
        ],
        boundaries=[across(position) for position in range(block, last + 1, block)[:256]],
        tolerance=_height_of(tolerance),
        ticks=[(_height_of(10.0**power), f"{10.0**power:g}") for power in range(-4, 3, 2)],
        last_position=last,
    )
