"""Which real GPUs the caller may use, and where a case runs."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from pytest_kvguard.domain.errors import NotRunError, SetupError
from pytest_kvguard.domain.spec import EngineSpec
from pytest_kvguard.engine import nvml
from pytest_kvguard.engine.leases import lease
from pytest_kvguard.engine.nvml import Gpu
from pytest_kvguard.matrix.axes import gpu as gpu_axis
from pytest_kvguard.matrix.case import Case
from pytest_kvguard.support import installation

__all__ = ["Gpu", "Placement", "describe", "environment", "lease", "place", "share", "visible_gpus"]

_CUDA_ORDER_SECONDS = 60


@dataclass(frozen=True)
class Placement:
    virtual: bool
    description: str
    candidates: tuple[Gpu, ...] = ()

    @property
    def capability(self) -> tuple[int, int] | None:
        """That of the real NVIDIA GPUs, if these are such."""
        return self.candidates[0].capability if self.candidates else None


def visible_gpus() -> list[Gpu]:
    """Those of the caller's CUDA_VISIBLE_DEVICES, and never another. With none named, the largest first."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and visible.strip() in ("", "-1"):
        return []
    gpus = nvml.read().gpus
    if visible is None:
        chosen = sorted(gpus, key=lambda gpu: -(gpu.memory or 0))
    else:
        chosen = _named(gpus, [name.strip() for name in visible.split(",")])
    return [gpu for gpu in chosen if gpu.capability]


def _named(gpus: list[Gpu], names: list[str]) -> list[Gpu]:
    # CUDA counts the fastest first and NVML by PCI address, which agree only among GPUs of one kind.
    is_mixed = len({(gpu.name, gpu.capability) for gpu in gpus}) > 1 and len({gpu.index for gpu in gpus}) > 1
    if is_mixed and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID" and names[0].isdecimal():
        return [gpu for uuid in _ask_cuda() for gpu in gpus if gpu.uuid.endswith(uuid)]
    chosen: list[Gpu] = []
    for name in names:
        if name.isdecimal():
            matches = [gpu for gpu in gpus if int(gpu.index) == int(name)][:1]  # of its slices, the first
        else:
            matches = [gpu for gpu in gpus if name.startswith(("GPU-", "MIG-")) and gpu.uuid.startswith(name)]
        if len(matches) != 1 or matches[0] in chosen:
            break  # CUDA too stops at the first name that it cannot use
        chosen += matches
    return chosen


def _ask_cuda() -> list[str]:
    """In a process of its own, since CUDA does not survive a fork."""
    command = [sys.executable, "-P", "-m", "pytest_kvguard.engine.cuda_order"]
    try:
        answer = subprocess.run(
            command, capture_output=True, text=True, timeout=_CUDA_ORDER_SECONDS, check=True
        )
    except subprocess.SubprocessError:
        raise SetupError(
            "This machine's GPUs differ, and CUDA did not say which ones CUDA_VISIBLE_DEVICES names. "
            "Name them by UUID, or set CUDA_DEVICE_ORDER=PCI_BUS_ID to count as nvidia-smi does."
        ) from None
    return answer.stdout.split()


def environment(gpus: list[Gpu]) -> dict[str, str]:
    """Points a process at these GPUs."""
    return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": ",".join(map(_cuda_name, gpus))}


def share(variables: dict[str, str], part: slice) -> dict[str, str]:
    """Narrows what `environment` gave to some of its GPUs."""
    names = variables["CUDA_VISIBLE_DEVICES"].split(",")
    return {**variables, "CUDA_VISIBLE_DEVICES": ",".join(names[part])}


def _cuda_name(gpu: Gpu) -> str:
    """Its index where that is enough, since older vLLMs read nothing else."""
    if not gpu.is_slice:
        return gpu.index
    was_named = "MIG-" in os.environ.get("CUDA_VISIBLE_DEVICES", "")
    return gpu.uuid if was_named or len(nvml.read().gpus) > 1 else gpu.index


def _has_other_accelerator() -> bool:
    return Path("/dev/kfd").exists() or bool(installation.plugins("platform"))


def _serves(gpu: Gpu, spec: EngineSpec) -> bool:
    if gpu.capability is None or (gpu.is_slice and spec.gpus > 1):  # slices cannot talk by NCCL
        return False
    return gpu_axis.serves(spec.gpu, gpu.capability)


def _candidates(spec: EngineSpec, gpus: list[Gpu]) -> tuple[Gpu, ...]:
    """The first kind that there are enough of. One kind, so that a report can name what a case ran on."""
    kinds: dict[object, list[Gpu]] = {}
    for gpu in gpus:
        if _serves(gpu, spec):
            kinds.setdefault((gpu.name, gpu.capability), []).append(gpu)
    return next((tuple(kind) for kind in kinds.values() if len(kind) >= spec.gpus), ())


def place(case: Case, device: str, gpus: list[Gpu]) -> Placement:
    spec = case.spec
    can_simulate = gpu_axis.capability(spec.gpu) is not None
    if device != "virtual":
        if gpu_axis.is_platform(spec.gpu):
            return Placement(False, f"the platform {spec.gpu}")
        if candidates := _candidates(spec, gpus):
            return Placement(False, candidates[0].name, candidates)
        if not can_simulate and not gpus and _has_other_accelerator():
            return Placement(False, "the local accelerator")
    if device == "real" or not can_simulate:
        remedies = ["Run it where there is one"]
        if gpus and can_simulate and spec.gpus == 1:
            remedies.append(f"pass --kvguard-gpu {_capability_text(gpus[0])}")
        remedies.append(
            "leave out --kvguard-device real"
            if can_simulate
            else "name a GPU to simulate, as in --kvguard-gpu h100"
        )
        raise SetupError(
            f"{spec.id} needs {spec.gpus} real {spec.gpu} GPU(s), "
            f"and this machine offers {describe(gpus)}. {', or '.join(remedies)}."
        )
    if case.ask.needs_real_gpu:
        raise NotRunError(f"it needs a real {spec.gpu} GPU")
    return Placement(True, f"virtual {spec.gpu}")


def describe(gpus: list[Gpu]) -> str:
    names = [f"{gpu.name} ({_capability_text(gpu)})" for gpu in gpus]
    counted = [name if names.count(name) == 1 else f"{names.count(name)} x {name}" for name in names]
    return ", ".join(dict.fromkeys(counted)) or "no GPU"


def _capability_text(gpu: Gpu) -> str:
    return ".".join(map(str, gpu.capability or ()))
