"""Adds up one case's coverage, over all its checks and tests, and applies the waivers."""

from collections.abc import Iterable, Sequence

from pytest_kvguard.domain import coverage, subjects
from pytest_kvguard.domain.ask import Ask
from pytest_kvguard.domain.coverage import Coverage
from pytest_kvguard.domain.result import Result

FOCUSED = "left out by --kvguard-workload"


class Tally:
    """`asks` are those of the tests that share the engine, and `run_waivers` those of the command line."""

    def __init__(
        self, asks: Sequence[Ask], run_waivers: Iterable[str] = (), is_focused: bool = False
    ) -> None:
        """`is_focused`: the command line has chosen the workloads, and so left features unexercised."""
        self._asks, self._run_waivers, self._is_focused = asks, set(run_waivers), is_focused
        self._covered = Coverage()
        self._waived_gaps: dict[str, str] = {}  # these stay waived, whatever else examines them
        self._of_the_engine: set[str] = set()  # gaps that no one test brought about

    @property
    def is_narrow(self) -> bool:
        return all(ask.narrow for ask in self._asks)

    @property
    def covered(self) -> Coverage:
        states, reasons = self._covered.states(), dict(self._covered.reasons)
        for subject, reason in self._waived_gaps.items():
            if states[subject] == "examined":
                states[subject], reasons[subject] = "waived", reason
        return Coverage.of(states, reasons)

    def add(self, owed: Iterable[str], result: Result, ask: Ask | None = None) -> Coverage:
        """With no `ask` the result concerns every test, so all of them must waive its gaps."""
        found = coverage.account(owed, result)
        gaps = found.gaps
        if ask is None:
            self._of_the_engine.update(gaps)
            found = found.waiving(self._run_waivers | self._shared_waivers())
            if self.is_narrow:  # an axis stays owed: even a narrow test needs the engine that it names
                narrowed = [gap for gap in found.gaps if subjects.kind_of(gap) != "axis"]
                found = found.waiving(narrowed, "its tests narrow themselves")
        else:
            found = found.waiving(self._run_waivers | set(ask.waive))
        if self._is_focused:
            found = found.waiving([gap for gap in found.gaps if subjects.kind_of(gap) == "feature"], FOCUSED)
        self._waived_gaps |= {gap: found.reasons[gap] for gap in gaps if gap in found.waived}
        self._covered = self._covered.merged(found)
        return found

    def leave_out(self, check: str, reason: str) -> None:
        result = Result()
        result.waived(subjects.check(check), reason)
        self.add([], result)

    def leave_out_unrun_workloads(self) -> None:
        """For those that were named, where the choice of checks or tests left nothing to run them."""
        result, states = Result(), self._covered.states()
        for ask in self._asks:
            for subject in map(subjects.workload, ask.named_workloads):
                if subject not in states:
                    result.waived(subject, "no check that runs workloads was selected")
        self.add([], result)

    def waive_unfinished(self, reason: str) -> None:
        """A gap that has a reason of its own stays one."""
        unfinished = [gap for gap in self._covered.unexplained_gaps if gap not in self._of_the_engine]
        self._covered = self._covered.waiving(unfinished, reason)

    def _shared_waivers(self) -> set[str]:
        answering = [ask for ask in self._asks if not ask.narrow] or self._asks
        return set.intersection(*(set(ask.waive) for ask in answering))
