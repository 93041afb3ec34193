"""Twins, hybrids and quantised caches on real engines."""

import json
from pathlib import Path

import pytest

from pytest_kvguard.engine import launch
from pytest_kvguard.matrix import suite
from pytest_kvguard.matrix.expand import expand
from pytest_kvguard.models import families

# Of no model that exists: it has experts and code of its own, and is quantised throughout.
LARGE = {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "auto_map": {"AutoConfig": "own_code.Config"},
    "hidden_size": 6144,
    "head_dim": 128,
    "num_attention_heads": 96,
    "num_key_value_heads": 8,
    "num_hidden_layers": 70,
    "num_experts": 160,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2560,
    "max_position_embeddings": 262_144,
    "vocab_size": 151_936,
    "torch_dtype": "bfloat16",
    "quantization_config": {"quant_method": "compressed-tensors", "kv_cache_scheme": {"num_bits": 8}},
}
BRIEF = 'gpu = "h100"\nlength = "autofit"\nworkloads = ["decode-across-boundary", "prefix-hits"]\n'


def folder_with(pytester, name, config):
    folder = pytester.mkdir(name)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "own_code.py").write_text(f"open({str(pytester.path / 'code-ran')!r}, 'w')")
    return f'[[matrix]]\nmodel = "twin:./{name}"\n{BRIEF}'


def test_a_config_alone_gives_a_twin_or_the_reason_why_not(kvguard, pytester):
    configs = {
        "large": LARGE,
        "encoder": {"model_type": "t5", "architectures": ["T5ForConditionalGeneration"]},
        "mistyped": LARGE | {"hidden_size": "wide"},
        "own-code": LARGE | {"model_type": "unheard_of", "architectures": ["UnheardOf"]},
    }
    pytester.makefile(".toml", suite="".join(folder_with(pytester, *each) for each in configs.items()))
    ran = kvguard("--kvguard-suite=suite.toml")
    large, encoder, mistyped, own_code = ran.cases.values()
    assert (large["outcome"], large["resolved"]["kv_cache_dtype"]) == ("passed", "fp8"), ran.text
    assert large["metrics"]["noise"] < large["logprobs"]["tolerance"] < large["metrics"]["lost_write_signal"]
    assert large["shrunk"]["num_hidden_layers"] == "70 to 2"
    assert "head_dim" not in large["shrunk"]
    for report in (ran.text, *((ran.folder / f"report.{kind}").read_text() for kind in ("md", "html"))):
        assert "70 to 2" in report
    for case, reason in (
        (encoder, "encoder-decoder"),
        (mistyped, "hidden_size"),
        (own_code, "trust_remote_code"),
    ):
        assert case["outcome"] == "error", case["reason"]
        assert reason in case["reason"]
    assert "Traceback" not in ran.text
    assert not (pytester.path / "code-ran").exists()


@pytest.mark.slow
def test_pull_requests_families_and_quantised_caches_pass_on_their_gpu_paths(kvguard, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=":")
    monkeypatch.setenv("KVGUARD_KERNELS", "launch_log:register")
    cases = expand(suite.load("pull-request").tables)
    chosen = [case for case in cases if families.TINY[case.model].is_twin or case.kv_cache_dtype != "auto"]
    chosen = [case for case in chosen if case.spec.ranks == 1 and "data_parallel_size" not in case.engine]
    chosen = [case for case in chosen if not launch.compiles(case.spec) and not case.engine]
    chosen = [case for case in chosen if case.scale == "small"]
    chosen = [case for case in chosen if case.model != "tiny-many-heads"]  # it alone takes two minutes
    # The first of each model and cache. The whole suite is a pipeline's job.
    chosen = {(case.model, case.kv_cache_dtype): case for case in reversed(chosen)}.values()
    ran = kvguard("--kvguard-suite=pull-request", *(f"--kvguard-case={case.id}" for case in chosen))
    assert (ran.status, len(ran.cases)) == (0, len(chosen)), ran.text
    for case in ran.cases.values():
        assert (case["outcome"], case["coverage"]["waived"]) == ("passed", []), case["id"]
        assert {"workload:prefix-hits", "workload:preemption"} <= {*case["coverage"]["examined"]}, case["id"]
        assert case["logprobs"]["tolerance"] < case["metrics"]["lost_write_signal"], case["id"]
    for model in ("tiny-gdn", "tiny-mamba2"):
        log = (ran.folder / f"cases/h100-{model}-FLASH_ATTN-bsauto-autofit/engine.log").read_text()
        assert "launched get_aligned_state_indices_multi_group_kernel" in log


def test_a_standing_bug_is_a_known_failure_in_a_case_that_does_not_name_it(kvguard, pytester):
    table = 'model = "tiny-chunked"\ngpu = "b200"\nworkloads = "one-token-prompts"\neager = true'
    pytester.makefile(".toml", suite=f"[[matrix]]\n{table}")
    ran = kvguard("--kvguard-suite=suite.toml")
    (case,) = ran.cases.values()
    assert (ran.status, case["outcome"]) == (0, "known-failure"), ran.text
    assert "49980" in case["reason"]


def test_dry_schedules_of_a_chunked_model_raise_no_alarm(kvguard, pytester):
    table = 'model = "tiny-chunked"\nchecks = "fuzz"\nfuzz = { engines = 1, seconds = 4 }\neager = true'
    pytester.makefile(".toml", suite=f'[[matrix]]\ngpu = "h100"\n{table}')
    ran = kvguard("--kvguard-suite=suite.toml")
    (case,) = ran.cases.values()
    assert (case["outcome"], case["findings"]) == ("passed", []), ran.text
    assert case["metrics"]["fuzz_schedules"] > 1
