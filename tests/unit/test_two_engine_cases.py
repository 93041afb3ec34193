"""What a case of two engines asks of a machine, and how the traces of both are judged."""

import dataclasses
from types import SimpleNamespace

import pytest
from fakes import started
from machines import Card
from pydantic import ValidationError

from pytest_kvguard.checks import events, hits, sizing
from pytest_kvguard.doctor import startable
from pytest_kvguard.domain.ask import RunSettings
from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.domain.schedule import Completion, PeerRun, Request, Sizes, Trace, Workload
from pytest_kvguard.domain.steps import Activity, Ending, Scheduled, Step
from pytest_kvguard.engine import devices, limits, team
from pytest_kvguard.engine.choice import engine_for
from pytest_kvguard.engine.live import LiveEngine
from pytest_kvguard.engine.runtime import Runtime
from pytest_kvguard.matrix import expand
from pytest_kvguard.matrix.case import Case
from pytest_kvguard.matrix.suite import MatrixTable
from pytest_kvguard.support import installation

NIXL = {"kv_transfer_config": {"kv_connector": "NixlConnector", "kv_role": "kv_both"}}
REPLICAS = {"model": "tiny-mla-experts", "engine": {"data_parallel_size": 2}}
SIZES = Sizes(16, 16, 512, 32, 8, 128, 512)
PROMPT = list(range(3, 43))
WORKLOAD = Workload(
    "one", [Request(name="a", prompt=PROMPT, max_tokens=1, handed_over=True, min_load=32)], ["hand-over"]
)


def trace(computed=0, loaded=0, **ending):
    share = Scheduled("a", computed, len(PROMPT) - computed, 0, True, [1], loaded)
    done = Completion("a", PROMPT, [7], finished=True)
    return Trace([done], [Step([share], [])], 50, ending=Ending(**ending))


def found(decoder, prefiller):
    decoder.peer = PeerRun("prefiller", WORKLOAD.for_prefiller(), prefiller)
    findings = events.check(WORKLOAD, decoder, SIZES) + hits.check(WORKLOAD, decoder, SIZES)
    return [(finding.rule, *finding.facts) for finding in findings]


@pytest.mark.parametrize(
    ("decoder", "prefiller", "expected"),
    [
        (trace(39, 39), trace(), []),
        (trace(), trace(), [("event-happened",), ("stored-prefix-loads",)]),
        (trace(39, 39, failed_loads=["a"]), trace(), [("hand-over-succeeds",)]),
        (trace(39, 39), trace(pool_fault="3 blocks are held"), [("blocks-return-to-pool", "prefiller")]),
        (trace(39, 39), trace(16), [("no-hit-on-other-prefix", "prefiller")]),
        (trace(39, 35), trace(), [("no-hit-on-other-prefix",)]),
    ],
)
def test_a_hand_over_must_load_and_both_engines_answer_for_their_pools(decoder, prefiller, expected):
    assert found(decoder, prefiller) == expected


@pytest.mark.parametrize(("checked", "unseen", "lost"), [(3, 0, []), (2, 0, [0]), (3, 1, [0])])
def test_what_the_ledger_missed_in_the_other_engine_is_not_vouched_for(checked, unseen, lost):
    other = trace()
    other.activity = Activity(steps=3, unseen_tokens=unseen)
    other.activity.checked[0] = checked
    joined = team.with_peer(trace(), PeerRun("prefiller", WORKLOAD, other), "ledger")
    assert list(joined.activity.unfollowed) == lost


@pytest.mark.parametrize(
    ("connector", "prefiller", "has_peer"),
    [
        ({"kv_connector": "NixlConnector", "kv_role": "kv_producer"}, None, True),
        ({"kv_connector": "Mine", "kv_connector_module_path": "m", "kv_role": "kv_consumer"}, None, True),
        ({"kv_connector": "Mine", "kv_connector_module_path": "m", "kv_role": "kv_both"}, None, False),
        ({"kv_connector": "Mine", "kv_connector_module_path": "m", "kv_role": "kv_both"}, {}, True),
        ({"kv_connector": "OffloadingConnector", "kv_role": "kv_both"}, None, False),
    ],
)
def test_which_connectors_get_a_prefiller(connector, prefiller, has_peer):
    assert Case(engine={"kv_transfer_config": connector}, prefiller=prefiller).spec.hands_over == has_peer


def test_a_prefillers_own_axes_are_in_the_id_and_others_are_refused():
    (case,) = expand.expand([MatrixTable(engine=NIXL, prefiller={"tensor_parallel": 2, "block_size": "16"})])
    plain, _, digest = Case(engine=NIXL).id.rpartition("-")
    assert case.id == f"{plain}-from-bs16-tp2-{digest}"
    with pytest.raises(ValidationError, match="not model"):
        MatrixTable(engine=NIXL, prefiller={"model": "tiny-mla"})
    with pytest.raises(ValidationError, match="needs a connector"):
        MatrixTable(prefiller={})


@pytest.mark.parametrize(
    ("case", "count"),
    [
        (Case(engine={"pipeline_parallel_size": 2}), 2),
        (Case(engine=NIXL, prefiller={"tensor_parallel": 2}), 3),
        (Case(tensor_parallel=2, **REPLICAS), 4),
    ],
)
def test_a_case_goes_to_real_gpus_only_if_there_is_one_for_each_rank(machine, case, count):
    machine.has(*[Card(identity=letter * 8) for letter in "abcd"])
    present = devices.visible_gpus()
    assert devices.place(case, "auto", present[: count - 1]).virtual
    assert not devices.place(case, "auto", present[:count]).virtual


def test_both_engines_are_leased_gpus_of_their_own_until_the_case_is_closed(machine, monkeypatch, tmp_path):
    machine.has(*[Card(identity=letter * 8) for letter in "abc"])
    seats = []

    def start(engine):
        seats.append(engine._seat)
        if len(seats) == 2:
            raise SetupError("far enough")

    monkeypatch.setattr(LiveEngine, "start", start)
    monkeypatch.setattr(limits, "has_nixl", lambda: True)
    case = Case(engine=NIXL, prefiller={"tensor_parallel": 2})
    engine = engine_for(case, Runtime(tmp_path, RunSettings(device="real")))
    with pytest.raises(SetupError, match="far enough"):
        engine.start()
    assert [seat.gpus["CUDA_VISIBLE_DEVICES"] for seat in seats] == ["0", "1,2"]
    present = tuple(devices.visible_gpus())
    with pytest.raises(SetupError, match="holds the lease"), devices.lease(present, 1, lock_seconds=0):
        pass
    engine.close()
    with devices.lease(present, 3, lock_seconds=0) as leased:
        assert len(leased) == 3


def test_without_nixl_the_doctor_and_the_case_both_name_the_extra(monkeypatch, tmp_path):
    case = Case(engine=NIXL)
    placed = [(each, devices.place(each, "virtual", [])) for each in (case, Case())]
    monkeypatch.setattr(limits, "has_nixl", lambda: True)
    assert [need.state for need in startable.connectors(placed)] == ["ok"]
    monkeypatch.setattr(limits, "has_nixl", lambda: False)
    assert [need.state for need in startable.connectors(placed)] == ["partial"]
    assert list(startable.connectors(placed[1:])) == []
    with pytest.raises(SetupError, match="its extra `nixl`"):
        engine_for(case, Runtime(tmp_path, RunSettings(device="virtual"))).start()


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model": "tiny-gqa"}, "dense"),
        ({"core": "separate"}, "shared"),
        ({"engine": {"data_parallel_size": 4}}, "2 replicas"),
        ({"engine": {"data_parallel_size": 2, **NIXL}}, "not both"),
    ],
)
def test_replicas_that_kvguard_cannot_step_are_its_own_error(changes, reason):
    limits.require_startable(Case(**REPLICAS).spec)
    with pytest.raises(SetupError, match=reason):
        limits.require_startable(Case(**REPLICAS | changes).spec)


@pytest.mark.parametrize(("gibibytes", "is_doubted"), [(1, False), (1e-6, True)])
def test_a_store_that_is_too_small_does_not_blame_vllm_for_a_missed_load(gibibytes, is_doubted):
    examination = started(engine={"kv_offloading_size": gibibytes}).examination
    workload = dataclasses.replace(WORKLOAD, events=["load"])
    doubt = sizing.doubt(examination.spec, examination.model, examination.built, workload)
    assert ("too small" in (doubt or "")) == is_doubted


@pytest.mark.parametrize(("extra", "is_doubted"), [({}, False), ({"blocks_per_chunk": 2}, True)])
def test_nor_does_a_store_of_longer_chunks(extra, is_doubted):
    connector = {
        "kv_connector": "OffloadingConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": extra,
    }
    examination = started(engine={"kv_offloading_size": 1, "kv_transfer_config": connector}).examination
    workload = dataclasses.replace(WORKLOAD, events=["failed-load"])
    doubt = sizing.doubt(examination.spec, examination.model, examination.built, workload)
    assert ("chunks of several" in (doubt or "")) == is_doubted


@pytest.mark.parametrize(
    ("groups", "can_report", "is_doubted"), [(2, False, True), (2, True, False), (1, False, False)]
)
def test_nor_does_a_load_that_kvguard_cannot_fail(monkeypatch, groups, can_report, is_doubted):
    assert installation.fails_loads_by_request()
    monkeypatch.setattr(installation, "fails_loads_by_request", lambda: can_report)
    examination = started(engine={"kv_offloading_size": 1}).examination
    snapshot = examination.built.snapshot
    built = SimpleNamespace(
        snapshot=SimpleNamespace(ranks=snapshot.ranks, groups=[*snapshot.groups] * groups)
    )
    workload = dataclasses.replace(WORKLOAD, events=["failed-load"])
    doubt = sizing.doubt(examination.spec, examination.model, built, workload)
    assert ("several KV groups" in (doubt or "")) == is_doubted
