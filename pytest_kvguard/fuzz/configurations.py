"""Seeded engines for a hunt: a model and a backend, with a few features and a small pool."""

import random
from collections.abc import Callable, Sequence
from typing import Any

from pytest_kvguard.domain.spec import merge
from pytest_kvguard.fuzz import scenarios
from pytest_kvguard.fuzz.shrink import Settings
from pytest_kvguard.models import families
from pytest_kvguard.models.spec import ModelSpec

# Each is several times as quick as the rest, and has the same scheduler.
_QUICK = (*["tiny-gqa"] * 4, *["tiny-sliding"] * 3, *["tiny-mamba2"] * 2)
MODELS = (*_QUICK, *(name for name in families.TINY if name != "tiny-many-heads"))  # which takes too long
_FEATURE_CHANCE = 0.25
_SHAPE_THE_POOL = {"kv_transfer_config", "enable_prefix_caching"}
_STORE_BYTES = (400_000, 2_000_000, 50_000_000)


def _drafter(rng: random.Random, model: ModelSpec) -> Settings:
    own = ["mtp"] * 3 if model.config.get("num_nextn_predict_layers") else []
    generated = (
        [] if model.is_twin or model.has_latent_cache else ["eagle", "eagle3", "dflash", "draft_model"]
    )
    return {"speculation": rng.choice(["ngram", "ngram_gpu", *own, *generated])}


def _connector(rng: random.Random, _model: ModelSpec) -> Settings:
    config: dict[str, Any] = {
        "kv_connector": rng.choice(["OffloadingConnector", "SimpleCPUOffloadConnector", "ExampleConnector"]),
        "kv_role": "kv_both",
        "kv_load_failure_policy": rng.choice(["fail", "recompute"]),
    }
    if config["kv_connector"] != "ExampleConnector":
        config["kv_connector_extra_config"] = {"cpu_bytes_to_use": rng.choice(_STORE_BYTES)}
    return {"engine": {"kv_transfer_config": config}}


def _adapters(rng: random.Random, model: ModelSpec) -> Settings:
    if model.is_twin:  # the virtual GPU has no adapters on experts
        return {}
    return {"engine": {"enable_lora": True, "max_lora_rank": 8, "max_loras": rng.randint(1, 2)}}


def _other_inputs(rng: random.Random, _model: ModelSpec) -> Settings:
    return {"engine": {rng.choice(["enable_prompt_embeds", "enable_sleep_mode"]): True}}


def _caching(rng: random.Random, model: ModelSpec) -> Settings:
    choices: list[dict[str, Any]] = [{"enable_prefix_caching": False}, {"max_num_seqs": rng.randint(2, 4)}]
    if model.has_state:
        choices += [{"prefix_match_unit": 16}] * 2
    elif not model.has_one_group:
        choices += [{"disable_hybrid_kv_cache_manager": True}, {"prefix_cache_retention_interval": 64}]
    return {"engine": rng.choice(choices)}


def _precision(_rng: random.Random, _model: ModelSpec) -> Settings:
    return {"kv_cache_dtype": "fp8"}


def _graphs(_rng: random.Random, _model: ModelSpec) -> Settings:
    return {"eager": False}


_FEATURES: Sequence[Callable[[random.Random, ModelSpec], Settings]] = (
    _drafter, _connector, _connector, _adapters, _other_inputs, _caching, _precision, _graphs,
)  # fmt: skip


def draw(rng: random.Random, models: Sequence[str] = MODELS) -> Settings:
    model = families.describe(rng.choice(models))
    settings: Settings = {"model": model.name, "backend": rng.choice(_backends(model)), "eager": True}
    for feature in _FEATURES:
        if rng.random() < _FEATURE_CHANCE:
            settings = _with(settings, feature(rng, model))
    return _with_pool(settings, rng)


def varied(settings: Settings, rng: random.Random) -> Settings:
    """With one feature more or another pool."""
    if rng.random() < 0.5:
        return _with_pool(settings, rng)
    changes = rng.choice(_FEATURES)(rng, families.describe(settings["model"]))
    needs_own_pool = "speculation" in changes or not _SHAPE_THE_POOL.isdisjoint(changes.get("engine", {}))
    return _with_pool(_with(settings, changes), rng) if needs_own_pool else _with(settings, changes)


def _backends(model: ModelSpec) -> list[str]:
    if model.has_latent_cache and not model.is_sparse:
        return ["TRITON_MLA", "FLASH_ATTN_MLA", "FLASHMLA"]
    is_ordinary = model.is_trusted and not model.has_latent_cache and model.config.get("head_dim", 0) <= 128
    return ["auto", "TRITON_ATTN", "FLASHINFER"] if is_ordinary else ["auto"]


def _with(settings: Settings, changes: Settings) -> Settings:
    """An engine argument is replaced whole, where `merge` would mix two connectors' settings."""
    return {**settings, **changes, "engine": {**settings.get("engine", {}), **changes.get("engine", {})}}


def _with_pool(settings: Settings, rng: random.Random) -> Settings:
    model = families.describe(settings["model"])
    block = 64 if model.has_latent_cache or model.has_state or model.has_chunks else 16
    has_drafter = settings.get("speculation", "none") != "none"
    pool = scenarios.small_pool(rng, model, block, rng.randrange(1 << 20), has_drafter)
    if model.has_state:  # vLLM works its block size out
        del pool["block_size"]
    connector = settings.get("engine", {}).get("kv_transfer_config", {})
    if model.has_state and connector.get("kv_connector") == "OffloadingConnector":  # vLLM asserts as much
        pool = merge(pool, {"engine": {"enable_prefix_caching": True}})
    if connector.get("kv_connector") == "ExampleConnector":  # it stores a prompt after its first chunk
        whole = {"max_num_batched_tokens": 32 * block, "long_prefill_token_threshold": 0}
        pool = merge(pool, {"engine": whole | {"enable_chunked_prefill": False}})
    return _with(settings, pool)
