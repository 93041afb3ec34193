from pathlib import Path

import pytest

from pytest_kvguard.domain.errors import NotRunError, SetupError
from pytest_kvguard.engine import launch, limits
from pytest_kvguard.inside import limits as inside_limits
from pytest_kvguard.matrix.case import Case
from pytest_kvguard.support import installation

STEP_LIMIT = "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS"


def arguments(capability=None, virtual=False, **axes):
    return launch.launch(Case(**axes).spec, Path("model"), virtual, capability).arguments


@pytest.mark.parametrize(
    ("axes", "dtype"),
    [
        ({"gpu": "b200", "model": "tiny-mla", "backend": "FLASHINFER_MLA"}, "bfloat16"),
        ({"gpu": "b200", "model": "tiny-mla"}, "bfloat16"),
        ({"gpu": "10.3", "model": "tiny-mla"}, "bfloat16"),
        ({"gpu": "local", "model": "tiny-mla", "capability": (10, 3)}, "bfloat16"),
        ({"kv_cache_dtype": "fp8"}, "bfloat16"),
        ({"model": "tiny-mla", "kv_cache_dtype": "fp8_e4m3"}, "bfloat16"),
        ({"kv_cache_dtype": "fp8", "engine": {"dtype": "float16"}}, "float16"),
        ({"gpu": "b200", "model": "tiny-mla", "backend": "CUTLASS_MLA"}, None),
        ({"gpu": "local", "model": "tiny-mla", "capability": (9, 0)}, None),
        ({"gpu": "b200"}, None),
        ({"kv_cache_dtype": "float16"}, None),
        ({"model": "owner/trained", "kv_cache_dtype": "fp8"}, None),
    ],
)
def test_a_tiny_model_runs_in_bf16_just_where_its_kernels_need_it(axes, dtype):
    assert arguments(**axes).get("dtype") == dtype


@pytest.mark.parametrize(
    ("axes", "sizes"),
    [
        ({}, [1, 4, 8, 32, 128]),
        ({"length": "reduced:200"}, [1, 4, 8, 32]),
        ({"engine": {"max_num_batched_tokens": 16}}, [1, 4, 8]),
        ({"engine": {"compilation_config": {"max_cudagraph_capture_size": 16}}}, None),
        ({"eager": True}, None),
        ({"virtual": True}, [1, 4, 8, 32, 128]),
        ({"model": "owner/trained", "virtual": True}, [1, 4, 8, 16, 32, 64]),
        ({"model": "owner/trained"}, None),
        ({"speculation": "mtp", "length": "reduced:300"}, [1, 4, 8, 30, 32]),
        ({"speculation": "ngram", "length": "reduced:300"}, [1, 4, 8, 32]),
        ({"speculation": "mtp"}, [1, 4, 8, 32, 128]),
        ({"engine": {"max_num_batched_tokens": -1}}, []),
    ],
)
def test_a_tiny_models_graphs_reach_a_whole_step_unless_the_case_sizes_them(axes, sizes):
    assert arguments(**axes).get("compilation_config", {}).get("cudagraph_capture_sizes") == sizes


@pytest.mark.parametrize(
    ("axes", "step_tokens", "requests"),
    [
        ({"length": "reduced:200"}, 32, 8),
        ({"length": "reduced:200", "engine": {"enable_chunked_prefill": False}}, 200, 8),
        ({"length": "autofit:256", "engine": {"enable_chunked_prefill": False}}, 2048, 8),
        ({"length": "reduced:200", "engine": {"max_num_seqs": 64}}, 64, 64),
        ({"engine": {"max_num_batched_tokens": 4}}, 4, 4),
    ],
)
def test_kvguards_own_defaults_give_way_to_what_the_case_sets(axes, step_tokens, requests):
    given = arguments(**axes)
    assert (given["max_num_batched_tokens"], given["max_num_seqs"]) == (step_tokens, requests)


def test_states_at_an_interval_are_not_run_on_a_release_without_them(monkeypatch):
    hybrid, windowed = (
        Case(model=model, engine={"prefix_cache_retention_interval": 128}).spec
        for model in ("tiny-mamba2", "tiny-sliding")
    )
    monkeypatch.setattr(installation, "is_before", lambda release: release == "0.36")
    limits.require_offered(hybrid)
    monkeypatch.setattr(installation, "is_before", lambda _release: False)
    limits.require_offered(windowed)
    with pytest.raises(NotRunError, match="keeps no states"):
        limits.require_offered(hybrid)


def test_only_an_older_release_is_excused_a_newer_setting(monkeypatch, tmp_path):
    (tmp_path / "engine").mkdir()
    (tmp_path / "engine/arg_utils.py").write_text("class EngineArgs:\n    prefix_match_unit: int = 0\n")
    monkeypatch.setattr(installation, "vllm_folder", lambda: tmp_path)
    monkeypatch.setattr(installation, "backends", lambda: None)
    deeper, fixed = {"async_scheduling_depth": 3}, {"enable_extensible_kv_cache": False}

    limits.require_offered(Case(engine=deeper).spec)  # so that vLLM's own refusal is red
    assert fixed.keys() <= arguments(engine=fixed).keys()

    monkeypatch.setattr(installation, "is_before", lambda release: release == "0.35")
    limits.require_offered(Case(engine={"prefix_match_unit": 16, "mistyped": 1, **fixed}).spec)
    assert fixed.keys().isdisjoint(arguments(engine=fixed))
    for engine in (deeper, {"enable_extensible_kv_cache": True}):
        with pytest.raises(NotRunError, match=f"no setting {next(iter(engine))}"):
            limits.require_offered(Case(engine=engine).spec)


def test_what_kvguard_cannot_run_is_its_own_error():
    limits.require_startable(Case(engine={"data_parallel_size": 1, "pipeline_parallel_size": 2}).spec)
    with pytest.raises(SetupError, match="data_parallel_size is 4"):
        limits.require_startable(Case(engine={"data_parallel_size": 4}).spec)

    refusal = ValueError("an image is larger than max_num_batched_tokens")
    inside_limits.explain_small_steps({"max_num_batched_tokens": None}, refusal)
    inside_limits.explain_small_steps({"max_num_batched_tokens": 512}, ValueError("something else"))
    with pytest.raises(SetupError, match="steps of 512 tokens"):
        inside_limits.explain_small_steps({"max_num_batched_tokens": 512}, refusal)

    inside_limits.require_left_to_right(type("Config", (), {"is_diffusion": False}))
    with pytest.raises(SetupError, match="diffusion"):
        inside_limits.require_left_to_right(type("Config", (), {"is_diffusion": True}))


@pytest.mark.parametrize(("env", "seconds"), [({}, "86400"), ({STEP_LIMIT: "7"}, "7")])
def test_vllms_limit_on_a_step_is_lifted_unless_the_case_sets_one(env, seconds):
    variables = launch.environment(Case(env=env).spec, Path("case"), True, None, None)
    assert variables[STEP_LIMIT] == seconds
