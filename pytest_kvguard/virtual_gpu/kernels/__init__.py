"""Torch references for the compiled leaves under vLLM's attention backends, a file per family."""

import os
import pkgutil

from pytest_kvguard.domain.errors import SetupError

_FAMILIES = (
    "cache",
    "swaps",
    "flash_attention",
    "flashinfer",
    "flex",
    "mla",
    "planned_mla",
    "prims_ts",
    "tokenspeed",
    "b12x",
    "hpc",
    "indexer",
    "model_ops",
    "experts",
    "states",
    "kimi",
)


def users_hooks() -> list[str]:
    return os.environ.get("KVGUARD_KERNELS", "").replace(",", " ").split()


def install() -> None:
    from pytest_kvguard.virtual_gpu.kernels.registry import Kernels

    hooks = [f"{__name__}.{family}:register" for family in _FAMILIES]
    for hook in [*hooks, *users_hooks()]:
        try:
            register = pkgutil.resolve_name(hook)
        except (ImportError, AttributeError, ValueError) as error:
            raise SetupError(
                f"Cannot load the kernel hook {hook!r}: {error}. KVGUARD_KERNELS takes module:function."
            ) from error
        register(Kernels())
