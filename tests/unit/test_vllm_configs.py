"""vLLM's own GSM8K configs as suites: samples made up here, and the real ones where its source is at hand."""

import collections
import os
import re
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.domain.settings import Gsm8k
from pytest_kvguard.engine import launch
from pytest_kvguard.matrix import server_arguments, suite
from pytest_kvguard.matrix.expand import expand

SOURCE = os.environ.get("KVGUARD_TEST_VLLM_SOURCE")
needs_source = pytest.mark.skipif(not SOURCE, reason="KVGUARD_TEST_VLLM_SOURCE is unset")
DOCS = " ".join((Path(__file__).parents[2] / "docs/accuracy.md").read_text().split())
LM_EVAL = {
    "model_name": "owner/model",
    "tasks": [{"name": "gsm8k", "metrics": [{"name": "exact_match,strict-match", "value": 0.5}]}],
}
GSM8K_EVAL = {"model_name": "owner/model", "accuracy_threshold": 0.5}


def cases_of(path, **overrides):
    return expand(suite.load(str(path)).tables, overrides)


@pytest.fixture
def load(tmp_path):
    def load(base, name="config.yaml", **keys):
        (tmp_path / name).write_text(yaml.safe_dump(base | keys))
        (case,) = cases_of(tmp_path / name)
        return case

    return load


def test_released_ids_stay(load):
    assert load(LM_EVAL).id == "local-model-auto-bsauto-reduced4096-eager"
    assert load(LM_EVAL, trust_remote_code=True).id == "local-model-auto-bsauto-reduced4096-eager-dc7590"


def test_an_lm_eval_config_brings_its_template_overrides_and_generation_settings(load):
    case = load(
        LM_EVAL,
        apply_chat_template=True,
        fewshot_as_multiturn=True,
        hf_overrides={"text_config": {"window": None}},
        tokenizer_mode="hf",
        required_gpu_arch=["gfx950"],
        gen_kwargs="temperature=0.5,max_gen_toks=99,until=<END>,repetition_penalty=1.1",
    )
    assert case.engine == {
        "hf_overrides": {"text_config": {"window": None}},
        "tokenizer_mode": "hf",
        "max_num_batched_tokens": None,
    }
    assert case.reference == "cold-prefill"
    settings = case.gsm8k
    assert (settings.apply_chat_template, settings.fewshot_as_multiturn) == (True, True)
    assert (settings.max_new_tokens, settings.stop) == (99, ("<END>",))
    assert settings.penalties == {"repetition_penalty": 1.1}
    assert len(settings.published) == 1  # without do_sample, the task is greedy at any temperature
    assert "gfx950" in settings.unlike_source[0]


def test_scores_that_lm_eval_sampled_are_not_gated_on(load):
    settings = load(LM_EVAL, gen_kwargs={"do_sample": True, "temperature": 0.5}).gsm8k
    assert settings.published == ()
    assert "sampling" in settings.unlike_source[0]


def test_the_other_harness_s_defaults(load):
    case = load(GSM8K_EVAL)
    assert (case.gpu, case.length, case.eager, case.required) == ("local", "full", False, True)
    assert case.checks == ("geometry", "ledger", "logprobs", "gsm8k")
    assert case.gsm8k == Gsm8k(harness="vllm", min_accuracy=0.5 - 0.08)
    assert launch.launch(case, Path("model"), False).arguments["max_num_batched_tokens"] is None


def test_server_arguments_become_axes_and_engine_arguments(load):
    case = load(
        GSM8K_EVAL,
        tolerance=0.25,
        env={"A": "1"},
        server_args="--enforce-eager --max-model-len 8k -tp 2 --kv-cache-dtype=fp8 --block_size 32 --port 1 "
        "-ac.backend TRITON_ATTN -ac.use_prefill_query_quantization=true --no-enable-prefix-caching",
    )
    assert case.id.startswith("local-model-TRITON_ATTN-bs32-reduced8000-tp2-fp8-eager-")
    assert case.engine == {
        "attention_config": {"use_prefill_query_quantization": True},
        "enable_prefix_caching": False,
        "max_num_batched_tokens": None,
        "served_model_name": "owner/model",
    }
    assert (case.env, case.gsm8k.min_accuracy) == ({"A": "1"}, 0.25)


@pytest.mark.parametrize(
    ("keys", "difference", "is_gated"),
    [
        ({"temperature": 0.7}, "sampling", False),
        ({"temperature": None}, "sampling", False),
        ({"server_args": "--revision 123"}, "revision 123", False),
        ({"server_args": "--reasoning-parser x", "use_chat_completions": True}, "reasoning_parser", False),
        ({"server_args": "--chat-template x", "use_chat_completions": True}, "chat_template", False),
        ({"server_args": "--reasoning-parser x --chat-template x"}, None, True),
        ({"min_acceptance_length": 2}, "min_acceptance_length", True),
        ({"expect_prefix_cache_hits": False}, "expect_prefix_cache_hits", True),
        ({"startup_rpc_checks": ["a"], "server_args": "--worker-extension-cls tests.B"}, "tests.B", True),
        ({"server_args": "--max-model-len auto"}, "not fitted", True),
    ],
)
def test_what_cannot_be_repeated_is_said(load, keys, difference, is_gated):
    settings = load(GSM8K_EVAL, **keys).gsm8k
    assert difference in " ".join(settings.unlike_source) if difference else not settings.unlike_source
    assert (settings.min_accuracy is not None) == is_gated


@pytest.mark.parametrize(
    ("server_args", "is_followed"),
    [
        ("-dcp 1", True),
        ("-dcp 2", True),
        ("--kv-transfer-config.kv_connector X", True),
        ("--prefill-context-parallel-size 2", False),
    ],
)
def test_the_ledger_is_off_where_it_would_raise_false_alarms(load, server_args, is_followed):
    case = load(GSM8K_EVAL, server_args=server_args)
    assert ("ledger" in case.checks) == case.gsm8k.ledger == (not case.gsm8k.unlike_source) == is_followed


@pytest.mark.parametrize(
    ("base", "keys", "message"),
    [
        (GSM8K_EVAL, {"server_args": "--max-model-lenght 9"}, "did you mean --max-model-len"),
        (GSM8K_EVAL, {"server_args": "--config more.yaml"}, "--config is not an engine argument"),
        (GSM8K_EVAL, {"server_args": "--block-size"}, "--block-size: it takes one value"),
        (GSM8K_EVAL, {"server_args": "--block-size big"}, "whole number"),
        (GSM8K_EVAL, {"server_args": "--enforce-eager false"}, "takes no value"),
        (GSM8K_EVAL, {"server_args": "-ac flash"}, "JSON object"),
        (GSM8K_EVAL, {"server_args": "-sc '{"}, "No closing quotation"),
        (GSM8K_EVAL, {"server_args": "serve"}, "follows no flag"),
        (GSM8K_EVAL, {"server_args": "--kv-cache-dtype fp7"}, "unknown value 'fp7'"),
        (GSM8K_EVAL, {"min_speed": 1}, "unknown key 'min_speed'"),
        (GSM8K_EVAL, {"accuracy_threshold": 54}, "accuracy_threshold"),
        (LM_EVAL, {"gen_kwargs": "n=4"}, "'n' of gen_kwargs"),
        (LM_EVAL, {"tasks": [{"name": "chartqa"}], "other": 1}, "the task 'chartqa'"),
        ({}, {"model_name": "owner/model"}, "either tasks or accuracy_threshold"),
        ({}, {"model": "owner/model", "block-size": 32}, "`vllm serve` goes to --kvguard-serve"),
    ],
)
def test_a_bad_config_names_the_cause(load, base, keys, message):
    with pytest.raises(SetupError, match=message):
        load(base, **keys)


FLAGS = st.sampled_from(["-cc", "-cc.a", "-cc.a.b+", "-O", "--seed", "--dtype="])
VALUES = st.sampled_from(["1", "1k", "x", "[1]", "{", "'", ""])
PAIRS = st.lists(st.tuples(FLAGS, VALUES), max_size=3).map(lambda pairs: sum(pairs, ()))


@given(PAIRS | st.lists(FLAGS | VALUES, max_size=6))
def test_any_command_line_is_read_or_refused(words):
    try:
        arguments = server_arguments.parse(" ".join(words))
    except ValueError:
        return
    assert bool(arguments) == any(words)


def test_a_dotted_argument_is_read_as_a_table():
    assert server_arguments.parse("-cc.a.b 1 --seed 2") == {"compilation_config": {"a": {"b": 1}}, "seed": 2}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"harness": "vllm"}, "harness is 'lm-eval', not 'vllm'"),
        ({"apply_chat_template": True}, "apply_chat_template is False"),
        ({"answer_prefix": " So"}, 'only for harness = "vllm"'),
        ({"harness": "vllm", "add_bos_token": False}, 'only for harness = "lm-eval"'),
        ({"fewshot_as_multiturn": True}, "needs apply_chat_template"),
    ],
)
def test_a_score_is_never_gated_under_other_prompts(settings, message):
    published = {"score": 0.5, "questions": 100, "shots": 5, "floor": 0.4, "source": "CI"}
    with pytest.raises(ValueError, match=message):
        Gsm8k(**settings, published=[published])


def test_lists(load, tmp_path):
    first = load(GSM8K_EVAL, "a.yaml")
    second = load(GSM8K_EVAL, "b.yaml", model_name="rival/model")
    for name, text in {
        "list.txt": "\ufeff# both\r\na.yaml\r\n\r\n b.yaml\r\na.yaml",
        "list.yaml": "common: [a.yaml]\ncuda: [b.yaml]\ncdna4: [absent.yaml]",
    }.items():
        (tmp_path / name).write_text(text)
        assert cases_of(tmp_path / name) == [first, second]
    for text, message in {"absent.yaml": "does not exist", "# none": "lists no config"}.items():
        (tmp_path / "list.txt").write_text(text)
        with pytest.raises(SetupError, match=message):
            cases_of(tmp_path / "list.txt")
    (tmp_path / "suite.txt").write_text("[[matrix]]")
    assert len(cases_of(tmp_path / "suite.txt")) == 1


def test_the_tensor_parallel_option_reaches_a_config(kvguard, pytester):
    pytester.makefile(".yaml", config=yaml.safe_dump(GSM8K_EVAL))
    options = ["--kvguard-suite=config.yaml", "--kvguard-gpu=h100", "--kvguard-tensor-parallel=4"]
    assert "h100-model-auto-bsauto-full-tp4-" in kvguard(*options, "--collect-only", "-q", report=None).text


def load_all(folder, is_list=False):
    loaded, refused = {}, {}
    for path in Path(SOURCE, folder).rglob("*.*"):
        if is_list == (path.suffix == ".txt" or path.name.startswith("models-")):
            try:
                loaded[path] = cases_of(path)
            except SetupError as error:
                refused[path] = str(error)
    return loaded, refused


@needs_source
def test_every_gsm8k_config_of_the_lm_eval_harness_loads():
    loaded, refused = load_all(".buildkite/lm-eval-harness/configs")
    assert f"{len(loaded)} of {len(loaded) + len(refused)} load" in DOCS
    tasks = collections.Counter(re.search(r"the task '(\w+)'", message)[1] for message in refused.values())
    assert tasks == {"chartqa": 2, "mmlu_pro": 2}
    for path, (case,) in loaded.items():
        (task,) = yaml.safe_load(path.read_text())["tasks"]
        assert [each.score for each in case.gsm8k.published] == [each["value"] for each in task["metrics"]]
    lists, refused = load_all(".buildkite/lm-eval-harness/configs", is_list=True)
    assert lists
    assert all("the task" in message for message in refused.values())


@needs_source
def test_every_config_of_the_other_harness_loads():
    loaded, refused = load_all("tests/evals/gsm8k/configs")
    assert f"{len(loaded)} of {len(loaded) + len(refused)} load" in DOCS
    assert all("commented out" in message for message in refused.values())
    cases = [case for (case,) in loaded.values()]
    counts = {
        "Data parallelism": [case for case in cases if "data_parallel_size" in case.engine],
        "Prefill context parallelism": [
            case for case in cases if "prefill_context_parallel_size" in case.engine
        ],
        "A threshold earned another way": [case for case in cases if case.gsm8k.min_accuracy is None],
        "Gates besides accuracy": [case for case in cases if "not checked" in str(case.gsm8k.unlike_source)],
    }
    for row, matching in counts.items():
        assert f"| {row} | {len(matching)} |" in DOCS
    lists, refused = load_all("tests/evals/gsm8k/configs", is_list=True)
    assert lists
    assert refused == {}
