"""The GPU, real or virtual."""

import re
from typing import Any

from pytest_kvguard.domain.engine import Built
from pytest_kvguard.domain.result import Skip
from pytest_kvguard.domain.spec import EngineSpec
from pytest_kvguard.matrix.axes.axis import Axis
from pytest_kvguard.support import installation

NAMED_GPUS = {"h100": (9, 0), "b200": (10, 0), "b300": (10, 3)}


def _parse(value: Any) -> str:
    name = str(value).strip().lower()
    if name in (*NAMED_GPUS, "local") or re.fullmatch(r"([89]|[1-9][0-9])\.[0-9]", name):
        return name
    if name in _platforms():
        return name
    names = ", ".join([*NAMED_GPUS, "local", *_platforms()])
    raise ValueError(f"unknown GPU {value!r}; use {names}, or a compute capability from 8.0 on")


def _platforms() -> list[str]:
    """Those that plugins bring."""
    return [
        name.lower() for name in installation.plugins("platform") if re.fullmatch(r"[A-Za-z][\w-]*", name)
    ]


def is_platform(gpu_name: str) -> bool:
    return gpu_name != "local" and capability(gpu_name) is None


def capability(gpu_name: str) -> tuple[int, int] | None:
    if gpu_name[0].isalpha():
        return NAMED_GPUS.get(gpu_name)
    major, minor = gpu_name.split(".")
    return int(major), int(minor)


def serves(gpu_name: str, found: tuple[int, int]) -> bool:
    if gpu_name == "b200":  # vLLM gives all of 10.x, such as the B300, the same backends
        return found[0] == 10
    return capability(gpu_name) in (None, found)


def _label(name: str) -> str:
    return name if name[0].isalpha() else f"sm{name.replace('.', '')}"


def _verify(spec: EngineSpec, built: Built) -> str | Skip | None:
    if is_platform(spec.gpu):
        plugin = built.resolved.platform_plugin
        if str(plugin).lower() == spec.gpu:
            return None
        return f"The platform {spec.gpu} was asked for, but vLLM took {plugin or 'one of its own'}."
    if capability(spec.gpu) is None:
        return Skip("inapplicable", "any device was allowed")
    found = built.resolved.capability
    if found is None or not serves(spec.gpu, found):
        return f"A {spec.gpu} GPU was asked for, but vLLM takes its compute capability for {found}."
    return None


AXIS = Axis(name="gpu", default="h100", parse=_parse, label=_label, is_always_in_id=True, verify=_verify)
