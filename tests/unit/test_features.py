"""An argument that changes how KV is addressed or moved is exercised, or is a gap."""

import dataclasses

import pytest
from fakes import examined, rules

from pytest_kvguard.checks import features
from pytest_kvguard.engine.fake import FakeEngine
from pytest_kvguard.matrix import server_arguments, waivers
from pytest_kvguard.support import installation

BRIEF = {"workloads": ("one-token-prompts",)}


@pytest.mark.parametrize(
    ("engine", "name"),
    [
        ({"kv_offloading_size": 0.05}, "offloading"),
        ({"kv_transfer_config": {"kv_connector": "Any"}}, "connector"),
        ({"enable_lora": True, "max_lora_rank": 8}, "lora"),
        ({"enable_sleep_mode": True}, "sleep"),
        ({"enable_prompt_embeds": True}, "embeddings"),
        ({"decode_context_parallel_size": 2}, "context-parallel"),
        ({"attention_config": {"hisparse_config": {}}}, "host-cache"),
        ({"disable_cascade_attn": False}, "cascade-attention"),
        ({"enable_prefix_caching": True}, "prefix-caching"),
        ({"kv_compaction_ratio": 0.5}, "kv-compaction-ratio"),
    ],
)
def test_what_nothing_exercises_is_a_gap_that_can_be_waived(engine, name):
    assert examined(engine=engine, **BRIEF).coverage.gaps == [f"feature:{name}"]
    waived = examined(engine=engine, waive=waivers.parse([f"feature:{name}"]), **BRIEF).coverage
    assert (waived.gaps, f"feature:{name}" in waived.waived) == ([], True)


@pytest.mark.parametrize(("release", "gaps"), [("0.35.0", []), ("0.36.0", ["feature:lora"])])
def test_adapters_on_an_encoder_imply_the_rest_in_later_releases(monkeypatch, release, gaps):
    monkeypatch.setattr(installation, "version", lambda _library: release)
    assert examined(engine={"enable_tower_connector_lora": True}, **BRIEF).coverage.gaps == gaps


@pytest.mark.parametrize(
    "engine",
    [
        {"enable_lora": False, "kv_offloading_size": None, "kv_compaction_ratio": 0},
        {"decode_context_parallel_size": 1, "pipeline_parallel_size": 1},
        {"compilation_config": {"cudagraph_mode": "NONE"}},
        {"enable_prefix_caching": False, "prefix_caching_hash_algo": "xxhash"},
        {"kv_cache_memory_bytes": 1 << 30, "disable_hybrid_kv_cache_manager": True},
    ],
)
def test_what_is_off_or_acts_on_every_step_is_no_gap(engine):
    assert examined(engine=engine, **BRIEF).coverage.gaps == []


def test_a_feature_is_examined_once_a_workload_reaches_it():
    record = examined(engine={"enable_prefix_caching": True}, workloads=("prefix-hits",))
    assert ("feature:prefix-caching" in record.coverage.examined, record.coverage.gaps) == (True, [])


def test_geometry_alone_owes_nothing_that_takes_requests():
    assert examined(engine={"enable_prefix_caching": True}, checks=("geometry",)).coverage.gaps == []


@pytest.mark.parametrize(
    ("speculation", "drafts", "gaps"),
    [("ngram", 0, ["feature:speculation"]), ("ngram", 3, []), ("mtp", 2, ["feature:drafter-steps"])],
)
def test_a_drafter_must_draft_and_steps_of_its_own_must_be_seen(speculation, drafts, gaps):
    class Drafting(FakeEngine):
        def start(self):
            count = self.spec.speculative_config["num_speculative_tokens"]
            return dataclasses.replace(super().start(), drafter=speculation, drafts=count)

        def run(self, workload, mode):
            trace = super().run(workload, mode)
            trace.activity.drafts = drafts
            return trace

    record = examined(Drafting, speculation=speculation, **BRIEF)
    assert (rules(record), record.coverage.gaps) == ([], gaps)


def test_each_of_this_vllms_arguments_that_sounds_like_kv_has_been_judged():
    judged = {switch for feature in features.FEATURES for switch in feature.switches}
    arguments = [name for name in server_arguments._engine_types() if features._SOUNDS_LIKE_KV.search(name)]
    assert len(arguments) > 20
    assert [name for name in set(arguments) - judged if not features._NEEDS_NO_WORKLOAD.fullmatch(name)] == []
