"""Seeded weights that keep a fault in the cache loud. It goes by names, so it fills vLLM's models too."""

import math
import re
import zlib
from collections import Counter

import torch
from torch import Tensor, nn

_SPREAD = 1.28
# Flat attention lets every cached token count. Its output is then an average, which other layers would drown.
_QUERY_GAIN, _ATTENTION_GAIN, _FEED_FORWARD_GAIN = 0.25, 6.0, 0.25
_QUERIES = ("q_proj", "q_b_proj", "wq_b")
_QUERY_NORMS = ("q_norm", "q_layernorm", "query_layernorm")
_KEY_MAKERS = ("k_proj", "qkv_proj", "kv_b_proj", "c_attn", "query_key_value", "wqkv", "W_pack")
_OUTPUTS = ("o_proj", "out_proj", "c_proj", "dense", "wo")
_FEED_FORWARD = re.compile(r"(down_proj|w2|w2_weight|fc2|dense_4h_to_h)(\.weight)?$")
# In a layer that norms what it adds: the norm after its feed-forward, and the one after its attention.
_OUTPUT_NORMS = (
    ("post_feedforward_layernorm", "post_attention_layernorm"),
    ("post_mlp_layernorm", "post_self_attn_layernorm"),
    ("post_mlp_layernorm", "post_attention_layernorm"),
)
_SIDE_NORMS = ("post_per_layer_input_norm", "post_laurel_norm")  # of what else such a layer may add
_LAST_NORM = re.compile(r"(\D+\.)?(norm|norm_f|ln_f|embedding_norm|final_layer_?norm)\.weight")
_TOWER = re.compile(r"(^|\.)(visual|vision_model|vision_tower)\.")
_TOWER_BRANCH = re.compile(r"(layers|blocks|deepstack_merger_list)\.\d+\..*(\bproj|o_proj|down_proj|fc2)\b")
_TOWER_BRANCH_GAIN = 0.25
# State that fades by about 1% a token. With the usual start it is gone at once, and so is a fault in it.
_DECAY = {"A_log": -2.0, "dt_bias": -3.0}
_A_LOG_BY_CHANNEL = 0.7  # Kimi's gate is a sigmoid, which this sharpens


@torch.no_grad()
def fill(model: nn.Module, width: int, has_tied_head: bool) -> None:
    modules = dict(model.named_modules())
    shares = _shares(modules)
    norm_gains = _output_norm_gains(modules, shares)
    for name, weight in model.named_parameters():
        if weight.is_meta or not weight.is_floating_point():
            continue
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        values = _values(name, weight, torch.randn(weight.shape, generator=generator, device="cpu"), width)
        *_, part, _ = ["", *name.split(".")]
        parent = modules[".".join(name.split(".")[:-2])]
        if _TOWER.search(name):
            values = _in_tower(name, values)
        elif "embed" in part and weight.dim() == 2 and not has_tied_head:
            values *= math.sqrt(width) / _SPREAD
        elif has_tied_head and _LAST_NORM.fullmatch(name):
            # Otherwise a token's own embedding wins the logits, and the model only repeats it.
            values = _norm_weight(values, 1 - 2 * (torch.arange(len(values), device="cpu") % 2))
        elif name in norm_gains:
            values = _norm_weight(values, norm_gains[name])
        elif name.endswith("A_log") and _decays_by_channel(modules[name.rpartition(".")[0]]):
            values.fill_(_A_LOG_BY_CHANNEL)
        elif parent in shares and name.endswith(".weight"):
            values = _in_attention(part, parent, values, shares[parent])
        elif _FEED_FORWARD.search(name):
            values *= _FEED_FORWARD_GAIN
        weight.copy_(values.bfloat16())  # with so few digits, they are the same numbers in any dtype


def _values(name: str, weight: Tensor, normal: Tensor, width: int) -> Tensor:
    last = name.rpartition(".")[2]
    if last in _DECAY:
        return torch.full_like(normal, _DECAY[last])
    if "sink" in last:  # each takes the share of a few dozen tokens
        return normal + 3
    if "bias" in last:
        return torch.zeros_like(normal)
    if "conv" in name and weight.dim() == 3:
        return normal / 2
    if weight.dim() > 1:  # experts are stacked, some of them transposed
        return normal * _SPREAD / math.sqrt(width if weight.dim() == 3 else weight.shape[-1])
    return weight.detach().float().cpu().clone()  # a norm or a gain, which starts out neutral


def _in_tower(name: str, values: Tensor) -> Tensor:
    """What all of an image's embeddings share would drown the text, and its rounding with it."""
    if values.dim() < 2 or "pos" in name:
        return values
    rows = values.flatten(1)
    rows = (rows - rows.mean(1, keepdim=True)) * math.sqrt(values.shape[-1] / rows.shape[1])
    return rows.view_as(values) * (_TOWER_BRANCH_GAIN if _TOWER_BRANCH.search(name) else 1)


def _decays_by_channel(layer: nn.Module) -> bool:
    sizes = {name: weight.numel() for name, weight in layer.named_parameters(recurse=False)}
    return sizes.get("dt_bias", 0) > sizes["A_log"]


def _is_attention(module: nn.Module) -> bool:
    parts = dict(module.named_children())
    makes_keys = any(name in parts for name in _KEY_MAKERS) or hasattr(module, "is_kv_shared_layer")
    return makes_keys and not any(name.endswith("A_log") for name, _ in module.named_parameters())


def _in_attention(part: str, attention: nn.Module, values: Tensor, share: float) -> Tensor:
    if part in _OUTPUTS:
        return values * _ATTENTION_GAIN * share
    if part in _QUERIES:
        return values * _QUERY_GAIN
    if part in _QUERY_NORMS:  # which undoes any gain before it
        return _norm_weight(values, _QUERY_GAIN / _sharpness(attention))
    return values


def _norm_weight(neutral: Tensor, gain: float | Tensor) -> Tensor:
    return torch.zeros_like(neutral) + (gain if neutral.mean() > 0.5 else gain - 1)  # some multiply by 1 + w


def _shares(modules: dict[str, nn.Module]) -> dict[nn.Module, float]:
    """Of each attention's output, so that five windows do not drown one full layer."""
    # Some give every layer the window, and a flag for whether it counts.
    kinds = {
        module: (str(getattr(module, "sliding_window", None)), getattr(module, "is_sliding", None))
        for module in modules.values()
        if _is_attention(module)
    }
    layers_of = Counter(kinds.values())
    return {module: min(layers_of.values()) / layers_of[kind] for module, kind in kinds.items()}


def _output_norm_gains(modules: dict[str, nn.Module], shares: dict[nn.Module, float]) -> dict[str, float]:
    """By the weight's name. Such norms undo the gains before them."""
    gains = {}
    for name, layer in modules.items():
        attention = next((child for child in layer.children() if child in shares), None)
        norms = next((pair for pair in _OUTPUT_NORMS if all(hasattr(layer, each) for each in pair)), None)
        if attention is not None and norms:
            for norm in (norms[0], *_SIDE_NORMS):
                gains[f"{name}.{norm}.weight"] = _FEED_FORWARD_GAIN
            gains[f"{name}.{norms[1]}.weight"] = shares[attention]
    return gains


def _sharpness(attention: nn.Module) -> float:
    """Above 1 where scores are not divided by the root of the head size."""
    scale, size = getattr(attention, "scaling", None), getattr(attention, "head_dim", None)
    return max(scale * math.sqrt(size), 1) if isinstance(scale, int | float) and size else 1
