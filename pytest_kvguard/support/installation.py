"""What is installed here, found without importing it."""

import ast
import functools
import importlib.metadata
import importlib.util
import os
import re
import shlex
import shutil
from pathlib import Path

from packaging.version import InvalidVersion, Version

from pytest_kvguard.domain.errors import SetupError

TESTED_RELEASES = ("0.24.0", "0.26.0", "0.29.0", "0.33.0", "0.35.0")
_OLDEST = (0, 24)
KERNEL_BUILD_FLAG = "-DKVGUARD_KERNEL"  # by which a compiler is known to be building for the virtual GPU
_RUNNER_FILES = {"v1": "v1/worker/gpu_model_runner.py", "v2": "v1/worker/gpu/model_runner.py"}


def has_vllm() -> bool:
    return importlib.util.find_spec("vllm") is not None


def vllm_folder() -> Path:
    spec = importlib.util.find_spec("vllm")
    if spec is None or spec.origin is None:
        raise SetupError("vLLM is not installed here. Install it, or your fork: uv pip install vllm")
    return Path(spec.origin).parent


@functools.cache
def version(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "unknown"


def vllm_release() -> Version | None:
    try:
        return Version(version("vllm"))
    except InvalidVersion:
        return None


def is_before(release: str) -> bool:
    """A version below the oldest tested one says nothing: a clone with no tags builds 0.1.dev1."""
    found = vllm_release()
    return found is not None and _OLDEST <= found.release < Version(release).release


def torch_cuda() -> Version | None:
    """The CUDA that torch was built for."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    source = Path(spec.origin).with_name("version.py").read_text(encoding="utf-8")
    built_for = re.search(r"^cuda\b.*= ['\"]([0-9.]+)", source, re.MULTILINE)
    return Version(built_for[1]) if built_for else None


def runners() -> tuple[str, ...]:
    """The runner generations this vLLM has, oldest first."""
    return tuple(name for name, file in _RUNNER_FILES.items() if (vllm_folder() / file).exists())


@functools.cache
def backends() -> frozenset[str] | None:
    """The attention backends that this vLLM names, or None if it keeps them somewhere else."""
    registry = vllm_folder() / "v1/attention/backends/registry.py"
    if not registry.exists():
        return None
    for node in ast.parse(registry.read_bytes()).body:
        if isinstance(node, ast.ClassDef) and node.name == "AttentionBackendEnum":
            members = (line.targets[0] for line in node.body if isinstance(line, ast.Assign))
            return frozenset(member.id for member in members if isinstance(member, ast.Name))
    return None


def c_compiler() -> list[str]:
    command = shlex.split(os.environ.get("CC") or "cc")
    if not shutil.which(command[0]):
        raise SetupError(
            f"The virtual GPU needs a C compiler, as does Triton, and {command[0]!r} was not found. "
            "Install one (apt-get install gcc), or point CC at one."
        )
    return command


def suites_folder() -> Path:
    """Inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / "suites" if (package / "suites").is_dir() else package.parent / "suites"


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kvguard"
    return Path(os.environ.get("KVGUARD_CACHE") or default)


def kernel_cache_folder() -> Path:
    """One for each user, since code is loaded from it."""
    return cache_folder().absolute() / f"kernels-{os.getuid()}"
