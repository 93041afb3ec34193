"""What a case with graphs must reach, on an engine that gives set answers."""

import pytest
import torch
from fakes import OnRealGpu, examined, rules

from pytest_kvguard.engine.fake import FakeEngine
from pytest_kvguard.inside.probe import graphs
from pytest_kvguard.matrix import waivers

BRIEF = {"workloads": ("one-token-prompts",)}


@pytest.mark.parametrize(
    ("behaviour", "table", "broken"),
    [
        ({"replays": 0}, {}, ["graph-replayed"]),
        ({}, {}, []),
        ({"captures": False}, {}, ["eager-as-asked"]),
        ({"captures": False}, {"engine": {"compilation_config": {"cudagraph_mode": "NONE"}}}, []),
        ({}, {"eager": True}, []),
        ({"captures": False, "capability": None}, {}, []),
    ],
)
def test_graphs_that_are_due_must_be_replayed(behaviour, table, broken):
    record = examined(type("Engine", (OnRealGpu,), behaviour), **BRIEF, **table)
    assert (rules(record), record.coverage.gaps) == (broken, [])


def test_the_virtual_gpu_owes_graphs_too():
    class TurnsThemOff(FakeEngine):
        def start(self):
            resolved = super().start()
            self.ranks[0][-1].graphs = False
            return resolved

    assert rules(examined(TurnsThemOff, **BRIEF)) == ["eager-as-asked"]
    assert rules(examined(TurnsThemOff, **BRIEF, eager=True)) == []


class NeverPads(OnRealGpu):
    padded_steps = 0


def test_a_case_that_never_pads_has_a_gap_that_can_be_waived():
    assert examined(NeverPads, **BRIEF).coverage.gaps == ["feature:graph-padding"]
    assert examined(NeverPads, waive=waivers.parse(["feature:graph-padding"]), **BRIEF).coverage.gaps == []


@pytest.mark.parametrize(
    ("table", "gaps"),
    [
        ({}, ["feature:graph-padding"]),
        ({"engine": {"compilation_config": {"cudagraph_mode": "FULL"}}}, ["feature:graph-padding"]),
        ({"engine": {"compilation_config": {"cudagraph_mode": "PIECEWISE"}}}, []),
    ],
)
def test_a_plain_case_owes_a_whole_graph_unless_it_asks_for_pieces(table, gaps):
    class CapturesOnlyPieces(OnRealGpu):
        def run(self, workload, mode):
            trace = super().run(workload, mode)
            trace.activity.has_only_pieces = True
            return trace

    assert examined(CapturesOnlyPieces, **table, **BRIEF).coverage.gaps == gaps


def test_pieces_alone_leave_a_gap_where_whole_graphs_were_captured():
    class OnlyPieces(OnRealGpu):
        def run(self, workload, mode):
            trace = super().run(workload, mode)
            trace.activity.replayed_steps = trace.activity.padded_steps = 0
            return trace

    record = examined(OnlyPieces, engine={"max_num_seqs": 1}, **BRIEF)
    assert (rules(record), record.coverage.gaps) == ([], ["feature:graph-padding"])


@pytest.mark.parametrize(
    "table", [{"engine": {"max_num_seqs": 1}}, {"block_size": 1024, "length": "autofit"}]
)
def test_padding_is_not_owed_where_no_batch_could_need_it(table):
    coverage = examined(NeverPads, **table, **BRIEF).coverage
    assert (coverage.gaps, "feature:graph-padding" in coverage.inapplicable) == ([], True)


@pytest.mark.parametrize(("pads_in", "last"), [("draining-batch", 2), ("one-token-prompts", 1)])
def test_a_workload_is_added_only_if_the_others_did_not_pad(pads_in, last):
    ran = []

    class PadsOnce(OnRealGpu):
        def run(self, workload, mode):
            ran.append(workload.name)
            self.padded_steps = int(workload.name == pads_in)
            return super().run(workload, mode)

    coverage = examined(PadsOnce, checks=("ledger",), **BRIEF).coverage
    assert (coverage.gaps, "feature:graph-padding" in coverage.examined) == ([], True)
    assert ran == ["one-token-prompts", "draining-batch"][:last]


def test_a_replay_is_seen_through_a_method_bound_at_capture(monkeypatch):
    class Graph:
        def capture_end(self):
            pass

        def replay(self):
            return "replayed"

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    seen, graph = [], Graph()
    followed = graphs.Graphs(seen.append, lambda _replay: None)
    segment = graph.replay
    assert (segment(), segment(), followed.replays) == ("replayed", "replayed", 2)
    assert seen == [graphs.Replay(graph, None)] * 2
