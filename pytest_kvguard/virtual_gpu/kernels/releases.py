"""Which release of a library is installed, as far as its kernels' rules and their trials go.

The rules were read in two releases of each library. This file imports no torch, as pytest's process asks too.
"""

import functools
from typing import Literal

from packaging.version import InvalidVersion, Version

from pytest_kvguard.support import installation

Era = Literal["older", "between", "newer"]

VLLM, FLASHINFER = "vllm", "flashinfer-python"
OLDER = {VLLM: (0, 24), FLASHINFER: (0, 6, 12)}
NEWER = {VLLM: (0, 35), FLASHINFER: (0, 7, 6)}
_NEWER_TORCH = (2, 14)
# Below these, a version says nothing: a clone with no tags builds vLLM 0.1.dev1, and a fork's tags go stale.
_CREDIBLE = {VLLM: OLDER[VLLM], FLASHINFER: (0, 1)}


def _numbers(library: str) -> tuple[int, ...]:
    """A dev build or a release candidate has the numbers of the release that it leads to."""
    try:
        return Version(installation.version(library)).release
    except InvalidVersion:
        return ()


def _stated(library: str) -> Era | None:
    numbers = _numbers(library)
    if numbers < _CREDIBLE[library]:
        return None
    if numbers[: len(OLDER[library])] <= OLDER[library]:
        return "older"
    return "newer" if numbers >= NEWER[library] else "between"


@functools.cache
def era(library: str) -> Era:
    """vLLM pins FlashInfer and torch, so where one's version says nothing, the others' may."""
    if stated := _stated(library) or _stated(VLLM) or _stated(FLASHINFER):
        return stated
    return "between" if () < _numbers("torch") < _NEWER_TORCH else "newer"


def is_at_most(library: str, release: tuple[int, ...]) -> bool:
    """For a rule that was read in each release up to that one."""
    if _stated(library):
        return _numbers(library)[: len(release)] <= release
    latest = {"older": OLDER[library], "between": NEWER[library]}.get(era(library))
    return latest is not None and latest <= release


def is_current_release() -> bool:
    """The trials call each kernel as the newer release does."""
    return era(VLLM) == "newer"
