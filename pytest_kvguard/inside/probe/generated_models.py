"""What a generated model gets inside the engine: scales for an fp8 cache, and weights if it has no file."""

import re
from collections.abc import Callable
from typing import Any

import torch

from pytest_kvguard.inside.probe import builder_sizes, groups
from pytest_kvguard.models.twins import seeding
from pytest_kvguard.support.patching import around, need

# Each differs from 1 and from the others, so that a scale that is dropped or swapped shows.
_SCALES = {"q": 1 / 16, "k": 1 / 8, "v": 1 / 4}
_PER_TENSOR = ("fp8", "fp8_e4m3", "fp8_e5m2")
_ONLY_UNIT_SCALES = ("CUTLASS_MLA",)  # it says so, but only once it runs


def seed_dummy_weights() -> None:
    """vLLM's own are too small for a fault to move a logprob."""
    from vllm.model_executor.model_loader import dummy_loader

    def load(_original: Callable[..., Any], _loader: Any, model: Any, model_config: Any) -> None:
        text = need(model_config, "hf_text_config")
        for weight in model.parameters():
            if weight.dim() == 1:  # some norms start as bare memory
                weight.data.fill_(1)
        seeding.fill(model, text.hidden_size, getattr(text, "tie_word_embeddings", False))

    around(need(dummy_loader, "DummyModelLoader"), "load_weights", load)


@torch.no_grad()
def set_cache_scales(config: Any) -> None:
    """As a calibrated checkpoint would. With scales of 1, a kernel that ignores them is right."""
    for name, layer in groups.layers(config).items():
        if getattr(layer, "kv_cache_dtype", None) not in _PER_TENSOR or not hasattr(layer, "impl"):
            continue
        if builder_sizes.backend_name(need(layer, "get_attn_backend")()) in _ONLY_UNIT_SCALES:
            continue
        owner = getattr(layer, "kv_sharing_target_layer_name", None) or name
        is_odd = sum(map(int, re.findall(r"\d+", owner))) % 2
        for part, scale in _SCALES.items():
            _set_scale(layer, f"_{part}_scale", scale / 2 if is_odd else scale)


def _set_scale(layer: Any, name: str, scale: float) -> None:
    need(layer, name).fill_(scale)
    setattr(layer, f"{name}_float", scale)
    if hasattr(layer, f"{name}_cpu"):
        getattr(layer, f"{name}_cpu").fill_(scale)
