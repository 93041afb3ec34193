"""vLLM's own GSM8K configs, on a trained model."""

import json

import tokenizers

from pytest_kvguard.accuracy import prompts
from pytest_kvguard.accuracy.rows import read_rows
from pytest_kvguard.models import store

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LM_EVAL_CONFIG = f"""
model_name: {MODEL}
tasks: [{{name: gsm8k, metrics: [{{name: "exact_match,flexible-extract", value: 1.0}}]}}]
limit: 2
num_fewshot: 1
max_model_len: 1024
apply_chat_template: true
fewshot_as_multiturn: true
gen_kwargs: max_gen_toks=8
hf_overrides: {{max_position_embeddings: 2048}}
"""
GSM8K_EVAL_CONFIG = f"""
model_name: {MODEL}
accuracy_threshold: 0.08
num_questions: 14
num_fewshot: 1
max_tokens: 8
use_chat_completions: true
expect_prefix_cache_hits: true
server_args: >-
  --enforce-eager --max-model-len 1K --block-size 32
  --override-generation-config.repetition_penalty 1.1
"""


def test_a_config_of_each_of_vllms_harnesses_runs(kvguard, pytester, gsm8k_data):
    """No model this small scores 1.0 in eight tokens, so the first fails. The second's floor is 0,
    and it has enough questions for its baseline to have power.
    """
    pytester.makefile(".yaml", first=LM_EVAL_CONFIG, second=GSM8K_EVAL_CONFIG)
    pytester.makefile(".txt", both="first.yaml\nsecond.yaml")
    options = ["--kvguard-gpu=h100", f"--kvguard-gsm8k-data={gsm8k_data}", "--kvguard-update-baselines"]
    cases = kvguard("--kvguard-suite=both.txt", *options, "-k", "geometry or gsm8k").cases.values()
    by_outcome = {case["outcome"]: case for case in cases}
    assert [finding["rule"] for finding in by_outcome["failed"]["findings"]] == ["accuracy-published"]
    assert "its expect_prefix_cache_hits is not checked" in by_outcome["passed"]["notes"][0]

    stored = json.loads(
        (pytester.path / "kvguard-baselines/gsm8k-SmolLM2-135M-Instruct-1shot-vllm-chat.json").read_text()
    )
    assert stored["protocol"]["penalties"] == {"repetition_penalty": 1.1}
    example, question = (rows[0] for rows in read_rows(gsm8k_data).values())
    chat = (
        "<|im_start|>system\n"
        "You are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n"
        f"<|im_start|>user\nQuestion: {example['question']}\nAnswer: {example['answer']}\n\n"
        f"Question: {question['question']}\nAnswer:<|im_end|>\n<|im_start|>assistant\n"
    )
    tokenizer = tokenizers.Tokenizer.from_file(str(store.folder(MODEL) / "tokenizer.json"))
    assert stored["questions"][0][0] == prompts.token_hash(tokenizer.encode(chat).ids)
