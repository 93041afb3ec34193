"""A reset, a pause and a sleep with requests in flight."""

import dataclasses
from pathlib import Path

import pytest
from fakes import examined, rules, started

from pytest_kvguard import Request, Workload
from pytest_kvguard.checks import events, interruptions
from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.domain.schedule import Completion, Scheduled, Sizes, Step, Trace
from pytest_kvguard.engine.fake import FakeEngine
from pytest_kvguard.engine.fake.scheduler import Scheduler
from pytest_kvguard.fuzz import finds
from pytest_kvguard.workloads import demands, general

SLEEP = {"enable_sleep_mode": True}
SIZES = Sizes(16, 16, 200, 64, 8, 32, 512)


class NeverPauses(Scheduler):
    def interrupt(self, kind):
        if kind == "pause":
            self._step()
        super().interrupt(kind)


class SleepsOnItsBlocks(Scheduler):
    def interrupt(self, kind):
        super().interrupt("pause" if kind == "sleep" else kind)


class RestartsFromItsCache(Scheduler):
    def interrupt(self, kind):
        cached = dict(self._cached)
        super().interrupt(kind)
        self._cached = cached


class KeepsIdlePrefixes(Scheduler):
    def interrupt(self, kind):
        idle = {prefix: block for prefix, block in self._cached.items() if block in self.free}
        super().interrupt(kind)
        self._cached |= idle


class KeepsTheLastRequestsBlocks(Scheduler):
    def interrupt(self, kind):
        last = {prefix: block for prefix, block in self._cached.items() if block in self._running[-1].blocks}
        super().interrupt(kind)
        self._cached |= last


class EndsFirst(Scheduler):
    def _run_wave(self, workload, number):
        return super()._run_wave(Workload(workload.name, workload.requests), number)


@pytest.mark.parametrize(
    ("scheduler_class", "expected"),
    [
        (Scheduler, []),
        (NeverPauses, ["pause-holds"]),
        (SleepsOnItsBlocks, ["no-hit-after-reset"]),
        (RestartsFromItsCache, ["no-hit-after-reset"]),
        (KeepsIdlePrefixes, ["no-hit-after-reset"]),
        (KeepsTheLastRequestsBlocks, ["no-hit-after-reset"]),
        (EndsFirst, ["event-happened"]),
    ],
)
def test_an_engine_that_can_sleep_is_interrupted_and_judged(scheduler_class, expected):
    record = examined(type("Engine", (FakeEngine,), {"scheduler_class": scheduler_class}), engine=SLEEP)
    assert sorted(set(rules(record))) == expected
    assert "workload:interruptions" in record.coverage.examined


@pytest.mark.parametrize(("outputs", "expected"), [(9, []), (2, ["event-happened"])])
def test_ones_own_interruption_must_meet_a_request(outputs, expected):
    request = Request(name="a", prompt=[3, 4], max_tokens=outputs)
    run = started().examination.run(Workload("mine", [request], interruptions={0: ("reset", 3)}))
    assert [finding.rule for finding in run.findings] == expected


@pytest.mark.parametrize(("preempted_in", "seen"), [(1, False), (2, True)])
def test_a_restart_is_no_preemption(preempted_in, seen):
    share = Scheduled("a", 0, 4, 0, True, [1])
    steps = [Step([share], ["a"] if number == preempted_in else []) for number in range(3)]
    trace = Trace([Completion("a", [3] * 4)], steps, 9, interrupted={0: (1, 1)})
    workload = Workload("mine", [Request(name="a", prompt=[3] * 4)], interruptions={0: ("reset", 1)})
    assert ("preemption" in events.observed(trace, SIZES, workload)) is seen


@pytest.mark.parametrize(("opening", "broken"), [(3, []), (4, ["no-hit-after-reset"])])
def test_a_request_may_hit_what_is_computed_again_in_its_own_step(opening, broken):
    """Older releases list a new request ahead of a resumed one that was scheduled first."""
    completions = [Completion("old", [3] * 20), Completion("new", [opening] * 20)]
    old, new = Scheduled("old", 0, 20, 0, True, [1, 2]), Scheduled("new", 16, 4, 0, True, [1, 3])
    trace = Trace(completions, [Step([old], []), Step([new, old], ["old"])], 9, interrupted={0: (1, 1)})
    workload = Workload("mine", [], interruptions={0: ("reset", 1)})
    assert [lapse.rule for lapse in interruptions.lapses(workload, trace)] == broken


@pytest.mark.parametrize("name", ["interruptions", "sleep", "weight-reload", "prefix-hits"])
def test_a_workload_that_is_cut_short_loses_its_later_upkeep(name):
    sizes = dataclasses.replace(SIZES, features=frozenset({"sleep"}))
    whole = general.build(name, sizes, 0)
    assert whole.up_to(whole.waves[-1]) == whole
    for wave in whole.waves:
        demands.require_possible(whole.up_to(wave), sizes)


def test_a_connector_rules_it_out_unless_the_case_names_it():
    engine = SLEEP | {"kv_offloading_size": 1}
    assert "workload:interruptions" in examined(engine=engine).coverage.inapplicable
    named = examined(engine=engine, workloads=("default", "interruptions")).coverage
    assert named.gaps == ["workload:interruptions"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"interruptions": {0: ("nap", 1)}}, "a reset, a pause or a sleep"),
        ({"interruptions": {0: ("pause", 0)}}, "a step of 1 or more"),
        ({"interruptions": {0: ("sleep", 1)}}, "enable_sleep_mode"),
        ({"interruptions": {0: ("reset", 1)}, "pool_blocks": 4}, "no stream or pool_blocks"),
    ],
)
def test_an_impossible_interruption_is_not_blamed_on_vllm(fields, message):
    workload = Workload("mine", [Request(name="a", prompt=[3, 4])], **fields)
    with pytest.raises(SetupError, match=message):
        demands.require_valid(workload, SIZES, events.EVENTS)


def test_only_a_wave_that_exists_can_be_interrupted():
    workload = Workload("mine", [Request(name="a", prompt=[3, 4])], interruptions={3: ("reset", 1)})
    with pytest.raises(SetupError, match="no wave 3 to interrupt"):
        demands.require_possible(workload, SIZES)


def test_a_find_keeps_its_interruptions(tmp_path):
    sample = finds.load(Path(__file__).parents[1] / "formats" / "find-1-interrupted.json")
    workload = sample.workload("found")
    assert workload.interruptions == {0: ("reset", 2)}
    finds.Find(finding="", **finds.fields(sample.case, workload)).write(tmp_path / "again.json")
    assert finds.load(tmp_path / "again.json").workload("found") == workload
