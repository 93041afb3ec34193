"""EAGLE and DFlash heads and draft models, generated to suit a tiny model or a twin.

Their logits are all zero, so they always draft token 0, and a workload decides which drafts are accepted.
"""

from typing import Any

import numpy as np

from pytest_kvguard.domain.spec import EngineSpec
from pytest_kvguard.models import tiny, weights
from pytest_kvguard.models.spec import ModelSpec
from pytest_kvguard.models.twins import shrink

METHODS = ("eagle", "eagle3", "dflash", "draft_model")
_METHOD_KEY = "kvguard_drafter"
_SPREAD = 0.05
# Not the target's, or a block that passes from one to the other could hold the right bytes already.
_SEED = 46787


def is_generated(spec: EngineSpec, target: ModelSpec) -> bool:
    """Whether the case names a method that needs a second model, and leaves that model to kvguard."""
    config = spec.speculative_config
    return target.is_generated and config.get("method") in METHODS and not config.get("model")


def describe(method: str, target_config: dict[str, Any]) -> ModelSpec:
    """It is a Llama or a Qwen3, as most published ones are. It takes the heads that its target states."""
    target = shrink.text_part(target_config)
    shared = ["hidden_size", "vocab_size"]
    if "head_dim" in target and not target.get("kv_lora_rank"):
        shared += ["head_dim", "num_attention_heads", "num_key_value_heads"]
    config = {
        **tiny.GQA,
        **{key: target[key] for key in shared if target.get(key)},
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "num_hidden_layers": 1 if method in ("eagle", "eagle3") else 2,
        _METHOD_KEY: method,
    }
    if method in ("eagle", "dflash"):
        config["logit_scale"] = 0.0  # it has no head of its own
    if method == "dflash":
        config |= {"model_type": "qwen3", "architectures": ["DFlashDraftModel"]}
        config["dflash_config"] = {
            "mask_token_id": 3,
            "target_layer_ids": [0, target["num_hidden_layers"] - 1],
        }
        if "sliding_attention" in (target.get("layer_types") or ()):
            config["layer_types"] = ["sliding_attention", "full_attention"]
            config["dflash_config"] |= {"causal": False, "swa_window_size": target["sliding_window"]}
    if method == "eagle3":
        config["draft_vocab_size"] = config["vocab_size"]
        layers = {"eagle_aux_hidden_state_layer_ids": [1, target["num_hidden_layers"]]}
        config |= {**layers, "eagle_config": layers}  # the head reads one, and the second runner the other
    return ModelSpec.tiny(f"tiny-{method}", config, f"{__name__}:generate")


def generate(config: dict[str, Any]) -> weights.Weights:
    llama, method, hidden = weights.generate(config, _SEED), config[_METHOD_KEY], config["hidden_size"]
    llama["lm_head.weight"] = np.zeros_like(llama["lm_head.weight"])
    if method == "draft_model":
        return llama
    head = {name.removeprefix("model."): values for name, values in llama.items()}
    # It takes two of the target's layers, or else the last and an embedding.
    head["fc.weight"] = np.random.RandomState(0).normal(0, _SPREAD, (hidden, 2 * hidden)).astype(np.float32)
    if method == "dflash":
        del head["lm_head.weight"], head["embed_tokens.weight"]
        norms = [f"layers.{layer}.self_attn.{part}_norm.weight" for layer in range(2) for part in "qk"]
        head |= {name: np.ones(config["head_dim"], np.float32) for name in norms}
        return head | {"hidden_norm.weight": head["norm.weight"].copy()}
    if method == "eagle":
        del head["lm_head.weight"], head["norm.weight"], head["layers.0.input_layernorm.weight"]
        return head
    head["layers.0.hidden_norm.weight"] = head["norm.weight"].copy()
    for part in "qkv":  # its attention takes the embedding beside the hidden state
        name = f"layers.0.self_attn.{part}_proj.weight"
        head[name] = np.concatenate([head[name], head[name][::-1]], axis=1)
    return head
