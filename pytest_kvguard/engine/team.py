"""A case of two engines. Checks see the first, and the second's findings come with its own."""

import abc
import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from pytest_kvguard.domain.answers import Evaluation, Rows
from pytest_kvguard.domain.engine import Device, Peer, Place, Resolved, Rounding
from pytest_kvguard.domain.findings import EngineDownError, Finding
from pytest_kvguard.domain.history import Event
from pytest_kvguard.domain.schedule import Activity, Completion, Logprobs, Mode, PeerRun, Trace, Workload
from pytest_kvguard.domain.settings import Gsm8k
from pytest_kvguard.domain.snapshot import CoreState, State
from pytest_kvguard.engine import devices
from pytest_kvguard.engine.live import Answer, Call, LiveEngine
from pytest_kvguard.engine.runtime import Runtime
from pytest_kvguard.engine.seats import Seat
from pytest_kvguard.matrix.case import Case

Task = Callable[[LiveEngine], Answer]


class Member:
    """One of the engines. Its failures and findings bear its name."""

    def __init__(self, case: Case, runtime: Runtime, seat: Seat) -> None:
        self.spec, self.seat = case.spec, seat
        self.engine = LiveEngine(case, runtime, seat)

    def do(self, task: Task[Answer]) -> Answer:
        try:
            return task(self.engine)
        except EngineDownError as error:
            raise EngineDownError(error.finding.in_engine(self.seat.name)) from None

    def call(self, call: Call[Answer]) -> Answer:
        return self.do(lambda engine: engine.call(call))

    def as_peer(self, resolved: Resolved) -> Peer:
        return Peer(self.seat.name, self.spec, resolved, self.engine.stages(), self.engine.core())


class Team(abc.ABC):
    def __init__(self, case: Case, runtime: Runtime, first: Member, second: Member) -> None:
        self._case, self._runtime, self._first, self._second = case, runtime, first, second
        self._members = (first, second)
        self._resources = contextlib.ExitStack()
        self.device: Device | None = None
        self.arguments: dict[str, Any] = {}
        self.crash: Finding | None = None

    @abc.abstractmethod
    def _start_members(self) -> tuple[Resolved, Resolved]: ...

    @abc.abstractmethod
    def _run(self, workload: Workload, mode: Mode) -> Trace: ...

    @abc.abstractmethod
    def _do(self, task: Task[Answer]) -> Answer:
        """Gives the first engine's answer."""

    def start(self) -> Resolved:
        try:
            placement = self._first.engine.place()
        finally:
            self.device = self._first.engine.device
        if placement.candidates:  # all at once, or two cases could each hold half of what they need
            leased = self._resources.enter_context(self._runtime.lease(placement, self._case.spec.gpus))
            ranks = self._first.spec.ranks
            self._first.seat.gpus.update(devices.share(leased, slice(ranks)))
            self._second.seat.gpus.update(devices.share(leased, slice(ranks, None)))
        try:
            with self._noting_crash():
                first, second = self._start_members()
        finally:
            self.arguments = self._first.engine.arguments
        return dataclasses.replace(first, peers=(self._second.as_peer(second),))

    def run(self, workload: Workload, mode: Mode) -> Trace:
        with self._noting_crash():
            return self._run(workload, mode)

    def stages(self) -> list[list[State]]:
        return self._first.engine.stages()

    def core(self) -> CoreState:
        return self._first.engine.core()

    def not_covered(self) -> list[str]:
        return list(dict.fromkeys(limit for each in self._members for limit in each.engine.not_covered()))

    def take_ledger_findings(self) -> list[Finding]:
        return [
            finding.in_engine(member.seat.name)
            for member in self._members
            for finding in member.engine.take_ledger_findings()
        ]

    def history(self, finding: Finding) -> list[Event]:
        """Its blocks may have been filled from those that the other engine handed over."""
        own, other = self._by_concern(finding)
        offers = [each for each in other.engine.history(finding) if each.action == "handed over"]
        return [dataclasses.replace(each, step=0) for each in offers] + own.engine.history(finding)

    def stop_at(self, finding: Finding, step: int | None) -> None:
        self._by_concern(finding)[0].do(lambda engine: engine.stop_at(finding, step))

    def _by_concern(self, finding: Finding) -> tuple[Member, Member]:
        return (self._second, self._first) if self._second.seat.name in finding.facts else self._members

    def take_new_lines(self) -> list[str]:
        return self._ask(LiveEngine.take_new_lines)

    def prefill(self, completions: list[Completion]) -> list[Logprobs]:
        return self._ask(lambda engine: engine.prefill(completions))

    def reference(
        self, completions: list[Completion], dtype: str = "float32", rounding: Rounding | None = None
    ) -> list[Logprobs]:
        return self._first.engine.reference(completions, dtype, rounding)

    def run_function(self, place: Place, function: Callable[[Any], Any]) -> list[Any]:
        return self._ask(lambda engine: engine.run_function(place, function))

    def encode(self, text: str) -> list[int]:
        return self._ask(lambda engine: engine.encode(text))

    def begin_gsm8k(self, settings: Gsm8k, rows: Rows) -> Evaluation:
        return self._ask(lambda engine: engine.begin_gsm8k(settings, rows))

    def answer_gsm8k(self, count: int) -> Evaluation:
        return self._ask(lambda engine: engine.answer_gsm8k(count))

    def has_fault_fired(self) -> bool:
        return any(member.engine.has_fault_fired() for member in self._members)

    def close(self, keep_in: Path | None = None) -> None:
        with self._resources:
            try:
                self._first.engine.close(keep_in)
            finally:
                self._second.engine.close(keep_in and keep_in / self._second.seat.name.replace(" ", "-"))

    def _ask(self, task: Task[Answer]) -> Answer:
        with self._noting_crash():
            return self._do(task)

    @contextlib.contextmanager
    def _noting_crash(self) -> Iterator[None]:
        """Once either engine is down, so is the case."""
        if self.crash:
            raise EngineDownError(self.crash)
        try:
            yield
        except EngineDownError as error:
            self.crash = error.finding
            raise


def with_peer(trace: Trace, peer: PeerRun, mode: Mode) -> Trace:
    trace.peer = peer
    if mode == "ledger":
        trace.activity.unfollowed |= _unfollowed_in(peer.name, peer.trace.activity)
    return trace


def _unfollowed_in(name: str, activity: Activity) -> dict[int, str]:
    """The groups in which the ledger missed something of that engine's steps, and how."""
    unseen = f"{activity.unseen_tokens} tokens came out of others"
    missed = {
        group: f"the ledger saw {checked} of {activity.steps} steps, and {unseen}"
        for group, checked in (activity.checked or {0: 0}).items()
        if checked < activity.steps or activity.unseen_tokens
    }
    return {group: f"in the {name}, {reason}" for group, reason in (missed | activity.unfollowed).items()}
