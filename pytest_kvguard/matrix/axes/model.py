"""The model."""

from pathlib import Path
from typing import Any

from pytest_kvguard.domain.engine import Built
from pytest_kvguard.domain.result import Skip
from pytest_kvguard.domain.spec import TWIN, EngineSpec, model_label
from pytest_kvguard.matrix.axes import gpu
from pytest_kvguard.matrix.axes.axis import Axis
from pytest_kvguard.models import families, precision, store, twins


def _parse(value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"{value!r} is not a model; use {', '.join(families.TINY)}, a hub name or a folder")
    name = value.strip()
    if (source := twins.source_of(name)) is not None:
        return TWIN + source
    return name.lower() if name.lower() in families.TINY else name


def _verify(spec: EngineSpec, built: Built) -> str | Skip | None:
    loaded = built.resolved.config["model_config.model"]
    asked = store.served_folder(spec, built.device.capability)
    if Path(loaded).resolve() != asked.resolve():
        return f"The model in {asked} was asked for, but vLLM loaded {loaded}."
    dtype = precision.model_dtype(spec, built.device.capability or gpu.capability(spec.gpu))
    if dtype in (None, built.resolved.dtype):
        return None
    problem = f"The model was asked for in {dtype}, but runs in {built.resolved.dtype}"
    if families.describe(spec.model).is_trusted or spec.engine.get("dtype", "auto") != "auto":
        return f"{problem}."
    return Skip("gap", f"{problem}, as vLLM does for some models; set engine.dtype to that")


AXIS = Axis(
    name="model",
    default="tiny-gqa",
    parse=_parse,
    label=model_label,
    is_always_in_id=True,
    owns=("model",),
    verify=_verify,
)
