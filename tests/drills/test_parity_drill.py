"""kvguard asks and scores GSM8K, and reads server arguments, as the originals do. parity.py runs both."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from pytest_kvguard.engine import launch
from pytest_kvguard.models import store

BOS = 1


@pytest.fixture(scope="module")
def results(gsm8k_data, tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("parity"), store.folder("HuggingFaceTB/SmolLM2-135M-Instruct")
    run = subprocess.run(
        [sys.executable, Path(__file__).with_name("parity.py"), model, gsm8k_data, "results.json"],
        cwd=folder,
        env={**os.environ, **launch.PRIVATE, "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert run.returncode == 0, run.stderr[-4000:]
    return json.loads((folder / "results.json").read_text())


def test_token_ids_sampling_and_scores_equal_those_of_lm_evals_vllm_model(results):
    assert len(results["lm-eval"]) == 13
    for name, result in results["lm-eval"].items():
        assert result["ours"] == result["theirs"], name
    strict, flexible = results["lm-eval"]["plain-None"]["ours"]["scores"]
    assert 0 < strict < flexible < 1
    assert results["silent end of text"] == "</s>"


@pytest.mark.parametrize(
    ("name", "count"),
    [("plain-True", 1), ("plain-False", 0), ("plain-None", 0), ("chat-True", 1), ("retemplated-True", 1)],
)
def test_a_bos_token_is_added_when_asked_for_and_never_twice(results, name, count):
    for tokens, _ in results["lm-eval"][name]["ours"]["asked"]:
        assert tokens[:count] == [BOS] * count
        assert tokens[count] != BOS


def test_hashes_follow_token_ids_and_old_ones_stand_only_for_the_same_ids(results):
    added, unset = results["lm-eval"]["plain-True"], results["lm-eval"]["plain-None"]
    assert not set(added["prompt_hashes"]) & set(unset["prompt_hashes"])
    assert added["text_hashes"] == []  # schema 1 was recorded with no BOS, whatever it asked for
    assert len(unset["text_hashes"]) == len(unset["prompt_hashes"])


@pytest.mark.skipif("KVGUARD_TEST_VLLM_SOURCE" not in os.environ, reason="it needs vLLM's source")
def test_prompts_stops_and_scores_equal_those_of_vllms_own_harness(results):
    assert len(results["vllm"]) == 2
    for result in results["vllm"]:
        assert result["ours"] == result["theirs"]
        assert all(0 < score < 1 for score in result["ours"]["scores"])


def test_server_arguments_are_read_as_vllm_reads_them(results):
    assert results["arguments"] == {
        "differences": [],
        "passed over, though the engine's": ["served_model_name"],  # kvguard gives the model's own name
        "passed over, though unknown": [],
        "unknown cache dtypes": ["auto"],
    }
