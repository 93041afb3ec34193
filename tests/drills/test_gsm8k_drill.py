import json

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SUITE = f"""
[[matrix]]
model = "{MODEL}"
backend = "FLASH_ATTN"
block_size = 32
length = "reduced"
engine = {{ compilation_config = {{ cudagraph_capture_sizes = [8] }} }}
checks = ["geometry", "logprobs", "gsm8k"]
workloads = "decode-across-boundary"
reference = "cold-prefill"
gsm8k = {{ questions = 6, shots = 2, max_new_tokens = 52, min_answer_rate = 0.1 }}
"""


def test_a_baseline_is_recorded_from_a_clean_case_and_garbage_fails(kvguard, pytester, gsm8k_data):
    pytester.makefile(".toml", suite=SUITE)
    options = ["--kvguard-suite=suite.toml", f"--kvguard-gsm8k-data={gsm8k_data}"]
    healthy, too_short = kvguard(
        *options, "--kvguard-update-baselines", "--kvguard-length=reduced,reduced:100", "-n2"
    ).cases.values()
    assert (healthy["outcome"], healthy["logprobs"]["reference"]) == ("passed", "cold prefill")
    assert too_short["outcome"] == "error"
    assert "prompts are never cut" in too_short["reason"]
    (stored,) = (pytester.path / "kvguard-baselines").iterdir()
    assert len(json.loads(stored.read_text())["questions"]) == 6

    (broken,) = kvguard(*options, "--kvguard-fault=block-size-mismatch").cases.values()
    assert set(broken["tests"].values()) == {"failed"}
    assert (
        "output: "
        in next(finding for finding in broken["findings"] if finding["rule"] == "answer-rate-floor")[
            "message"
        ]
    )
    assert any("baseline" in note and "powerless" in note for note in broken["notes"])
