"""Twins, chunked-local attention and quantised caches on real engines."""

import json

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


def test_a_twin_with_several_kv_heads_can_split_its_context(kvguard, pytester):
    dense = LARGE | {
        "model_type": "qwen3",
        "architectures": ["Qwen3ForCausalLM"],
        "quantization_config": None,
    }
    ranks = "tensor_parallel = 4\neager = true\nengine = { decode_context_parallel_size = 2 }"
    suite = pytester.makefile(".toml", folder_with(pytester, "dense", dense) + ranks)
    ran = kvguard(f"--kvguard-suite={suite}")
    (case,) = ran.cases.values()
    assert (case["outcome"], case["shrunk"]["num_attention_heads"]) == ("passed", "96 to 8"), ran.text
    assert "feature:context-parallel" in case["coverage"]["examined"]


def test_a_standing_bug_is_a_known_failure_in_a_case_that_does_not_name_it(kvguard, pytester):
    table = 'model = "tiny-chunked"\ngpu = "b200"\nworkloads = "one-token-prompts"\neager = true'
    pytester.makefile(".toml", suite=f"[[matrix]]\n{table}")
    ran = kvguard("--kvguard-suite=suite.toml")
    (case,) = ran.cases.values()
    assert (ran.status, case["outcome"]) == (0, "known-failure"), ran.text
    assert "49980" in case["reason"]


def test_dry_schedules_of_a_chunked_model_raise_no_alarm(kvguard, pytester):
    fuzz = "fuzz = { engines = 1, seconds = 0.001, min_schedules = 12 }"
    table = f'model = "tiny-chunked"\nchecks = "fuzz"\n{fuzz}\neager = true'
    pytester.makefile(".toml", suite=f'[[matrix]]\ngpu = "h100"\n{table}')
    ran = kvguard("--kvguard-suite=suite.toml")
    (case,) = ran.cases.values()
    assert (case["outcome"], case["findings"]) == ("passed", []), ran.text
    assert case["metrics"]["fuzz_schedules"] == 12
