import json
import subprocess
import sys

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SUITE = f"""
[[matrix]]
model = "{MODEL}"
backend = "FLASH_ATTN"
block_size = 32
length = "reduced"
checks = ["geometry", "logprobs", "gsm8k"]
workloads = "decode-across-boundary"
reference = "cold-prefill"
gsm8k = {{ questions = 6, shots = 2, max_new_tokens = 80, min_answer_rate = 0.1 }}
"""

# Runs where torch may be imported. The stand-in model answers by a rule, so both sides get the same outputs.
PARITY = """
import json, sys, types
from pathlib import Path
import lm_eval
from lm_eval.api.model import LM
from lm_eval.tasks import TaskManager
from pytest_kvguard.accuracy import harness, scores
from pytest_kvguard.matrix.settings import Gsm8k

folder = Path(sys.argv[1])
import datasets
load = datasets.load_dataset
files = {split: str(folder / f"{split}.jsonl") for split in ("train", "test")}
datasets.load_dataset = lambda *args, **kwargs: load("json", data_files=files)
truths = {row["question"]: row["answer"] for row in datasets.load_dataset("openai/gsm8k", "main")["test"]}
seen = {"stock": [], "ours": []}

def answer(side, prompt):
    seen[side].append(prompt)
    truth = truths[prompt.rpartition("Question: ")[2].removesuffix("\\nAnswer:")]
    return [truth, truth.replace("####", "So"), "#### 0.5", ""][sum(prompt.encode()) % 4]

class Stock(LM):
    loglikelihood = loglikelihood_rolling = None
    def generate_until(self, requests):
        return [answer("stock", request.args[0]) for request in requests]

manager = TaskManager(include_path=str(Path(lm_eval.__file__).parent / "tasks/gsm8k"), include_defaults=False)
stock = lm_eval.simple_evaluate(Stock(), tasks=["gsm8k"], limit=100, task_manager=manager)["results"]["gsm8k"]
tokenizer = types.SimpleNamespace(encode=list, decode=lambda ids: "<eos>", eos_token_id=0)
complete = lambda prompts, **sampling: [answer("ours", "".join(prompt)) for prompt in prompts]
rows = scores.read_rows(folder)
evaluator = harness.Evaluator(Gsm8k(questions=100), rows, tokenizer, 10**6, complete)
evaluator.evaluate(32)
answers = evaluator.evaluate(100).answers
print(json.dumps({
    "same_prompts": seen["stock"] == seen["ours"],
    "stock": [float(stock[f"exact_match,{name}"]) for name in ("strict-match", "flexible-extract")],
    "ours": [sum(getattr(each, name) for each in answers) / 100 for name in ("correct", "correct_flexibly")],
}))
"""


def test_prompts_and_scores_equal_stock_lm_evals(kvguard, gsm8k_data, monkeypatch):
    monkeypatch.setenv("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    run = subprocess.run(
        [sys.executable, "-c", PARITY, gsm8k_data],
        capture_output=True,
        text=True,
        check=False,
    )
    assert run.returncode == 0, run.stderr
    result = json.loads(run.stdout.splitlines()[-1])
    assert result["same_prompts"]
    assert result["ours"] == result["stock"]
    assert 0 < result["ours"][0] < result["ours"][1] < 1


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
