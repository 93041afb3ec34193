"""What the GPU suites hold and cost, checked without a GPU."""

import bisect
import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest
from fakes import OnRealGpu, started
from scipy import stats

from pytest_kvguard.accuracy.gate import Gate
from pytest_kvguard.checks import general_runs
from pytest_kvguard.domain.answers import Answer
from pytest_kvguard.domain.findings import Finding
from pytest_kvguard.domain.result import Result
from pytest_kvguard.engine.fake import FakeEngine
from pytest_kvguard.matrix import suite
from pytest_kvguard.matrix.expand import expand
from pytest_kvguard.models import families, store

ROOT = Path(__file__).parents[2]
GATED_BACKENDS = {"h100": "FLASHMLA", "b200": "FLASHINFER_MLA"}
GPU_SUITES = ["h100", "b200", "h100-quick", "b200-quick"]
each_gpu = pytest.mark.parametrize("gpu", GATED_BACKENDS)


def cases_of(name):
    return expand(suite.load(name).tables)


def backends(cases):
    return {case.backend for case in cases} - {"auto"}


def large_pools(cases):
    return [case for case in cases if "kv_cache_memory_bytes" in case.engine]


@pytest.fixture(scope="module")
def cost():
    spec = importlib.util.spec_from_file_location("cost", ROOT / "benchmarks/cost.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@each_gpu
def test_a_quick_suite_is_under_thirty_minutes_with_cold_caches(gpu, cost):
    cases = cases_of(f"{gpu}-quick")
    assert cost.suite_seconds(cases, cold=False) < cost.suite_seconds(cases, cold=True) < 30 * 60
    assert {(case.gpu, case.tensor_parallel) for case in cases} == {(gpu, 1)}


def test_pull_request_names_every_virtual_backend_and_runs_each_shape_of_step_under_graphs():
    cases = cases_of("pull-request")
    virtual = [case for gpu in GATED_BACKENDS for case in cases_of(gpu) if not case.needs_real_gpu]
    assert backends(case for case in cases if case.required) >= backends(virtual)
    guards = {case.id for case in cases_of(str(ROOT / "suites/parts/guards.toml"))}
    for case in cases:
        assert bool(case.required) != (case.id in guards), case.id
        assert case.ask.has_default_workloads or case.ask.has_shapes, case.id
        assert not any([case.eager, case.token_budget, case.waive]), case.id


def test_pull_request_runs_all_workloads_on_each_kind_of_cache_and_nightly_on_each_of_its_cases():
    def kinds(cases):
        for case in cases:
            model = families.TINY[case.model]
            yield model.has_latent_cache, model.has_state, model.has_chunks, model.is_sparse
            yield model.has_latent_cache, "fp8" if case.kv_cache_dtype == "fp8" else None
            yield model.has_latent_cache, case.engine.get("decode_context_parallel_size")

    cases = [case for case in cases_of("pull-request") if case.scale == "small" and case.required]
    whole = [case for case in cases if case.ask.has_default_workloads]
    assert set(kinds(whole)) == set(kinds(cases))
    assert {case.speculation for case in whole} == {case.speculation for case in cases}
    at_night = {case.id for case in cases_of("nightly") if case.ask.has_default_workloads}
    assert at_night >= {case.id for case in cases}


@pytest.mark.parametrize("name", ["pull-request", "h100", "b200", "nightly"])
def test_each_family_and_each_kind_of_quantised_cache_runs_on_the_virtual_gpu(name):
    cases = [case for case in cases_of(name) if case.required and not case.needs_real_gpu]
    assert {case.model for case in cases} == set(families.TINY)
    quantised = {(case.kv_cache_dtype, families.TINY[case.model].has_latent_cache) for case in cases}
    assert quantised >= {("fp8", False), ("fp8", True), ("int8_per_token_head", False)}


@pytest.mark.parametrize("other", ["smoke", "nightly"])
def test_pull_request_can_be_included_beside_another_suite(other, tmp_path):
    (tmp_path / "both.toml").write_text(f'include = ["pull-request", "{other}"]')
    both = {case.id for case in cases_of(str(tmp_path / "both.toml")) if case.ask.has_default_workloads}
    assert both >= {case.id for case in cases_of(other) if case.ask.has_default_workloads}


def test_the_docs_hold_the_cost_scripts_table():
    script = subprocess.run(
        [sys.executable, ROOT / "benchmarks/cost.py"], capture_output=True, text=True, check=True
    )
    assert "`b200-quick`" in script.stdout
    assert script.stdout in (ROOT / "docs/ci.md").read_text(), "paste in what benchmarks/cost.py prints"


@each_gpu
def test_a_quick_suite_has_every_backend_graphs_fp8_and_a_large_pool(gpu):
    cases = cases_of(f"{gpu}-quick")
    compared = [case for case in cases if {"geometry", "ledger", "logprobs"} <= set(case.checks)]
    assert backends(compared) == backends(cases_of(gpu))
    required = [case for case in compared if case.required]
    assert required == compared
    assert {case.model for case in required if not case.eager} == {
        name for name, model in families.TINY.items() if not model.is_twin
    }
    assert {case.model for case in required if case.kv_cache_dtype == "fp8"} == {"tiny-gqa", "tiny-mla"}
    assert large_pools(required)


@each_gpu
def test_a_quick_suite_gates_deepseek_v2_lite_on_gsm8k(gpu):
    (case,) = [case for case in cases_of(f"{gpu}-quick") if "gsm8k" in case.checks]
    assert (case.model, case.backend) == ("deepseek-ai/DeepSeek-V2-Lite-Chat", GATED_BACKENDS[gpu])
    assert (case.block_size, case.eager, case.required) == (None, False, "on-real-gpu")
    assert [(score.score, score.questions) for score in case.gsm8k.published] == [
        (0.671, case.gsm8k.questions)
    ]


@pytest.mark.parametrize("name", GPU_SUITES)
def test_a_case_is_required_only_where_it_can_run(name):
    real_only = [case for case in cases_of(name) if case.needs_real_gpu]
    assert real_only
    assert [case.id for case in real_only if case.required is True] == []


@each_gpu
def test_each_backend_gets_a_pool_that_overflows_32_bits(gpu):
    cases = large_pools(cases_of(gpu))
    assert sorted(case.backend for case in cases) == sorted(backends(cases_of(gpu)))
    for case in cases + large_pools(cases_of(f"{gpu}-quick")):
        config, pool = families.TINY[case.model].config, case.engine["kv_cache_memory_bytes"]
        elements = pool / config["num_hidden_layers"] / 2
        if "index_head_dim" in config:  # the indexer's fp8 keys and their scale share the pool
            latent_bytes = 2 * (config["kv_lora_rank"] + config["qk_rope_head_dim"])
            elements *= latent_bytes / (latent_bytes + config["index_head_dim"] + 4)
        assert elements > 1.05 * 2**31, case.id
        assert pool <= 12 << 30
        assert case.needs_real_gpu
        assert not case.is_fitted


@each_gpu
def test_trained_models_keep_each_backend_at_each_length(gpu):
    trained = [case for case in cases_of(gpu) if case.model not in families.TINY and "ledger" in case.checks]
    dense = backends(
        case for case in cases_of(gpu) if case.required is True and case.model != "tiny-sparse-mla"
    )
    for backend in dense:
        own = [case for case in trained if case.backend == backend]
        assert sorted((case.length_kind, "gsm8k" in case.checks) for case in own) == [
            *[("autofit", True)] * 2,
            ("full", False),
            *[("reduced", True)] * 2,
        ]


def ways_to_size(case):
    """What of the case bears on its workloads, with each block size that vLLM may pick for it."""
    model = families.describe(case.model)
    engine = case.engine if model.is_small else {"max_num_batched_tokens": 512, **case.engine}
    picks = [16, 32, 64, 128] if model.has_latent_cache or not model.is_generated else [16]
    for block_size in [case.block_size] if case.block_size else picks:
        yield {
            "model": case.model,
            "backend": case.backend,
            "block_size": block_size,
            "length": case.length,
            "speculation": case.speculation,
            "engine": engine,
        }


@pytest.mark.parametrize("name", ["smoke", "nightly", "h100-quick", "b200-quick"])
def test_no_workload_is_a_gap_in_a_shipped_suite(name, monkeypatch, tmp_path):
    monkeypatch.setattr(store, "folder", lambda _model: tmp_path)
    monkeypatch.setattr(store, "served_folder", lambda *_: tmp_path)
    cases = [case for case in cases_of(name) if {"ledger", "logprobs"} & set(case.checks)]
    assert cases
    seen = set()
    for case in cases:
        assert not case.waive
        for table in ways_to_size(case):
            key = repr((table, case.needs_real_gpu, case.workloads, case.token_budget))
            if key in seen:
                continue
            seen.add(key)
            examination = started(OnRealGpu if case.needs_real_gpu else FakeEngine, **table).examination
            result = Result()
            assert general_runs.workloads(examination, case.ask, result)
            gaps = {subject: skip.reason for subject, skip in result.skipped.items() if skip.state == "gap"}
            assert gaps == {}, (case.id, table)


def test_the_known_failure_of_an_e5m2_query_fits_flashinfers_own_words():
    words = "The dtype of q torch.float8_e4m3fn does not match the q_data_type torch.float8_e5m2 specified in"
    (case,) = [c for c in cases_of("h100") if (c.backend, c.kv_cache_dtype) == ("FLASHINFER", "fp8_e5m2")]
    crash = Finding(check="engine", rule="no-crash", message=words)
    assert any(bug.explains(crash) for bug in case.known_failures)


def chance_of_red(gate, accuracy):
    """At the last look, for questions that are each answered rightly with that chance."""
    count = gate.settings.questions

    def passes(hits):
        answers = [Answer("", "", "", True, index < hits, index < hits) for index in range(count)]
        return not any(verdict.failed for verdict in gate.verdicts(answers))

    return stats.binom.cdf(bisect.bisect_left(range(count + 1), True, key=passes) - 1, count, accuracy)


@pytest.mark.parametrize("name", GPU_SUITES)
def test_the_gsm8k_gates_catch_a_halved_score_and_spare_a_healthy_one(name):
    settings = [case.gsm8k for case in cases_of(name) if "gsm8k" in case.checks]
    assert settings
    false_alarms = 0
    for shared in {each.model_dump_json(): each for each in settings}.values():
        gate, score = Gate(shared, cases=len(settings)), shared.published[0].score
        gate.require_power()
        assert chance_of_red(gate, score / 2) > 0.9
        false_alarms += settings.count(shared) * chance_of_red(gate, score)
    assert false_alarms < 0.01
