"""Fake engines that several test files use, and a way to examine one without pytest in between."""

from pytest_kvguard.domain.ask import RunSettings
from pytest_kvguard.domain.engine import Device
from pytest_kvguard.domain.findings import Finding
from pytest_kvguard.domain.history import AFTER, RUNNING, SCHEDULING, Event
from pytest_kvguard.engine.fake import FakeEngine
from pytest_kvguard.matrix.case import Case
from pytest_kvguard.session.examiner import Examiner


def started(fake=FakeEngine, /, settings=None, **table):
    """The examiner of a started engine. `table` holds the keys of a [[matrix]] table, one value each."""
    case = Case(**table)
    examiner = Examiner(case.spec, [case.ask], fake(case), settings or RunSettings())
    examiner.start()
    return examiner


def examined(fake=FakeEngine, /, settings=None, **table):
    """The record of a case whose checks have all been carried out."""
    examiner = started(fake, settings, **table)
    ask = Case(**table).ask
    for check in ask.checks:
        examiner.carry_out(check, ask)
    examiner.close()
    return examiner.record


def rules(record):
    return [finding.rule for finding in record.findings if finding.severity == "error"]


class Crashing(FakeEngine):
    def run(self, workload, mode):
        self.go_down()


class WrongLogprobs(FakeEngine):
    def reference(self, completions, dtype="float32"):
        return [[{token: -9.0} for token in done.tokens] for done in completions]


class Unseen(FakeEngine):
    """Its ledger sees no step."""

    def run(self, workload, mode):
        trace = super().run(workload, mode)
        trace.activity.checked.clear()
        return trace


class OnRealGpu(FakeEngine):
    """It captures graphs and replays them, unless the case is eager."""

    capability = (9, 0)
    captures = True
    replays = 3
    padded_steps = 1

    def start(self):
        resolved = super().start()
        self.device = Device("NVIDIA H100", virtual=False, capability=self.capability)
        for stages in self.ranks:
            stages[-1].graphs = self.captures and not self.spec.eager
        return resolved

    def run(self, workload, mode):
        trace = super().run(workload, mode)
        if self.ranks[0][-1].graphs:
            trace.activity.graph_replays = trace.activity.replayed_steps = self.replays
            trace.activity.padded_steps = min(self.padded_steps, self.replays)
        return trace


class StaleLength(FakeEngine):
    def start(self):
        resolved = super().start()
        self.ranks[0][-1].lengths[0].value += 512
        return resolved


class WrongSlot(FakeEngine):
    """Its ledger reports a bad read, in these workloads or else in all."""

    workloads = None

    def run(self, workload, mode):
        if mode != "plain" and (self.workloads is None or workload.name in self.workloads):
            facts = ("never-written",)
            self.ledger_findings.append(
                Finding(check="ledger", rule="read-holds-chain", message="A wrong slot.", facts=facts)
            )
        return super().run(workload, mode)


class HandsOutTwice(FakeEngine):
    """Block 7 goes to a second request, while the one named first holds it."""

    events = (
        Event(
            1, SCHEDULING, "allocated", "first", (7, 8), lines=("vllm/pool.py:10 take", "vllm/s.py:5 plan")
        ),
        Event(1, RUNNING, "written", "first", (7, 8), "positions 0-19", ("vllm/attention.py:3 write",)),
        Event(2, SCHEDULING, "allocated", "<b>whole</b>", (7,), lines=("vllm/pool.py:20 take_again",)),
        Event(3, AFTER, "freed", "first", (8, 7), lines=("vllm/pool.py:30 give_back",)),
    )

    def run(self, workload, mode):
        if mode != "plain" and any(request.name == "first" for request in workload.requests):
            place = {"step": 2, "request": "first", "group": 0, "block": 7, "slot": 112}
            self.ledger_findings.append(
                Finding(check="ledger", rule="write-is-exclusive", message="Two requests write.", **place)
            )
        return super().run(workload, mode)

    def history(self, finding):
        return list(self.events)
