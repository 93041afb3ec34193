"""The part of the environment that a rerun needs."""

import os
import re
import shlex

from pytest_kvguard.checkout import choice
from pytest_kvguard.matrix.deployment import line

# These change what is imported, built or chosen. Where caches lie, and which GPUs are free, is the machine's.
# kvguard's own go by name, since those of ci/ may hold a command with a token in it.
_CHANGES_A_RUN = re.compile(
    r"(VLLM|FLASHINFER|TRITON|TORCH|TORCHDYNAMO|TORCHINDUCTOR|PYTORCH|NCCL|UCX|CUBLAS)_\w+"
    r"|KVGUARD_(KERNELS|REHEARSAL)|PYTHONHASHSEED|PYTEST_PLUGINS|HF_HUB_OFFLINE|CC|LD_PRELOAD"
    r"|CUDA_LAUNCH_BLOCKING"
)
_OF_THIS_HOST = re.compile(
    r"\w+_(CACHE_(DIR|ROOT|PATH)|ASSETS_CACHE|HOME|WORKSPACE_BASE)"
    r"|[A-Z]+_(BUILD_)?VERSION"  # as a container's image sets them
)
_NOT_OF_VLLM = re.compile(r"KVGUARD_\w+|PYTHONHASHSEED|PYTEST_PLUGINS|HF_HUB_OFFLINE|CC|LD_PRELOAD")


def _variables() -> dict[str, str]:
    """Secrets are left out."""
    return {
        name: line.without_passwords(value)
        for name, value in sorted(os.environ.items())
        if _CHANGES_A_RUN.fullmatch(name) and not _OF_THIS_HOST.fullmatch(name) and not line.is_secret(name)
    }


def of_vllm() -> dict[str, str]:
    """Those that a script needs, which has nothing of kvguard or of this machine."""
    return {name: value for name, value in _variables().items() if not _NOT_OF_VLLM.fullmatch(name)}


def assignments() -> list[str]:
    """As words for a shell."""
    variables = _variables()
    if paths := choice.users_python_path():
        variables["PYTHONPATH"] = os.pathsep.join(paths)
    return [f"{name}={shlex.quote(value)}" for name, value in variables.items()]
