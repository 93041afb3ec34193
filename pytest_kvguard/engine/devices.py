"""Which real GPUs there are, where a case runs, and leases that keep two engines off one GPU."""

import contextlib
import importlib.metadata
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from pytest_kvguard.errors import NotRunError, SetupError
from pytest_kvguard.matrix import axes
from pytest_kvguard.matrix.case import Case

_QUERY = ["--query-gpu=index,uuid,compute_cap,memory.used,memory.total,name", "--format=csv,noheader,nounits"]
_IDLE_SHARE = 0.05  # of its memory, which the driver and a display may hold


@dataclass(frozen=True)
class Gpu:
    index: str
    uuid: str
    capability: tuple[int, int] | None
    is_idle: bool
    name: str


@dataclass(frozen=True)
class Placement:
    virtual: bool
    description: str
    candidates: tuple[Gpu, ...] = ()


def visible_gpus() -> list[Gpu]:
    """Those of the caller's CUDA_VISIBLE_DEVICES, and never another."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and visible.strip() in ("", "-1"):
        return []
    gpus = _query()
    if visible is None:
        return gpus
    names = [name.strip() for name in visible.split(",")]
    return [
        gpu
        for name in names
        for gpu in gpus
        if name == gpu.index or (name.startswith("GPU-") and gpu.uuid.startswith(name))
    ]


def _query() -> list[Gpu]:
    has_device = any(Path("/dev").glob("nvidia[0-9]*"))
    if not shutil.which("nvidia-smi") and not has_device:
        return []
    try:
        answer = subprocess.run(
            ["nvidia-smi", *_QUERY], capture_output=True, text=True, timeout=60, check=False
        )
        said = (answer.stdout + answer.stderr).strip()
        # Images built for GPUs carry the tool onto machines that have none.
        if not has_device and ("No devices were found" in said or "couldn't communicate" in said):
            return []
        if answer.returncode:
            raise ValueError(said)
        rows = [
            [field.strip() for field in line.split(",", 5)]
            for line in answer.stdout.splitlines()
            if line.strip()
        ]
        return [
            Gpu(
                index,
                uuid,
                axes.capability(capability),
                not used.isdigit() or int(used) <= _IDLE_SHARE * int(total),
                name,
            )
            for index, uuid, capability, used, total, name in rows
        ]
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        raise SetupError(
            f"A GPU is present but unusable: nvidia-smi says {str(error)!r}. Repair the driver, "
            "or pass --kvguard-device virtual."
        ) from None


def _has_other_accelerator() -> bool:
    return Path("/dev/kfd").exists() or bool(importlib.metadata.entry_points(group="vllm.platform_plugins"))


def place(case: Case, device: str, gpus: list[Gpu]) -> Placement:
    wanted = axes.capability(case.gpu)
    matching = [gpu for gpu in gpus if gpu.capability == (wanted or gpus[0].capability)]
    if device != "virtual":
        if len(matching) >= case.tensor_parallel:
            return Placement(False, matching[0].name, tuple(matching))
        if wanted is None and not gpus and _has_other_accelerator():
            return Placement(False, "the local accelerator")
    if device == "real" or wanted is None:
        present = ", ".join(gpu.name for gpu in gpus) or "no GPU"
        remedy = (
            "leave out --kvguard-device real"
            if wanted
            else "name a GPU to simulate, as in --kvguard-gpu h100"
        )
        raise SetupError(
            f"{case.id} needs {case.tensor_parallel} real {case.gpu} GPU(s), "
            f"and this machine offers {present}. "
            f"Run it where there is one, or {remedy}."
        )
    if case.needs_real_gpu or case.kv_cache_dtype != "auto":
        raise NotRunError(f"it needs a real {case.gpu} GPU")
    return Placement(True, f"virtual {case.gpu}")


@contextlib.contextmanager
def lease(
    candidates: tuple[Gpu, ...], count: int, lock_seconds: float = 7200, memory_seconds: float = 120
) -> Iterator[list[Gpu]]:
    """Takes all `count` or none, so that two cases never hold half of what each needs."""
    lock_deadline, memory_deadline = time.monotonic() + lock_seconds, None
    while True:
        with contextlib.ExitStack() as stack:
            idle = {gpu.uuid for gpu in _query() if gpu.is_idle}
            held, occupied = [], []
            for gpu in candidates:
                lock = FileLock(
                    Path(tempfile.gettempdir(), f"kvguard-{gpu.uuid}.lock"), timeout=0, mode=0o666
                )
                with contextlib.suppress(Timeout):
                    lock.acquire()
                    if gpu.uuid in idle:
                        stack.callback(lock.release)
                        held.append(gpu)
                    else:
                        lock.release()
                        occupied.append(gpu)
                if len(held) == count:
                    yield held
                    return
        # Waiting for another run's lease is normal. Memory that no lease explains is a leak or a stranger.
        memory_deadline = (
            (memory_deadline or time.monotonic() + memory_seconds)
            if len(candidates) - len(occupied) < count
            else None
        )
        if memory_deadline and time.monotonic() > memory_deadline:
            indices = ", ".join(gpu.index for gpu in occupied)
            raise SetupError(
                f"The memory of GPU {indices} is still in use. End what holds it, "
                "or set CUDA_VISIBLE_DEVICES."
            )
        if time.monotonic() > lock_deadline:
            raise SetupError(f"No GPU came free in {lock_seconds:g} s. Another kvguard run holds the lease.")
        time.sleep(0.5)
