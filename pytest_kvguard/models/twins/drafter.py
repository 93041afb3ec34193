"""A twin's MTP layers, which transformers does not build. Each copies one of the model's own.

Its last norm gives zeros, so it always drafts token 0, and a workload decides which drafts are accepted.
"""

import re

import torch
from torch import Tensor

from pytest_kvguard.models.twins.layers import Config

Weights = dict[str, Tensor]


def weights(model: Weights, config: Config) -> Weights:
    """Only those that the model lacks, by the names that its family's checkpoints give them."""
    if pattern := config.get("mtp_hybrid_override_pattern"):
        found = _as_nemotron(model, config, pattern)
    elif config.get("mtp_num_hidden_layers") or config.get("model_type") == "qwen3_next":
        found = _as_qwen(model, config)
    elif config.get("num_nextn_predict_layers") and "model.norm.weight" in model:
        found = _as_deepseek(model, config)
    else:
        found = {}
    return {name: values.clone() for name, values in found.items() if name not in model}


def _layer(model: Weights, number: int, prefix: str) -> Weights:
    start = re.compile(rf"(model|model\.language_model|backbone)\.layers\.{number}\.")
    return {
        prefix + name[own.end() :]: values for name, values in model.items() if (own := start.match(name))
    }


def _only_the_embedding(norm: Tensor) -> Tensor:
    return torch.eye(len(norm), 2 * len(norm), dtype=norm.dtype)


def _as_deepseek(model: Weights, config: Config) -> Weights:
    depth, norm = config["num_hidden_layers"], model["model.norm.weight"]
    embeddings = model["model.embed_tokens.weight"]
    own = {
        **dict.fromkeys(("enorm", "hnorm"), norm),
        "shared_head.norm": torch.zeros_like(norm),
        "eh_proj": _only_the_embedding(norm),
        "embed_tokens": embeddings,
        "shared_head.head": model.get("lm_head.weight", embeddings),
    }
    prefix = f"model.layers.{depth}."
    return _layer(model, depth - 1, prefix) | {f"{prefix}{name}.weight": each for name, each in own.items()}


def _as_qwen(model: Weights, config: Config) -> Weights:
    layer = _layer(model, config["num_hidden_layers"] - 1, "mtp.layers.0.")
    norm = layer["mtp.layers.0.input_layernorm.weight"]
    own = dict.fromkeys(("pre_fc_norm_embedding", "pre_fc_norm_hidden"), norm)
    own["norm"] = torch.full_like(norm, -1)  # it multiplies by 1 + w
    own["fc"] = _only_the_embedding(norm)
    return layer | {f"mtp.{name}.weight": each for name, each in own.items()}


def _as_nemotron(model: Weights, config: Config, pattern: str) -> Weights:
    found: Weights = {}
    for number, kind in enumerate(pattern):
        found |= _layer(model, config["hybrid_override_pattern"].find(kind), f"mtp.layers.{number}.")
    norm = found["mtp.layers.0.norm.weight"]
    own = dict.fromkeys(("0.enorm", "0.hnorm"), norm)
    own[f"{len(pattern) - 1}.final_layernorm"] = torch.zeros_like(norm)
    own["0.eh_proj"] = _only_the_embedding(norm)
    return found | {f"mtp.layers.{name}.weight": each for name, each in own.items()}
