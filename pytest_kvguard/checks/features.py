"""The engine arguments that change how KV is addressed or moved, and what exercises each."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pytest_kvguard.domain import subjects
from pytest_kvguard.domain.result import Result
from pytest_kvguard.domain.spec import EngineSpec
from pytest_kvguard.domain.steps import FAST_PREFILL, SPLIT_PREFILL, Activity
from pytest_kvguard.models import families
from pytest_kvguard.support import installation


@dataclass(frozen=True)
class Feature:
    name: str
    switches: tuple[str, ...]  # any of these arguments turns it on; a dot leads into a table
    unexercised: str
    exercised: Callable[[Activity], int] | None = None  # how often it was; None where nothing can
    off: Any = None  # an argument's value that leaves it off, besides false, 0 and nothing
    workloads: tuple[str, ...] = ()  # that a case runs by default, beside the general ones
    is_asked: Callable[[EngineSpec], bool] | None = None  # in place of the switches
    unless: Callable[[EngineSpec], bool] | None = None  # which turns it off, whatever the switches


def _event(name: str) -> Callable[[Activity], int]:
    return lambda activity: activity.events[name]


GRAPHS, GRAPH_PADDING = "graphs", "graph-padding"
DRAFTER_STEPS, CASCADE, HAND_OVER, IMAGES = "drafter-steps", "cascade-attention", "hand-over", "images"
_NO_LOAD = "no request was given blocks by the connector; run the workload store-and-load"
_OF_TRANSFERS = ("store-and-load", "failed-load", "abort-while-loading", "preempt-while-storing")
_ABOUT_WORDS = (
    "tokenizer",
    "reasoning_parser",
    "structured_outputs_config.reasoning_parser",
    "skip_tokenizer_init",
)


def _asks_for_adapters(spec: EngineSpec) -> bool:
    """From vLLM 0.36, adapters on an image's encoder imply the rest."""
    is_implied = spec.arguments.get("enable_tower_connector_lora") and not installation.is_before("0.36")
    return bool(spec.arguments.get("enable_lora") or is_implied)


def asks_for_grammars(spec: EngineSpec) -> bool:
    """Their words are a tokenizer's that only a generated text model can have, and only xgrammar takes."""
    model = families.describe(spec.model)
    if model.is_trained or model.is_sent_images(spec.engine):
        return False
    has_other_words = any(_argument(spec, name) for name in _ABOUT_WORDS)
    return _argument(spec, "structured_outputs_config.backend") == "xgrammar" and not has_other_words


FEATURES = (
    Feature(
        "prefix-caching",
        ("enable_prefix_caching", "prefix_caching_hash_algo", "prefix_cache_retention_interval"),
        "no request hit the prefix cache; run the workload prefix-hits",
        lambda activity: activity.cached_tokens,
        unless=lambda spec: spec.arguments.get("enable_prefix_caching") is False,
    ),
    Feature(
        "speculation",
        ("speculative_config", "spec_method", "spec_model"),
        "no token was drafted; run the workload speculation",
        lambda activity: activity.drafts,
    ),
    Feature(
        "pipeline-parallel",
        ("pipeline_parallel_size",),
        "no step ran on stages that hold different layers",
        lambda activity: activity.staged_steps,
        off=1,
    ),
    Feature(
        "context-parallel",
        ("decode_context_parallel_size",),
        "no step ran on a cache that is split between ranks",
        lambda activity: activity.split_steps,
        off=1,
    ),
    Feature(
        "expert-parallel",
        ("enable_expert_parallel",),
        "no step ran on ranks that hold different experts",
        lambda activity: activity.expert_steps,
    ),
    Feature(
        "data-parallel",
        ("data_parallel_size",),
        "the replicas did not each run a dummy step while the other served",
        lambda activity: activity.idle_steps,
        off=1,
    ),
    Feature(
        CASCADE,
        ("disable_cascade_attn",),
        "no step read a prefix once for all its requests; run the workload cascade",
        lambda activity: activity.cascade_steps,
        workloads=("cascade",),
        is_asked=lambda spec: spec.arguments.get("disable_cascade_attn") is False,
    ),
    Feature("offloading", ("kv_offloading_size",), _NO_LOAD, _event("load"), workloads=_OF_TRANSFERS),
    Feature(
        "connector",
        ("kv_transfer_config",),
        _NO_LOAD,
        _event("load"),
        workloads=_OF_TRANSFERS,
        unless=lambda spec: spec.hands_over,
    ),
    Feature(
        HAND_OVER,
        (),
        "no prompt came from the prefiller; run the workload hand-over",
        _event("hand-over"),
        workloads=("hand-over", "failed-hand-over", "abort-in-hand-over", "preempt-after-hand-over"),
        is_asked=lambda spec: spec.hands_over,
    ),
    Feature(
        "hand-back",
        ("kv_transfer_config.kv_connector_extra_config.bidirectional_kv_xfer",),
        "no workload gives the decoder's blocks back to the prefiller",
    ),
    Feature(
        "lora",
        ("enable_lora",),
        "no request used an adapter; run the workload adapters",
        _event("adapter"),
        workloads=("adapters", "adapter-reload"),
        is_asked=_asks_for_adapters,
    ),
    Feature(
        "embeddings",
        ("enable_prompt_embeds",),
        "no request held embeddings; run the workload embeddings",
        _event("embeddings"),
        workloads=("embeddings",),
    ),
    Feature(
        IMAGES,
        ("language_model_only",),
        "no request held an image; run the workload images",
        _event("image"),
        workloads=("images",),
        is_asked=lambda spec: families.describe(spec.model).is_sent_images(spec.engine),
    ),
    Feature(
        "sleep",
        ("enable_sleep_mode",),
        "the engine never slept; run the workload sleep",
        _event("sleep"),
        workloads=("sleep", "interruptions"),
    ),
    Feature(
        "weight-reload",
        ("weight_transfer_config",),
        "the weights were never reloaded; run the workload weight-reload",
        _event("reload"),
        workloads=("weight-reload", "interruptions"),
    ),
    Feature(
        "structured-output",
        (),
        "no request had a grammar; run the workload structured-output",
        _event("grammar"),
        workloads=("structured-output",),
        is_asked=asks_for_grammars,
    ),
    Feature("media-embeddings", ("enable_mm_embeds",), "no request holds an image's embeddings"),
    Feature(
        "partial-block-hits",
        ("prefix_match_unit",),
        "no hit ended inside a block; run the workload hits-inside-blocks",
        _event("hit-inside-block"),
        workloads=("hits-inside-blocks",),
    ),
    Feature("host-cache", ("attention_config.hisparse_config",), "nothing follows keys held on the host"),
    Feature(
        SPLIT_PREFILL,
        ("prefill_context_parallel_size",),
        "no prefill was split between ranks",
        lambda activity: activity.steps_with[SPLIT_PREFILL],
        off=1,
    ),
    Feature("indexer-context-parallel", ("attention_config.indexer_decode_cp",), "nothing follows its split"),
    Feature("micro-batches", ("enable_dbo", "ubatch_size"), "nothing proves that a step was split"),
    Feature(
        FAST_PREFILL,
        ("kv_sharing_fast_prefill",),
        "no layer skipped the tokens of a prefill",
        lambda activity: activity.steps_with[FAST_PREFILL],
    ),
    Feature("non-causal", ("attention_config.use_non_causal",), "the checks expect causal attention"),
)
NAMES = (*(feature.name for feature in FEATURES), GRAPHS, GRAPH_PADDING, DRAFTER_STEPS)

# vLLM gains arguments with each release. One that sounds like KV and is not known here is a gap of its own.
_SOUNDS_LIKE_KV = re.compile(r"(^|[_-])(kv|cache|caching|blocks?)([_-]|$)")
# These act on every step, or only on sizes, order, logs, other caches or the features above.
_NEEDS_NO_WORKLOAD = re.compile(
    r"block_size|kv_cache_(dtype.*|memory_bytes|metrics.*)|num_gpu_blocks_override|calculate_kv_scales"
    r"|enable_extensible_kv_cache|disable_hybrid_kv_cache_manager|kv_events_config|kv_offloading_backend"
    r"|max_.*_kv_loads.*|d?cp_kv_cache_interleave_size|cache_aware_.*|encoder_cache_size|mm_.*|safetensors_.*"
    r"|(enable_)?mamba_.*|.*_kv_splits_.*|.*_split_kv|indexer_kv_dtype|flex_attn_.*"
)


def is_name(name: str) -> bool:
    return name in NAMES or bool(re.fullmatch(r"[a-z0-9-]+", name) and _SOUNDS_LIKE_KV.search(name))


def asked(spec: EngineSpec) -> list[Feature]:
    return [feature for feature in FEATURES if _is_asked(feature, spec)]


def workloads(spec: EngineSpec) -> list[str]:
    """Those that its features call for."""
    names = [name for feature in asked(spec) for name in feature.workloads]
    # A failed load comes last, since vllm#49250 may end the engine there.
    return sorted(names, key=lambda name: name == "failed-load")


def account_at_start(spec: EngineSpec, result: Result) -> None:
    """The features that were asked for, and that nothing in kvguard can exercise."""
    for feature in asked(spec):
        if not feature.exercised:
            result.gap(subjects.feature(feature.name), feature.unexercised)
    known = {switch for feature in FEATURES for switch in feature.switches}
    attention = _argument(spec, "attention_config")
    for name, value in {**(attention if isinstance(attention, dict) else {}), **spec.engine}.items():
        is_unknown = name not in known and not _NEEDS_NO_WORKLOAD.fullmatch(name)
        if value and is_unknown and _SOUNDS_LIKE_KV.search(name):
            subject = subjects.feature(name.replace("_", "-"))
            result.gap(subject, f"kvguard does not know what the argument {name} does to the cache")


def account_at_end(spec: EngineSpec, activity: Activity, result: Result, has_check_served: bool) -> None:
    """A check that serves vouches for each feature. A test that brings its own requests does not."""
    for feature in asked(spec):
        if not feature.exercised:
            continue
        subject, count = subjects.feature(feature.name), feature.exercised(activity)
        if count:
            result.saw(subject, count)
        elif has_check_served:
            result.gap(subject, feature.unexercised)
        else:
            result.inapplicable(subject, "no check that serves requests was asked for")
    if spec.has_model_drafter and activity.steps:
        if activity.unfollowed_drafter or not activity.drafter_steps:
            reason = activity.unfollowed_drafter or "the ledger saw no step of the drafter"
            result.gap(subjects.feature(DRAFTER_STEPS), reason)
        else:
            result.saw(subjects.feature(DRAFTER_STEPS), activity.drafter_steps)


def _is_asked(feature: Feature, spec: EngineSpec) -> bool:
    if feature.is_asked:
        return feature.is_asked(spec)
    if feature.unless and feature.unless(spec):
        return False
    values = [_argument(spec, switch) for switch in feature.switches]
    # An empty table turns a feature on with its defaults.
    return any(value == {} or (value and value != feature.off) for value in values)


def _argument(spec: EngineSpec, dotted: str) -> Any:
    value: Any = spec.arguments
    for key in dotted.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value
