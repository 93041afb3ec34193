"""What a case covered: each subject is examined, inapplicable, waived or a gap."""

from collections.abc import Collection, Iterable
from typing import Literal

from pydantic import BaseModel

from pytest_kvguard.domain import subjects
from pytest_kvguard.domain.result import Result

State = Literal["gaps", "examined", "waived", "inapplicable"]
# Where two checks differ on a subject, the first of these stands.
_STATES: tuple[State, ...] = ("gaps", "examined", "waived", "inapplicable")
_PLURALS = {"workload": "workloads", "group": "groups", "axis": "axes", "feature": "features"}
_UNEXPLAINED = "nothing compared it"


class Coverage(BaseModel):
    examined: list[str] = []
    waived: list[str] = []
    gaps: list[str] = []
    inapplicable: list[str] = []
    reasons: dict[str, str] = {}  # for each subject that was not examined

    @classmethod
    def of(cls, states: dict[str, State], reasons: dict[str, str]) -> "Coverage":
        lists: dict[str, list[str]] = {state: [] for state in _STATES}
        for subject, state in states.items():
            lists[state].append(subject)
        kept = {subject: reason for subject, reason in reasons.items() if states[subject] != "examined"}
        return cls(**lists, reasons=kept)

    def states(self) -> dict[str, State]:
        return {subject: state for state in _STATES for subject in getattr(self, state)}

    @property
    def unexplained_gaps(self) -> list[str]:
        return [gap for gap in self.gaps if self.reasons.get(gap, _UNEXPLAINED) == _UNEXPLAINED]

    @property
    def summary(self) -> str:
        """Such as "11 of 12 workloads, 2 of 2 groups". A group counts if each check of it does."""
        missed = {subjects.whole(subject) for subject in self.waived + self.gaps}
        owed = missed | {subjects.whole(subject) for subject in self.examined}
        parts = []
        for kind, plural in _PLURALS.items():
            own = {subject for subject in owed if subjects.kind_of(subject) == kind}
            if own:
                parts.append(f"{len(own - missed)} of {len(own)} {plural}")
        return ", ".join(parts)

    def merged(self, other: "Coverage") -> "Coverage":
        states, reasons = self.states(), dict(self.reasons)
        for subject, state in other.states().items():
            if subject not in states or _STATES.index(state) < _STATES.index(states[subject]):
                states[subject], reasons[subject] = state, other.reasons.get(subject, "")
        return Coverage.of(states, reasons)

    def waiving(self, waivers: Collection[str], note: str = "waived by name") -> "Coverage":
        states, reasons = self.states(), dict(self.reasons)
        for subject in self.gaps:
            if subject in waivers or subjects.whole(subject) in waivers:
                states[subject] = "waived"
                reasons[subject] = f"{reasons.get(subject, _UNEXPLAINED)} ({note})"
        return Coverage.of(states, reasons)

    def describe_gaps(self) -> str:
        lines = [f"  {subject}: {self.reasons.get(subject, _UNEXPLAINED)}" for subject in self.gaps]
        return "\n".join(
            [
                "This case would pass without these having been examined:",
                *lines,
                f"To accept that, pass --kvguard-waive {','.join(self.gaps)}, or list them under `waive` "
                "in the suite or the marker.",
            ]
        )


def account(owed: Iterable[str], result: Result) -> Coverage:
    """A subject that is owed, and of which the result says nothing, is a gap."""
    states: dict[str, State] = {}
    reasons = {subject: skip.reason for subject, skip in result.skipped.items()}
    for subject in [*owed, *result.examined, *result.skipped]:
        skip = result.skipped.get(subject)
        if skip and skip.state == "gap":
            states[subject] = "gaps"
        elif result.examined[subject] > 0:
            states[subject] = "examined"
        elif skip:
            states[subject] = "waived" if skip.state == "waived" else "inapplicable"
        else:
            states[subject], reasons[subject] = "gaps", _UNEXPLAINED
    return Coverage.of(states, reasons)
