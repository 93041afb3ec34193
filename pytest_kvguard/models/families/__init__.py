"""The table of tiny models."""

import importlib

from pytest_kvguard.models import twins
from pytest_kvguard.models.spec import ModelSpec
from pytest_kvguard.models.twins import source

_MODULES = (
    "gqa",
    "sliding",
    "mla",
    "sparse_mla",
    "sinks",
    "soft_cap",
    "chunked",
    "kv_sharing",
    "mla_experts",
    "gdn",
    "mamba2",
    "short_conv",
    "lightning",
    "vision",
    "image_spans",
    "mqa",
    "narrow_values",
    "many_heads",
    "odd_heads",
    "odd_groups",
    "odd_hybrid",
)
_MODELS: list[ModelSpec] = [importlib.import_module(f"{__name__}.{module}").MODEL for module in _MODULES]
TINY = {model.name: model for model in _MODELS}


def describe(name: str) -> ModelSpec:
    """For a twin it reads the real config, which may raise SetupError."""
    if (real := twins.source_of(name)) is not None:
        return ModelSpec.twin(name, source.config(real))
    return TINY.get(name) or ModelSpec(name=name)
