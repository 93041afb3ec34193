"""From a real model's config to its twin's. What shapes a KV page stays, and all else gets small."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.models import tiny
from pytest_kvguard.models.twins import exceptions, layers
from pytest_kvguard.models.twins.layers import Config

# Gives a config with all that its class fills in or derives, or as it is if transformers has no such class.
Complete = Callable[[Config], Config]

TEXT_KEYS = ("text_config", "llm_config", "language_config")
_DELTA_RULE_KEYS = ("linear_attn_config", "linear_num_heads", "linear_num_key_heads")
_DELTA_RULE_EPSILON = 1e-5
_HIDDEN = 256
_EXPERTS = 4
_DENSE_LAYERS = ("first_k_dense_replace", "num_dense_layers")  # before the first that has experts
_CEILINGS = {
    tiny.VOCABULARY: ("vocab_size", "vocab_size_per_layer_input", "padded_vocab_size", "unpadded_vocab_size"),
    256: (
        "block_ff_dim", "dense_intermediate_size", "ffn_dim", "ffn_hidden_size", "intermediate_size",
        "intermediate_size_mlp", "n_inner",
    ),
    128: (
        "expert_intermediate_size", "moe_intermediate_size", "moe_latent_size",
        "moe_shared_expert_intermediate_size", "o_lora_rank", "q_lora_rank", "routed_expert_hidden_size",
        "shared_expert_intermediate_size", "shared_intermediate_size",
        # A real one is longer than any prompt here, and would never leave a token out.
        "index_topk",
    ),
    64: ("attention_chunk_size",),
    32: ("index_n_heads",),
    16: ("hidden_size_per_layer_input", "laurel_rank"),
    2: ("linear_num_heads", "linear_num_key_heads", "mamba_n_heads", "mamba_num_heads"),
    1: (
        *_DENSE_LAYERS, "mamba_n_groups", "mtp_num_hidden_layers", "n_group", "n_groups", "num_expert_group",
        "num_nextn_predict_layers", "topk_group",
    ),
}  # fmt: skip
_WINDOWS = ("sliding_window", "sliding_window_size")
_WINDOW = 40  # short enough for prompts to pass it, and it ends inside a block
_GAINS = (
    "attention_out_multiplier", "embedding_multiplier", "lm_head_multiplier", "logit_scale", "logits_scaling",
    "residual_multiplier",
)  # fmt: skip
_LENGTHS = ("max_position_embeddings", "max_seq_len", "model_max_length", "n_positions", "seq_length")
_WIDTHS = ("hidden_size", "d_model", "n_embd")
_HEADS = ("num_attention_heads", "n_head", "n_heads", "swa_num_attention_heads")
_HEAD_SIZES = ("head_dim", "kv_channels", "attention_head_dim")
_KV_HEADS = (
    "num_key_value_heads",
    "num_global_key_value_heads",
    "num_kv_heads",
    "multi_query_group_num",
    "swa_num_key_value_heads",
)
_EXPERT_COUNTS = ("moe_num_experts", "n_routed_experts", "num_experts", "num_local_experts")
_CHOSEN_EXPERTS = ("experts_per_token", "moe_k", "moe_topk", "num_experts_per_tok", "num_experts_per_token")
QUERIES_PER_KV_HEAD = 2
# Two ranks that share a KV head need two query heads each, or vLLM's merge refuses their strides.
QUERIES_PER_SHARED_KV_HEAD = 4
_SPECIAL_TOKENS = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_ABOUT_WEIGHTS = ("quantization_config", "compression_config", "expert_dtype")
_TOWER_SIZES = {
    "depth": 1, "num_hidden_layers": 1, "num_heads": 2, "num_attention_heads": 2, "num_key_value_heads": 2,
    "hidden_size": 128, "intermediate_size": 64, "out_hidden_size": 128, "projector_input_dim": 64,
    "projector_output_dim": 64, "vision_output_dim": 64,
}  # fmt: skip


def text_part(config: Config) -> Config:
    """The language model's config, out of a multimodal wrapper."""
    return next((config[key] for key in TEXT_KEYS if isinstance(config.get(key), dict)), config)


def dtype(real: Config) -> str:
    """As it is served: vLLM runs a checkpoint in float32, or in a quantised type, in 16 bits."""
    stated = [part.get(key) for part in (text_part(real), real) for key in ("dtype", "torch_dtype")]
    return "float16" if "float16" in stated else "bfloat16"


def is_wrapper(config: Config) -> bool:
    return text_part(config) is not config


def shrink(real: Config, complete: Complete, queries_per_kv_head: int = QUERIES_PER_KV_HEAD) -> Config:
    if not isinstance(real.get("model_type"), str) or not real.get("architectures"):
        raise SetupError("it names no model_type, or no architectures")
    whole = complete(real)
    if whole.get("is_encoder_decoder"):
        raise SetupError("it is an encoder-decoder model, and kvguard checks only decoders")
    if not is_wrapper(real):
        return _shrink_text(real, complete, queries_per_kv_head)

    key = next(key for key in TEXT_KEYS if isinstance(real.get(key), dict))
    text = _shrink_text(real[key], lambda part: text_part(complete({**real, key: part})), queries_per_kv_head)
    towers = {
        name: _shrink_tower(real.get(name) or {}, tower)
        for name, tower in whole.items()
        if name.endswith("_config") and name not in (key, *_ABOUT_WEIGHTS) and isinstance(tower, dict)
    }
    shared = {name: text[name] for name in ("hidden_size", "vocab_size", *_SPECIAL_TOKENS) if name in real}
    return _without_weight_formats(real) | towers | shared | {key: text}


def _shrink_tower(stated: Config, whole: Config) -> Config:
    """It has no KV cache, so it only has to be cheap."""
    return stated | {key: size for key, size in _TOWER_SIZES.items() if type(whole.get(key)) is int}


def _shrink_text(real: Config, complete: Complete, queries_per_kv_head: int) -> Config:
    """Keys that it does not know stay, since vLLM reads some that no transformers class has."""
    known = complete(real) | real
    depth = layers.depth_of(known)
    if depth is None:
        raise SetupError(f"it states no number of layers, such as {layers.DEPTH_KEYS[0]}")
    twin = _without_weight_formats(real) | dict(_ceilings(known)) | _SPECIAL_TOKENS
    twin |= _attention(known, queries_per_kv_head)
    twin |= _windows(known) | _value_heads(known) | _experts(known) | _positions(real)
    twin |= _state_sizes(known | twin) | _delta_rule_norm(known)
    twin |= exceptions.changes(known | twin)
    return twin | layers.cut(complete(twin) | twin, depth)  # last: a class derives its pattern from the rest


def _without_weight_formats(config: Config) -> Config:
    return {key: value for key, value in config.items() if key not in _ABOUT_WEIGHTS}


def _ceilings(config: Config) -> Iterator[tuple[str, Any]]:
    for ceiling, keys in _CEILINGS.items():
        for key in keys:
            value = config.get(key)
            if type(value) is int and value > ceiling:
                yield key, ceiling
            elif isinstance(value, list):
                yield key, [min(each, ceiling) if type(each) is int else each for each in value]
    if config.get("attn_logit_softcapping"):
        yield "attn_logit_softcapping", 0.5  # flat attention never comes near a real cap
    for key in _GAINS:
        if config.get(key):
            yield key, 1.0  # or every error shrinks with them


def _first(config: Config, keys: tuple[str, ...]) -> int | None:
    return next((config[key] for key in keys if type(config.get(key)) is int and config[key] > 0), None)


def _all(config: Config, keys: tuple[str, ...], value: int) -> Config:
    return {key: value for key in keys if type(config.get(key)) is int and config[key] > 0}


def _attention(real: Config, queries_per_kv_head: int) -> Config:
    """Fewer heads of the same size. KV heads keep their ratios, which decide the groups' block sizes."""
    width, heads = _first(real, _WIDTHS), _first(real, _HEADS)
    if width is None or heads is None:
        raise SetupError(f"it has no {_WIDTHS[0]} or no {_HEADS[0]}, so it has no attention to check")
    if real.get("kv_lora_rank"):  # one latent, whatever the heads. Its kernels want 16 of them
        return _all(real, (*_HEADS, *_KV_HEADS), min(heads, 16)) | _all(real, _WIDTHS, min(width, _HIDDEN))

    counts = {key: real[key] for key in _KV_HEADS if _first(real, (key,))}
    divisor = math.gcd(*counts.values())
    if len(set(counts.values())) == 1 and divisor % 2 == 0:
        divisor //= 2  # one for each of two ranks
    kv_heads = {key: count // divisor for key, count in counts.items()}
    if _has_grouped_states(real) and heads % (4 * math.lcm(*kv_heads.values())) == 0:
        kv_heads = {key: 2 * count for key, count in kv_heads.items()}  # or its blocks double with its states
    widest = math.lcm(*kv_heads.values()) if kv_heads else 2
    is_grouped = max(counts.values(), default=heads) < heads
    sharing = QUERIES_PER_SHARED_KV_HEAD if set(counts.values()) == {1} else QUERIES_PER_KV_HEAD
    if heads > QUERIES_PER_KV_HEAD * max(counts.values(), default=heads):  # or the model itself has no more
        sharing = max(sharing, queries_per_kv_head)
    new_heads = min(sharing * widest if is_grouped else widest, heads)
    head_size = _first(real, _HEAD_SIZES) or width // heads
    # A class may derive its head size from the width, whatever the config says.
    new_width = new_heads * head_size if width // heads == head_size else min(width, _HIDDEN)
    return kv_heads | _all(real, _HEADS, new_heads) | _all(real, _WIDTHS, new_width)


def _windows(real: Config) -> Config:
    """Where layers have windows of different sizes, they still do."""
    changes: Config = {}
    for key in _WINDOWS:
        if isinstance(windows := real.get(key), list):
            sizes = sorted({each for each in windows if type(each) is int and each > 0})
            changes[key] = [
                min(each, _WINDOW * (1 + sizes.index(each))) if each in sizes else each for each in windows
            ]
        elif window := _first(real, (key,)):
            changes[key] = min(window, _WINDOW)
    return changes


def _has_grouped_states(real: Config) -> bool:
    keys, values = (_first(real, (f"linear_num_{part}_heads",)) or 0 for part in ("key", "value"))
    return values > keys > 0


def _value_heads(real: Config) -> Config:
    """More than the key heads if they were, so that one count taken for the other shows."""
    keys = min(_first(real, ("linear_num_key_heads",)) or 2, 2)
    return _all(real, ("linear_num_value_heads",), 2 * keys if _has_grouped_states(real) else keys)


def _experts(real: Config) -> Config:
    """With every expert chosen, rounding cannot flip a route, which would look just like a fault."""
    count = _first(real, _EXPERT_COUNTS)
    if count is None:
        return {}
    chosen = (*_CHOSEN_EXPERTS, "top_k_experts")
    count = 1 if _first(real, chosen) == 1 else min(count, _EXPERTS)  # top-1 has code of its own
    changes = _all(real, (*_EXPERT_COUNTS, *chosen), count)
    if _first(real, _DENSE_LAYERS) and (kinds := real.get("mlp_layer_types")):  # it must say the same
        changes["mlp_layer_types"] = kinds[:1] + kinds[-1:] * (len(kinds) - 1)
    return changes


def _positions(real: Config) -> Config:
    changes = _all(real, _LENGTHS, tiny.LENGTH) | {"max_position_embeddings": tiny.LENGTH}
    changes |= _all(real, ("original_max_position_embeddings",), tiny.LENGTH)
    for key in ("rope_parameters", "rope_scaling"):
        if isinstance(real.get(key), dict):
            changes[key] = _rope(real[key])
    return changes


def _rope(rope: Config) -> Config:
    """vLLM multiplies the model's length by the factor of most kinds of scaling."""
    kind = rope.get("rope_type", rope.get("type"))
    if kind in ("yarn", "deepseek_yarn", "llama3"):
        return rope | {"factor": 2.0, "original_max_position_embeddings": tiny.LENGTH // 2}
    if kind in ("dynamic", "linear", "longrope", "su"):
        kept = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
        return kept | {"rope_type": "default"}
    return {key: _rope(value) if isinstance(value, dict) else value for key, value in rope.items()}


def _delta_rule_norm(real: Config) -> Config:
    """At a prompt's start a seeded head's output can be near zero, and its norm then magnifies rounding."""
    has_delta_rule = any(real.get(key) for key in _DELTA_RULE_KEYS)
    epsilon = real.get("rms_norm_eps")
    is_small = isinstance(epsilon, float) and epsilon < _DELTA_RULE_EPSILON
    return {"rms_norm_eps": _DELTA_RULE_EPSILON} if has_delta_rule and is_small else {}


def _state_sizes(twin: Config) -> Config:
    """Sizes of state layers that must follow the new width or the new number of heads."""
    width = _first(twin, _WIDTHS) or _HIDDEN
    changes = _all(twin, ("block_dim", "conv_dim", "conv_dim_out"), width)
    if isinstance(linear := twin.get("linear_attn_config"), dict):
        changes["linear_attn_config"] = linear | _all(linear, ("num_heads",), 2)
    if head_size := _first(twin, ("mamba_d_head",)):
        if twin.get("mamba_d_ssm"):
            changes["mamba_d_ssm"] = twin["mamba_n_heads"] * head_size
        else:
            changes |= {"mamba_expand": 1, "mamba_n_heads": width // head_size}
    return changes
