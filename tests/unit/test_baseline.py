"""Storing a GSM8K baseline, and what it may later be compared with."""

import hashlib
import json
from pathlib import Path

import pytest

from pytest_kvguard.accuracy import baseline
from pytest_kvguard.accuracy.baseline import Protocol
from pytest_kvguard.domain.answers import Answer, Evaluation
from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.domain.settings import Gsm8k
from pytest_kvguard.matrix.case import Case

PROTOCOL = Protocol(
    model="m",
    model_hash="c",
    dtype="bfloat16",
    kv_cache_dtype="auto",
    shots=5,
    max_new_tokens=256,
    add_bos_token=None,
    stop=["Q:"],
)


@pytest.fixture
def stored(tmp_path):
    path = tmp_path / PROTOCOL.file_name
    answers = [Answer(f"q{i}", f"h{i}", f"now {i}", i < 2, i < 1, i < 1) for i in range(3)]
    path.write_text(baseline.render(PROTOCOL, Evaluation(answers, [], []), "here"))
    return path


def test_a_baseline_round_trips_and_serves_a_shorter_run(stored):
    stored.write_bytes(b"\xef\xbb\xbf" + stored.read_bytes().replace(b"\n", b"\r\n"))
    assert [result.result for result in baseline.load(stored, PROTOCOL, ["h0", "h1", "h2"], "")] == [
        "correct",
        "wrong",
        "unanswered",
    ]
    assert len(baseline.load(stored, PROTOCOL, ["h0"], "")) == 1


@pytest.mark.parametrize(
    ("protocol", "hashes", "message"),
    [
        ({"max_new_tokens": 9}, ["h0"], "max_new_tokens is 256"),
        ({}, ["h0", "other"], "prompts differ"),
        ({}, ["h0"] * 4, "3 questions, not 4"),
    ],
)
def test_a_mismatched_baseline_gives_the_command_to_record_one(stored, protocol, hashes, message):
    with pytest.raises(SetupError, match=f"(?s){message}.*pytest --record"):
        baseline.load(stored, PROTOCOL.model_copy(update=protocol), hashes, "pytest --record")


@pytest.mark.parametrize("content", [None, "{", '{"schema": 9}'])
def test_a_missing_or_damaged_baseline_does_too(stored, content):
    stored.unlink() if content is None else stored.write_text(content)
    with pytest.raises(SetupError, match="pytest --record"):
        baseline.load(stored, PROTOCOL, [], "pytest --record")


@pytest.mark.parametrize("text_hashes", [["48067666a764", "32a12cfcf472"], ["48067666a764", "other"], []])
def test_a_released_baseline_gates_only_the_token_ids_that_it_was_recorded_on(text_hashes):
    path = Path(__file__).parents[1] / "formats/baseline-1.json"
    protocol = Protocol(**json.loads(path.read_text())["protocol"])
    assert protocol.file_name == "gsm8k-SmolLM2-135M-Instruct-2shot.json"
    arguments = (path, protocol, ["ids0", "ids1"], "pytest --record", text_hashes)
    if "32a12cfcf472" in text_hashes:
        assert [result.result for result in baseline.load(*arguments)] == ["wrong", "wrong"]
    else:
        with pytest.raises(SetupError, match=r"(?s)prompts differ.*pytest --record"):
            baseline.load(*arguments)


def test_a_new_baseline_notices_other_token_ids_under_the_same_text(stored):
    assert baseline.load(stored, PROTOCOL, ["h0"], "", text_hashes=["text"])
    with pytest.raises(SetupError, match="prompts differ"):
        baseline.load(stored, PROTOCOL, ["other"], "", text_hashes=["h0"])


@pytest.mark.parametrize("weights", ["model.safetensors", "pytorch_model.bin"])
def test_a_baseline_is_bound_to_the_weights_in_any_format(tmp_path, weights):
    def protocol_of(content):
        (tmp_path / weights).write_bytes(content)
        return baseline.Protocol.of(Case().spec, Gsm8k(), tmp_path, "float16", [])

    (tmp_path / "config.json").write_bytes(b"{}")
    stored, protocol = tmp_path / "baseline.json", protocol_of(b"first")
    stored.write_text(baseline.render(protocol, Evaluation([], [], []), "here"))
    assert baseline.load(stored, protocol, [], "record") == []
    with pytest.raises(SetupError, match="model_hash"):
        baseline.load(stored, protocol_of(b"tuned"), [], "record")

    hashed = b"{}first" if weights.endswith("safetensors") else b"{}"
    released = {**protocol.model_dump(), "model_hash": hashlib.sha256(hashed).hexdigest()[:12]}
    stored.write_text(json.dumps({"schema": 1, "protocol": released, "recorded_on": "", "questions": []}))
    assert baseline.load(stored, protocol, [], "record") == []
