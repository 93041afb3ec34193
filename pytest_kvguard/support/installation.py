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
from typing import Literal

from packaging.version import InvalidVersion, Version

from pytest_kvguard.domain.errors import SetupError

TESTED_RELEASES = ("0.24.0", "0.26.0", "0.29.0", "0.33.0", "0.35.0", "0.36.0")
_OLDEST = (0, 24)
KERNEL_BUILD_FLAG = "-DKVGUARD_KERNEL"  # by which a compiler is known to be building for the virtual GPU
_RUNNER_FILES = {"v1": "v1/worker/gpu_model_runner.py", "v2": "v1/worker/gpu/model_runner.py"}
# Shipped suites name these. On a release without one, its cases are not run.
NEWER_BACKENDS = frozenset(
    {
        "B12X",
        "FLASH_ATTN_MLA_SPARSE",
        "FLASH_ATTN_MLA_SPARSE_FA4",
        "FLASHINFER_MLA_SPARSE_SM90",
        "FLASHINFER_MLA_SPARSE_SM120",
        "FLASH_ATTN_DIFFKV",
        "FLASHINFER_TS",
        "HPC_ATTN",
        "TRITON_ATTN_DIFFKV",
        "TRITON_FLASH_ATTN",
        "TURBOQUANT",
        "ULTRAQUANT",
    }
)
_HAS_NEWER_SETTINGS = "0.35"
_NEWER_SETTINGS = frozenset(  # likewise
    {
        "async_scheduling_depth",
        "cache_aware_admission_threshold",
        "cache_aware_admission_window",
        "dcp_q_replicate",
        "ec_events_config",
        "enable_extensible_kv_cache",
        "enable_mamba_shared_prefix_checkpoint",
        "encoder_cache_size",
        "long_prefill_token_threshold_adaptive",
        "max_async_kv_loads_per_step",
        "max_num_active_seqs",
        "max_num_inflight_kv_loads",
        "max_num_scheduled_tokens",
        "pp_microbatch_min_tokens",
        "prefix_cache_retention_interval",
        "prefix_match_unit",
        "replayssm_buffer_len",
        "use_replayssm",
    }
)


def has_vllm() -> bool:
    return importlib.util.find_spec("vllm") is not None


def vllm_folder() -> Path:
    spec = importlib.util.find_spec("vllm")
    if spec is None or spec.origin is None:
        raise SetupError("vLLM is not installed here. Install it, or your fork: uv pip install vllm")
    return Path(spec.origin).parent


def vllm_source() -> Path:
    """Where its Python files really lie, which for a checkout is not where they are imported from."""
    return source_of(vllm_folder())


def built_folder() -> Path:
    """Where the compiled files are. For a checkout that runs over a wheel, that is the wheel's."""
    return (vllm_folder() / "_version.py").resolve().parent


def source_of(package: Path) -> Path:
    return (package / "__init__.py").resolve().parent


@functools.cache
def version(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "unknown"


def vllm_release() -> Version | None:
    """The nearest one. A build between releases is numbered after the next patch, as 0.35.1rc1.dev9 is."""
    try:
        found = Version(version("vllm"))
    except InvalidVersion:
        return None
    patch = max(found.micro - 1, 0) if found.is_devrelease else found.micro
    return Version(f"{found.major}.{found.minor}.{patch}")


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


def backends() -> frozenset[str] | None:
    """The attention backends that this vLLM names, or None if it keeps them somewhere else."""
    return _members(vllm_folder() / "v1/attention/backends/registry.py", "AttentionBackendEnum")


def predates_setting(name: str) -> bool:
    """Whether this release is too old for that engine argument. A later one may have lost it by mistake."""
    if name not in _NEWER_SETTINGS or not is_before(_HAS_NEWER_SETTINGS):
        return False
    settings = _members(vllm_folder() / "engine/arg_utils.py", "EngineArgs")
    return settings is not None and name not in settings


def fails_loads_by_request() -> bool:
    """Older releases take only a list of failed blocks, and that only for one KV group."""
    fields = _members(vllm_folder() / "v1/outputs.py", "KVConnectorOutput")
    return fields is None or "failed_recving" in fields


@functools.cache
def _members(file: Path, class_name: str) -> frozenset[str] | None:
    try:
        module = ast.parse(file.read_bytes())
    except (FileNotFoundError, SyntaxError):  # an engine will say what is wrong with it
        return None
    for node in module.body:
        if isinstance(node, ast.ClassDef) and node.name == class_name:
            targets = [line.targets[0] for line in node.body if isinstance(line, ast.Assign)]
            targets += [line.target for line in node.body if isinstance(line, ast.AnnAssign)]
            return frozenset(target.id for target in targets if isinstance(target, ast.Name))
    return None


def plugins(kind: Literal["general", "platform"]) -> list[str]:
    """The names of the vLLM plugins that other packages bring."""
    found = importlib.metadata.entry_points(group=f"vllm.{kind}_plugins")
    return sorted(
        each.name for each in found if each.module.partition(".")[0] not in ("vllm", "pytest_kvguard")
    )


def may_have_other_backends() -> bool:
    """Only vLLM's own process can tell which a plugin registers."""
    return bool(plugins("general") or plugins("platform"))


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
