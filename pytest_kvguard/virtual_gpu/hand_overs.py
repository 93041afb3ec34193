"""Lets the real NIXL library move the virtual GPU's memory between engines on this machine."""

import functools
import importlib.util
import os
import pkgutil
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from pytest_kvguard.support.patching import after, around, returns

_LOOPBACK = {"UCX_NET_DEVICES": "lo", "UCX_TLS": "self,sm,tcp"}
_PROGRESS_MICROSECONDS = 20_000


def install() -> None:
    if importlib.util.find_spec("nixl") is None:
        return
    os.environ.update(_LOOPBACK)
    sys.modules["nixl_ep"] = None  # type: ignore[assignment]  # its expert kernels need the driver to load
    platform = pkgutil.resolve_name("vllm.platforms.cuda:CudaPlatformBase")
    platform.get_nixl_memory_type = classmethod(returns("DRAM"))
    # NIXL is not imported here: vLLM sets UCX's variables first, and most engines have no use for it.
    loader = importlib.import_module("vllm.distributed.nixl_utils")
    if hasattr(loader, "_load_nixl_attr"):
        after(loader, "_load_nixl_attr", _on_load)


def _on_load(_loaded: Any) -> None:
    if bindings := sys.modules.get("nixl._bindings"):
        _rest_between_polls(bindings)


@functools.cache
def _rest_between_polls(bindings: ModuleType) -> None:
    """NIXL's progress thread would spin, and here the engines compute on those same cores."""

    def create(original: Callable[..., Any], name: str, config: Any) -> Any:
        config.pthrDelay = _PROGRESS_MICROSECONDS
        return original(name, config)

    around(bindings, "nixlAgent", create)
