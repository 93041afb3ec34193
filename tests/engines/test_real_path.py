"""What a real GPU's engines meet, as far as the virtual GPU can be made to show it."""

import json

import torch
from safetensors.torch import load_file

from pytest_kvguard.models import store

QUICK = '[[matrix]]\nbackend = "FLASH_ATTN"\nlength = "reduced:200"\nworkloads = "one-token-prompts"\n'


def test_a_large_pool_is_used_from_its_top_and_bin_weights_load(kvguard, pytester, monkeypatch):
    monkeypatch.setenv("VLLM_GPU_SYNC_CHECK", "error")  # as in vLLM's CI image
    tiny, model = store.folder("tiny-gqa"), pytester.mkdir("pickled")
    (model / "config.json").write_bytes((tiny / "config.json").read_bytes())
    torch.save(load_file(tiny / "model.safetensors"), model / "pytorch_model.bin")
    engines = [
        "engine = { kv_cache_memory_bytes = 2_200_000_000 }",
        "engine = { kv_cache_memory_bytes = 22_000_000 }",
        'model = "./pickled"\nengine = { skip_tokenizer_init = true }',
        'reference = "cold-prefill"',
    ]
    pytester.makefile(".toml", suite="".join(f"{QUICK}{engine}\n" for engine in engines))
    ran = kvguard("--kvguard-suite=suite.toml")
    large, small, pickled, cold = ran.cases.values()
    assert ran.status == 0, ran.text
    assert large["metrics"]["highest_block"] == large["resolved"]["num_blocks"] - 1
    assert 0 < small["metrics"]["highest_block"] < 10
    assert pickled["logprobs"]["reference"] == "transformers"
    assert cold["metrics"]["prefill_noise"] < 0.03
    assert cold["logprobs"]["tolerance"] == 0.25
    log = (ran.folder / "cases" / pickled["id"] / "engine.log").read_text()
    assert "'allow_deprecated_quantization': True" in log  # vLLM's own configs hold such models
    assert small["kernels"]["flashinfer"] == "reference"
    assert "available" not in json.dumps(small["kernels"])
