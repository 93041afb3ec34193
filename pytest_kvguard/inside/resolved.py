"""Reads the settings that vLLM settled on."""

import dataclasses
import enum
import importlib.metadata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pytest_kvguard.checkout import replaced
from pytest_kvguard.domain.engine import Resolved
from pytest_kvguard.models.twins import manifest
from pytest_kvguard.support import installation
from pytest_kvguard.support.patching import need


def read(llm: Any, kernels: dict[str, bool]) -> Resolved:
    import vllm
    from vllm.platforms import current_platform

    config = need(llm, "llm_engine.vllm_config")
    speculation = need(config, "speculative_config")
    capability = current_platform.get_device_capability() if current_platform.is_cuda() else None
    return Resolved(
        dtype=_name(need(config, "model_config.dtype")),
        kv_cache_dtype=need(config, "cache_config.cache_dtype"),
        vocabulary=need(config, "model_config.get_vocab_size")(),
        prefix_caching=bool(need(config, "cache_config.enable_prefix_caching")),
        chunked_prefill=bool(need(config, "scheduler_config.enable_chunked_prefill")),
        priorities=need(config, "scheduler_config.policy") == "priority",
        drafts=speculation.num_speculative_tokens if speculation else 0,
        drafter=speculation and ("ngram" if speculation.method == "ngram_gpu" else speculation.method),
        has_separate_core=not hasattr(need(llm, "llm_engine.engine_core"), "engine_core"),
        capability=(capability.major, capability.minor) if capability else None,
        config=dict(_plain_values(config)),
        kernels=kernels,
        image=manifest.image_layout(Path(need(config, "model_config.model"))),
        source=installation.source_of(Path(vllm.__path__[0])),
        platform_plugin=_plugin_of(type(current_platform)),
        unrun_changes=tuple(replaced.changed()),
    )


def _plugin_of(platform: type) -> str | None:
    package = platform.__module__.partition(".")[0]
    plugins = importlib.metadata.entry_points(group="vllm.platform_plugins")
    return next((each.name for each in plugins if each.module.partition(".")[0] == package), None)


def _name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def _plain_values(config: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Those of VllmConfig, and of the configs that it holds."""
    for field in dataclasses.fields(config):
        value = getattr(config, field.name, None)
        if isinstance(value, enum.Enum):
            yield prefix + field.name, value.name
        elif value is None or isinstance(value, bool | int | float | str):
            yield prefix + field.name, value
        elif not prefix and dataclasses.is_dataclass(value):
            yield from _plain_values(value, f"{field.name}.")
