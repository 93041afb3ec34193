"""Cuts a config down to the fewest leading layers that hold every kind of layer it has."""

from collections.abc import Iterator, Sequence
from typing import Any

Config = dict[str, Any]

DEPTH_KEYS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_MOST_KINDS = 6  # a list with more distinct values than this holds sizes, and not a pattern
_PATTERN_STRINGS = ("hybrid_override_pattern", "index_topk_pattern")
# Lists of layer numbers, each with the number of the first layer.
_NUMBER_LISTS = {
    "attn_layer_indices": 0,
    "full_attn_idxs": 0,
    "full_attn_layers": 1,
    "kda_layers": 1,
    "mlp_only_layers": 0,
    "moe_layers": 0,
}
# Every so many layers, one differs. Or the first so many do.
_PERIODS = (
    "attn_layer_period", "decoder_sparse_step", "full_attention_interval", "global_attn_every_n_layers",
    "index_topk_freq", "interleave_moe_layer_step", "layer_group_size", "moe_layer_freq",
    "sliding_window_pattern",
)  # fmt: skip


def depth_of(config: Config) -> int | None:
    stated = (config.get(key) for key in DEPTH_KEYS)
    lengths = (len(config[key]) for key in ("layers_block_type", *_PATTERN_STRINGS) if config.get(key))
    return next((each for each in (*stated, *lengths) if type(each) is int and each > 0), None)


def cut(config: Config, depth: int) -> Config:
    """The keys that change. `depth` is the model's own."""
    kept = min(_layers_for_every_kind(config, depth), depth)
    changes: Config = {}
    if shared := config.get("num_kv_shared_layers"):  # each kind once with a cache, and once borrowing it
        kept = _ending_alike(config.get("layer_types"), kept, depth - shared)
        changes["num_kv_shared_layers"], kept = kept, 2 * kept
    changes |= {key: kept for key in DEPTH_KEYS if key in config}
    return changes | _first_layers(config, depth, kept)


def _ending_alike(kinds: list[str] | None, least: int, real: int) -> int:
    """vLLM finds whose cache to borrow by counting back from the last layer that has one."""
    if not kinds:
        return least
    return next((count for count in range(least, real) if kinds[count - 1] == kinds[real - 1]), real)


def _layers_for_every_kind(config: Config, depth: int) -> int:
    needed = [2, *(config[key] for key in _PERIODS if type(config.get(key)) is int)]
    if config.get("index_topk_freq") not in (None, 1):  # the first layer that borrows the indexer's choice
        needed.append(config.get("index_skip_topk_offset", 2) + 1)
    for pattern in _patterns(config, depth):
        kinds = [repr(kind) for kind in pattern[:depth]]
        if len(set(kinds)) <= _MOST_KINDS:
            needed += [kinds.index(kind) + 1 for kind in set(kinds)]
    return int(max(needed))


def _patterns(config: Config, depth: int) -> Iterator[Sequence[Any]]:
    for key, value in config.items():
        if key in _NUMBER_LISTS and isinstance(value, list):
            yield [layer + _NUMBER_LISTS[key] in value for layer in range(depth)]
        elif _has_one_for_each_layer(key, value, config, depth):
            yield value
        elif isinstance(value, dict):
            yield from _patterns(value, depth)


def _has_one_for_each_layer(key: str, value: Any, config: Config, depth: int) -> bool:
    """Some have an entry for each MTP layer too."""
    is_sequence = isinstance(value, list) or (key in _PATTERN_STRINGS and isinstance(value, str))
    is_other = key == "architectures" or key.endswith(("_token_id", "_token_ids", "_section", "_factor"))
    with_drafter = depth + (config.get("num_nextn_predict_layers") or 0)
    return is_sequence and not is_other and len(value) in (depth, with_drafter)


def _first_layers(config: Config, depth: int, kept: int) -> Config:
    changes: Config = {}
    for key, value in config.items():
        if key in _NUMBER_LISTS and isinstance(value, list):
            changes[key] = [layer for layer in value if layer - _NUMBER_LISTS[key] < kept]
        elif _has_one_for_each_layer(key, value, config, depth):
            changes[key] = value[:kept] + value[depth:]
        elif key == "per_layer_config" and isinstance(value, dict):
            changes[key] = {layer: own for layer, own in value.items() if int(layer) < kept}
        elif isinstance(value, dict) and (inner := _first_layers(value, depth, kept)):
            changes[key] = value | inner
    return changes
