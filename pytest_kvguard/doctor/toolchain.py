"""The compilers and kernel packages. Without them vLLM crashes, or quietly runs other kernels."""

import importlib.util
import os
import re
import shutil
import subprocess
import sysconfig
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from packaging.version import Version

from pytest_kvguard.doctor.gpus import Placed
from pytest_kvguard.doctor.need import Need
from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.matrix.case import Case
from pytest_kvguard.models import families
from pytest_kvguard.models.store import Survey
from pytest_kvguard.models.twins import shrink
from pytest_kvguard.support import installation

Variables = Mapping[str, str]
_TOOL_SECONDS = 30
_GET_KERNELS = "Run `flashinfer download-kernels`"


@dataclass(frozen=True)
class Nvcc:
    path: Path
    version: Version


class _Demand(NamedTuple):
    own_variables: tuple[tuple[str, str], ...]
    capability: tuple[int, int]
    uses_flashinfer: bool
    uses_deep_gemm: bool


def needs(placed: Placed, surveys: dict[str, Survey]) -> Iterator[Need]:
    real = [(case, placement.capability) for case, placement in placed if placement.capability]
    if real or any(placement.virtual for _, placement in placed):
        yield _c_compiler(for_triton=bool(real))
    # A case's own variables may point at another toolkit.
    demands = dict.fromkeys(
        _Demand(
            own_variables=tuple(sorted(case.spec.env.items())),
            capability=capability,
            uses_flashinfer=_uses_flashinfer(case, capability),
            uses_deep_gemm=_uses_deep_gemm(surveys.get(case.spec.model)),
        )
        for case, capability in real
    )
    for own_variables, capability, uses_flashinfer, uses_deep_gemm in demands:
        variables = {**os.environ, **dict(own_variables)}
        if uses_deep_gemm:
            yield _nvcc(variables, Version("12.9"))
        if uses_flashinfer:
            yield from _flashinfer(variables, capability)
        elif _has_cubins(variables) and variables.get("VLLM_USE_FLASHINFER_SAMPLER") != "0":
            yield from _builds(variables, capability)  # vLLM then takes FlashInfer's sampler, and warms it up


def _uses_flashinfer(case: Case, capability: tuple[int, int]) -> bool:
    """From Blackwell on, vLLM also prefers it for `auto`, for MLA's prefill and for experts."""
    model = families.describe(case.spec.model)
    is_plain = model.is_generated and not model.has_latent_cache
    is_preferred = capability[0] >= 10 and (case.spec.backend == "auto" or not is_plain)
    return case.spec.backend.startswith("FLASHINFER") or is_preferred


def _uses_deep_gemm(survey: Survey | None) -> bool:
    """The sparse indexer does, whatever the backend."""
    return survey is not None and "index_topk" in shrink.text_part(survey.config)


def _c_compiler(for_triton: bool) -> Need:
    try:
        command = installation.c_compiler()
    except SetupError as error:
        return Need("C compiler", "lacking", str(error))
    # Triton builds a Python extension for its launchers.
    source = "#include <Python.h>\n" if for_triton else "int kvguard;\n"
    flags = ["-shared", "-fPIC", "-I", sysconfig.get_path("include"), "-xc", "-", "-o", os.devnull]
    if _output([*command, *flags], source) is None:
        packages = "gcc python3-dev" if for_triton else "gcc"
        what = "a file that includes Python.h" if for_triton else "a file"
        remedy = f"Install what it lacks (apt-get install {packages}), or point CC at another."
        return Need("C compiler", "lacking", f"{command[0]} cannot build {what}. {remedy}")
    return Need("C compiler", "ok", str(shutil.which(command[0])))


def find_nvcc(variables: Variables = os.environ) -> Nvcc | None:
    """Where FlashInfer and DeepGEMM look. The one in NVIDIA's wheel is not on their way."""
    if home := variables.get("CUDA_HOME") or variables.get("CUDA_PATH"):
        path = Path(home, "bin", "nvcc")
    else:
        path = Path(shutil.which("nvcc", path=variables.get("PATH")) or "/usr/local/cuda/bin/nvcc")
    release = re.search(r"release (\d+\.\d+)", _output([str(path), "--version"]) or "")
    return Nvcc(path, Version(release[1])) if release else None


def _nvcc(variables: Variables, oldest: Version) -> Need:
    nvcc = find_nvcc(variables)
    remedy = "Install a CUDA toolkit that is new enough, and point CUDA_HOME at it."
    if nvcc is None:
        places = "CUDA_HOME, CUDA_PATH, PATH or /usr/local/cuda, whichever comes first"
        return Need(
            "nvcc", "lacking", f"Kernels are built on first use, and no nvcc is in {places}. {remedy}"
        )
    if nvcc.version < oldest:
        return Need("nvcc", "lacking", f"{nvcc.path} is {nvcc.version}, and {oldest} is needed. {remedy}")
    if not shutil.which(variables.get("CXX") or "c++", path=variables.get("PATH")):
        return Need("nvcc", "lacking", "It needs a C++ compiler. Install one (apt-get install g++).")
    return Need("nvcc", "ok", f"{nvcc.version}, at {nvcc.path}")


def _flashinfer(variables: Variables, capability: tuple[int, int]) -> Iterator[Need]:
    if not importlib.util.find_spec("flashinfer"):
        yield Need("FlashInfer", "lacking", "Install the flashinfer-python that your vLLM pins.")
        return
    yield from _builds(variables, capability)
    name = "FlashInfer's cubins"
    if importlib.util.find_spec("flashinfer_cubin"):
        yield _kernel_package(name, "flashinfer-cubin", variables)
    elif _has_cubins(variables):
        yield Need(name, "ok", "VLLM_HAS_FLASHINFER_CUBIN vouches for them")
    else:
        yield Need(
            name,
            "lacking",
            "flashinfer-cubin is not installed, so vLLM may run other kernels than its users get. "
            f"{_GET_KERNELS}, or set VLLM_HAS_FLASHINFER_CUBIN=1 to have FlashInfer fetch each from NVIDIA.",
        )


def _has_cubins(variables: Variables) -> bool:
    return variables.get("VLLM_HAS_FLASHINFER_CUBIN") == "1" or bool(
        importlib.util.find_spec("flashinfer_cubin")
    )


def _builds(variables: Variables, capability: tuple[int, int]) -> Iterator[Need]:
    if importlib.util.find_spec("flashinfer_jit_cache"):  # its kernels, built already
        yield _kernel_package("FlashInfer's builds", "flashinfer-jit-cache", variables)
    else:
        yield _nvcc(variables, _oldest_nvcc(capability))
        yield _ninja(variables)


def _oldest_nvcc(capability: tuple[int, int]) -> Version:
    if capability < (10, 0):
        return Version("12.0")
    return Version("12.8" if capability[1] == 0 else "12.9")


def _ninja(variables: Variables) -> Need:
    if path := shutil.which("ninja", path=variables.get("PATH")):
        return Need("ninja", "ok", path)
    remedy = "Activate the environment that has it, or install it (uv pip install ninja)."
    return Need(
        "ninja", "lacking", f"FlashInfer builds its kernels with ninja, which is not on PATH. {remedy}"
    )


def _kernel_package(name: str, package: str, variables: Variables) -> Need:
    version, wanted = (
        installation.version(each).partition("+")[0] for each in (package, "flashinfer-python")
    )
    is_checked = "unknown" not in (version, wanted) and not variables.get("FLASHINFER_DISABLE_VERSION_CHECK")
    if is_checked and version != wanted:
        return Need(name, "lacking", f"{package} is {version}, but FlashInfer is {wanted}. {_GET_KERNELS}.")
    return Need(name, "ok", f"{package} {version}")


def _output(command: list[str], text: str = "") -> str | None:
    """None if the command is missing or fails."""
    try:
        return subprocess.run(
            command, input=text, capture_output=True, text=True, timeout=_TOOL_SECONDS, check=True
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return None
