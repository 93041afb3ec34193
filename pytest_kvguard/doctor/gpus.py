"""The GPUs, their driver and their memory."""

import collections
import os
from collections.abc import Iterator

from pytest_kvguard.doctor.need import Need, gibibytes
from pytest_kvguard.domain.errors import NotRunError, SetupError
from pytest_kvguard.engine import devices, leases, nvml
from pytest_kvguard.engine.devices import Gpu, Placement
from pytest_kvguard.matrix.case import Case
from pytest_kvguard.models.store import Survey
from pytest_kvguard.support import installation

Placed = list[tuple[Case, Placement]]
# An engine argument with one of these in its name changes how much of the weights a GPU holds.
_MOVES_WEIGHTS = ("offload", "quantization", "parallel", "load_format", "hf_overrides")


def driver_version() -> str | None:
    try:
        return nvml.read().driver
    except nvml.DriverError:
        return None


def place(cases: list[Case], device: str, patience: float) -> tuple[Placed, list[Need]]:
    """The cases that can run here, each with where."""
    try:
        gpus = [] if device == "virtual" else devices.visible_gpus()
    except SetupError as error:
        return [], [Need("driver", "lacking", str(error))]
    placed: Placed = []
    left_out: list[Case] = []
    refusals: list[str] = []
    for case in cases:
        try:
            placed.append((case, devices.place(case, device, gpus)))
        except NotRunError:
            left_out.append(case)
        except SetupError as error:
            refusals.append(str(error))
    needs = [Need("GPU", "lacking", refusals[0]) if refusals else _coverage(placed, left_out, gpus, device)]
    real = dict.fromkeys((at.candidates, case.spec.gpus) for case, at in placed if at.candidates)
    if real:
        needs.append(_driver())
    for candidates, count in real:
        needs += _in_use(candidates, count, patience)
        patience = 0 if needs[-1].state == "lacking" else patience
    return placed, needs


def _coverage(placed: Placed, left_out: list[Case], gpus: list[Gpu], device: str) -> Need:
    counts = collections.Counter(placement.description for _, placement in placed)
    shares = ", ".join(f"{count} on {description}" for description, count in counts.items())
    found = "as asked, none is used" if device == "virtual" else f"found {devices.describe(gpus)}"
    text = f"{found}. Cases: {shares or 'none can run'}."
    if not left_out:
        return Need("GPU", "ok", text)
    kinds = " or ".join(dict.fromkeys(case.spec.gpu for case in left_out))
    text += f" {len(left_out)} more need a real {kinds} GPU, and would not be run."
    if device == "virtual":
        return Need("GPU", "ok", text)
    return Need("GPU", "partial", f"{text} Use a machine that has one, and check CUDA_VISIBLE_DEVICES.")


def _driver() -> Need:
    inventory, built_for = nvml.read(), installation.torch_cuda()
    if built_for is None:
        return Need("driver", "lacking", "This torch was built without CUDA. Install vLLM's CUDA build.")
    runs = ".".join(map(str, inventory.cuda or ["?"]))
    text = f"{inventory.driver}, for CUDA {runs}; torch was built for {built_for}."
    has_newer_libraries = os.environ.get("VLLM_ENABLE_CUDA_COMPATIBILITY", "").lower() in ("1", "true")
    if inventory.cuda and inventory.cuda[0] < built_for.major and not has_newer_libraries:
        remedy = f"Upgrade the driver, or install a vLLM built for CUDA {inventory.cuda[0]}."
        return Need("driver", "lacking", f"{text} {remedy}")
    return Need("driver", "ok", text)


def _in_use(candidates: tuple[Gpu, ...], count: int, patience: float) -> list[Need]:
    try:
        with leases.lease(candidates, count, lock_seconds=0, memory_seconds=patience):
            return []
    except leases.GpuLeasedError:
        return [Need("GPU", "ok", "Another kvguard run holds its lease, so cases would wait their turn.")]
    except SetupError as error:
        return [Need("GPU", "lacking", str(error))]


def memory(placed: Placed, surveys: dict[str, Survey]) -> Iterator[Need]:
    """Only what cannot fit at all: the weights, and a pool whose size the case names."""
    for case, placement in placed:
        if not placement.candidates or case.spec.model not in surveys:
            continue
        pool = case.spec.engine.get("kv_cache_memory_bytes")
        wanted = _weights_on_each_gpu(case, surveys[case.spec.model]) + (pool if isinstance(pool, int) else 0)
        has = placement.candidates[0].memory
        if has and wanted > has:
            yield Need(
                "GPU memory",
                "lacking",
                f"{case.spec.model} needs over {gibibytes(wanted)} on each GPU, "
                f"and {placement.description} has {gibibytes(has)}. "
                "Use a larger GPU or --kvguard-tensor-parallel, or leave it out with -k.",
            )


def _weights_on_each_gpu(case: Case, survey: Survey) -> float:
    if any(word in argument for argument in case.spec.engine for word in _MOVES_WEIGHTS):
        return 0
    is_halved = "float32" in (survey.config.get("dtype"), survey.config.get("torch_dtype"))
    return survey.weight_bytes / case.spec.tensor_parallel / (2 if is_halved else 1)
