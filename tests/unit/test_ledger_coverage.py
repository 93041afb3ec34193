"""From what each rank reports to the ledger's coverage."""

from types import SimpleNamespace

import pytest
import torch
from fakes import examined, started

from pytest_kvguard.domain.steps import Activity, Scheduled, Step
from pytest_kvguard.engine.fake import FakeEngine
from pytest_kvguard.inside.probe import attention_groups
from pytest_kvguard.inside.probe.calls import WorkerReport
from pytest_kvguard.inside.workers import combine

STEPS = [Step([Scheduled("a", computed, 1, 0, not computed, [1])], []) for computed in range(3)]


def report(**changes):
    """As it arrives from a worker."""
    whole = {"steps": STEPS, "checked": {0: 3}, "unfollowed": {}, "unseen_tokens": 0, "graph_replays": 0}
    return WorkerReport.model_validate_json(WorkerReport(**whole | changes).model_dump_json())


@pytest.mark.parametrize(
    ("reports", "reason"),
    [
        ([report(), report()], None),
        ([report(), report(checked={})], None),  # a pipeline stage with none of the group's layers
        ([report(checked={}), report(checked={})], "saw 0 of 3 steps"),
        ([report(), report(checked={0: 2})], "saw 2 of 3 steps"),
        ([report(steps=[], checked={0: 0}), report()], "saw 0 of 3 steps"),
        ([report(steps=[], checked={0: 0}, unseen_tokens=4)], "4 tokens came out of steps"),
        ([report(), report(unseen_tokens=1)], "1 tokens came out of steps"),
        ([report(), report(unfollowed={0: "its cache is compressed"})], "its cache is compressed"),
    ],
)
def test_a_group_is_examined_only_if_every_rank_checked_every_step(reports, reason):
    class Reporting(FakeEngine):
        def run(self, workload, mode):
            trace = super().run(workload, mode)
            if workload.name == "one-token-prompts":  # the other workload is seen in full
                trace.activity = combine(reports)[1]
            return trace

    workloads = ("decode-across-boundary", "one-token-prompts")
    coverage = examined(Reporting, checks=("ledger",), workloads=workloads).coverage
    if reason is None:
        assert (coverage.gaps, "group:0:ledger" in coverage.examined) == ([], True)
    else:
        assert "group:0:ledger" in coverage.gaps
        assert reason in coverage.reasons["group:0:ledger"]


def test_steps_cross_as_they_were_and_unseen_tokens_add_up():
    steps, activity = combine([report(unseen_tokens=2)])
    assert steps == STEPS
    assert (Activity() + activity + activity).unseen_tokens == 4


@pytest.mark.parametrize(
    ("group", "spec", "ranks", "reason"),
    [
        ({}, {}, 1, None),
        ({"kind": "SomeManager"}, {}, 1, "SomeManager, is unknown"),
        ({}, {"compress_ratio": 4}, 1, "compressed"),
        ({"index": 1}, {}, 1, "no metadata builder for its layer lone"),
        ({}, {}, 2, "a prefill that is split between ranks"),
    ],
)
def test_a_group_that_cannot_be_followed_says_why(monkeypatch, group, spec, ranks, reason):
    state = started().examination.built.snapshot
    state.groups = [state.groups[0].model_copy(update=group)]
    attention = SimpleNamespace(
        layer_names=["layer"], kv_cache_spec=SimpleNamespace(**spec), backend=None, metadata_builders=[None]
    )
    kv_groups = [SimpleNamespace(layer_names=["layer"]), SimpleNamespace(layer_names=["lone"])]
    worker = SimpleNamespace(
        model_runner=SimpleNamespace(
            get_model=torch.nn.Module,
            attn_groups=[[attention], []],
            kv_cache_config=SimpleNamespace(kv_cache_groups=kv_groups),
        ),
        vllm_config=SimpleNamespace(
            speculative_config=None,
            parallel_config=SimpleNamespace(prefill_context_parallel_size=ranks),
            compilation_config=SimpleNamespace(static_forward_context={"layer": None, "lone": None}),
        ),
    )
    monkeypatch.setattr(attention_groups.builder_sizes, "backend_name", str)
    monkeypatch.setattr(attention_groups, "SlotBytes", lambda *_arguments: None)
    survey = attention_groups.survey(worker, state)
    if reason is None:
        assert (len(survey.followed), survey.unfollowed) == (1, {})
    else:
        assert survey.followed == []
        assert reason in survey.unfollowed[state.groups[0].index]
