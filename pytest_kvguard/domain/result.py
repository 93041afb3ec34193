"""What a check gives back: what it found, and what it looked at."""

import collections
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from pydantic import BaseModel

from pytest_kvguard.domain.findings import Finding


class Skip(NamedTuple):
    """Why a subject was not examined."""

    state: Literal["gap", "waived", "inapplicable"]
    reason: str


class LogprobErrors(BaseModel):
    reference: str
    tolerance: float
    by_position: dict[int, float | None] = {}  # the worst over all requests; None is NaN or missing

    def add(self, tolerance: float, errors: Iterable[tuple[int, float | None]]) -> None:
        self.tolerance = max(self.tolerance, tolerance)
        for position, error in errors:
            before = self.by_position.get(position, 0.0)
            if before is None or error is None or not math.isfinite(error):
                self.by_position[position] = None
            else:
                self.by_position[position] = round(max(before, error), 4)


@dataclass
class Result:
    """A check fills one in as it goes, so that what it had found survives whatever stops it."""

    findings: list[Finding] = field(default_factory=list)
    examined: collections.Counter[str] = field(default_factory=collections.Counter)
    skipped: dict[str, Skip] = field(default_factory=dict)
    compared: set[tuple[str, str]] = field(default_factory=set)  # each rule, with each place that it judged
    notes: list[str] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)
    logprobs: LogprobErrors | None = None
    files: dict[str, str] = field(default_factory=dict)  # by path; written only if the whole case passes

    def saw(self, subject: str, comparisons: int = 1) -> None:
        """Call it where the comparison is made. No comparisons leave the subject unexamined."""
        if comparisons > 0:
            self.examined[subject] += comparisons

    def gap(self, subject: str, reason: str) -> None:
        """Some of the subject went unexamined, however much of the rest was seen."""
        self.skip(subject, Skip("gap", reason))

    def inapplicable(self, subject: str, reason: str) -> None:
        """Only where what was asked rules the subject out. What the engine reports is no such reason."""
        self.skip(subject, Skip("inapplicable", reason))

    def waived(self, subject: str, reason: str) -> None:
        """A limit that the user or kvguard set, such as a token budget."""
        self.skip(subject, Skip("waived", reason))

    def skip(self, subject: str, skip: Skip) -> None:
        earlier = self.skipped.get(subject)
        if earlier is None or earlier.state != "gap":
            self.skipped[subject] = skip
