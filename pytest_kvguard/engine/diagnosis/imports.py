"""Tells a module of vLLM's that is broken from a library that this machine lacks."""

import re

from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.support.journal import BackendLoad
from pytest_kvguard.support.raised import Raised

_COMPILED = re.compile(r"\.(\w*_)?_?C(_\w+)?$")  # such as vllm._C and vllm._flashmla_C
_ASKS_FOR_A_LIBRARY = re.compile(r"\b(install|installed|requires)\b", re.IGNORECASE)
_REMEDY = "Install the version that this vLLM requires (`uv pip check` lists what is amiss)."


def of_exception(raised: Raised) -> SetupError | None:
    """The error to give, if it was not vLLM's own Python that failed to import."""
    origin = raised.origin
    if library := _failed_library(origin):
        return SetupError(f"{library} cannot be imported on this machine: {origin.summary}\n{_REMEDY}")
    return None


def _failed_library(raised: Raised) -> str | None:
    for frame in reversed(raised.frames):
        if frame.is_vllms or frame.is_kvguards:
            break
        if frame.function == "<module>":  # it failed in its own import
            return frame.module
    if not raised.is_a("ImportError"):
        return None
    name = raised.import_name
    if name is None:
        return "A library that vLLM needs" if _ASKS_FOR_A_LIBRARY.search(raised.message) else None
    is_python_of_ours = name.partition(".")[0] in ("vllm", "pytest_kvguard") and not _COMPILED.search(name)
    return None if is_python_of_ours else name


def passed_over(loads: list[BackendLoad], chosen: set[str]) -> BackendLoad | None:
    """The first backend that failed to import, and that vLLM would have preferred to those it chose.

    vLLM tries backends in its order of preference. Among MLA's prefill backends it stops at its choice.
    """
    has_reached_choice = False
    for load in loads:
        is_attention = load.kind == "attention"
        if load.failure and not (is_attention and has_reached_choice):
            return load
        if is_attention and load.name in chosen:
            has_reached_choice = True
    return None
