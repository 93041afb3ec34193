"""The tiny models' weights, from a seed. numpy's legacy generator gives the same ones everywhere."""

from typing import Any

import numpy as np

from pytest_kvguard.models import salience, tiny
from pytest_kvguard.models.salience import Weights as Weights

_SEED = 34969
_SPREAD = 0.08
# Flat attention lets every cached token move the logprobs, so that one lost write shows.
_QUERY_SCALE = 0.25


def generate(config: dict[str, Any], seed: int = _SEED) -> Weights:
    random = np.random.RandomState(seed)
    weights: Weights = {}
    for name, shape in _shapes(config).items():
        values = (
            random.normal(0, _SPREAD, shape)
            if len(shape) == 2
            else np.full(shape, 1.0 if name.endswith("weight") else 0.0)
        )
        is_query = name.endswith((".q_proj.weight", ".q_b_proj.weight"))
        weights[name] = (values * (_QUERY_SCALE if is_query else 1)).astype(np.float32)
    if "index_topk" in config:
        _make_sparse(weights, config, random)
        _add_drafter(weights, config)
    # With bf16's few digits, the engine and the reference hold the same weights in any dtype.
    return {name: (w.view(np.uint32) & 0xFFFF0000).view(np.float32) for name, w in weights.items()}


def _shapes(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    hidden, inner, vocabulary = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    layer: dict[str, tuple[int, ...]] = {
        "input_layernorm.weight": (hidden,),
        "post_attention_layernorm.weight": (hidden,),
        "mlp.gate_proj.weight": (inner, hidden),
        "mlp.up_proj.weight": (inner, hidden),
        "mlp.down_proj.weight": (hidden, inner),
        **{f"self_attn.{name}": shape for name, shape in _attention_shapes(config).items()},
    }
    return {
        "model.embed_tokens.weight": (vocabulary, hidden),
        "model.norm.weight": (hidden,),
        "lm_head.weight": (vocabulary, hidden),
        **{
            f"model.layers.{index}.{name}": shape
            for index in range(config["num_hidden_layers"])
            for name, shape in layer.items()
        },
    }


def _attention_shapes(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    if "kv_lora_rank" not in config:
        queries, keys = heads * config["head_dim"], config["num_key_value_heads"] * config["head_dim"]
        return {
            "q_proj.weight": (queries, hidden),
            "k_proj.weight": (keys, hidden),
            "v_proj.weight": (keys, hidden),
            "o_proj.weight": (hidden, queries),
        }
    latent, plain, rotary = config["kv_lora_rank"], config["qk_nope_head_dim"], config["qk_rope_head_dim"]
    shapes: dict[str, tuple[int, ...]] = {
        "kv_a_proj_with_mqa.weight": (latent + rotary, hidden),
        "kv_a_layernorm.weight": (latent,),
        "kv_b_proj.weight": (heads * (plain + config["v_head_dim"]), latent),
        "o_proj.weight": (hidden, heads * config["v_head_dim"]),
    }
    if not (query_latent := config["q_lora_rank"]):
        return {**shapes, "q_proj.weight": (heads * (plain + rotary), hidden)}
    index_heads, index_size = config["index_n_heads"], config["index_head_dim"]
    return {
        **shapes,
        "q_a_proj.weight": (query_latent, hidden),
        "q_a_layernorm.weight": (query_latent,),
        "q_b_proj.weight": (heads * (plain + rotary), query_latent),
        "indexer.wq_b.weight": (index_heads * index_size, query_latent),
        "indexer.wk.weight": (index_size, hidden),
        "indexer.k_norm.weight": (index_size,),
        "indexer.k_norm.bias": (index_size,),
        "indexer.weights_proj.weight": (index_heads, hidden),
    }


def _make_sparse(weights: Weights, config: dict[str, Any], random: np.random.RandomState) -> None:
    weights["model.embed_tokens.weight"] /= _SPREAD
    weights["lm_head.weight"] *= 0.5
    for name, values in weights.items():
        if name.endswith("o_proj.weight"):
            values *= 0.5 * (tiny.MLA["num_attention_heads"] / config["num_attention_heads"]) ** 0.5
        elif name.endswith("down_proj.weight"):
            values *= 0.25
    salience.align_indexer(weights, config, random)


def _add_drafter(weights: Weights, config: dict[str, Any]) -> None:
    """An MTP layer that copies the first layer, so that some of its drafts are accepted."""
    hidden, prefix = config["hidden_size"], f"model.layers.{config['num_hidden_layers']}."
    first = {name.removeprefix("model.layers.0."): w for name, w in weights.items() if ".layers.0." in name}
    drafter = {
        **first,
        **dict.fromkeys(
            ("enorm.weight", "hnorm.weight", "shared_head.norm.weight"), weights["model.norm.weight"]
        ),
        "eh_proj.weight": np.eye(hidden, 2 * hidden, dtype=np.float32),
        "embed_tokens.weight": weights["model.embed_tokens.weight"],
        "shared_head.head.weight": weights["lm_head.weight"],
    }
    weights.update({prefix + name: values.copy() for name, values in drafter.items()})
