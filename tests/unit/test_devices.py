"""Against a stand-in nvidia-smi."""

import os
import tempfile

import pytest

from pytest_kvguard.engine import devices, diagnosis
from pytest_kvguard.errors import MissingKernelError, NotRunError, SetupError
from pytest_kvguard.journal import Raised
from pytest_kvguard.matrix.case import Case


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def set_up(*used, script=None):
        rows = "".join(
            f"echo '{index}, GPU-{index}abc, 9.0, {mib}, 81559, NVIDIA H100'\n"
            for index, mib in enumerate(used)
        )
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script or rows}")
        (tmp_path / "nvidia-smi").chmod(0o755)

    return set_up


@pytest.mark.parametrize(("visible", "indices"), [("2,0", ["2", "0"]), ("GPU-1", ["1"]), ("", [])])
def test_only_the_callers_gpus_are_seen(machine, monkeypatch, visible, indices):
    machine(0, 0, 0)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [gpu.index for gpu in devices.visible_gpus()] == indices


def test_auto_takes_a_matching_gpu_and_real_never_falls_back(machine):
    machine(0)
    gpus = devices.visible_gpus()
    assert not devices.place(Case(gpu="h100"), "auto", gpus).virtual
    assert not devices.place(Case(gpu="local"), "auto", gpus).virtual
    assert devices.place(Case(gpu="b200"), "auto", gpus).virtual
    for case in (Case(gpu="b200"), Case(tensor_parallel=2)):
        with pytest.raises(SetupError, match="offers NVIDIA H100"):
            devices.place(case, "real", gpus)
    with pytest.raises(NotRunError, match="real b200"):
        devices.place(Case(gpu="b200", needs_real_gpu=True), "auto", gpus)


def test_a_broken_driver_is_an_error(machine):
    machine(script="echo 'Failed to initialize NVML: Driver/library version mismatch'; exit 18")
    with pytest.raises(SetupError, match=r"present but unusable.*version mismatch"):
        devices.visible_gpus()


def test_leases_are_exclusive_whole_and_given_back(machine):
    machine(0, 0, 0)
    gpus = tuple(devices.visible_gpus())
    with devices.lease(gpus, 2) as first:
        with pytest.raises(SetupError, match="No GPU came free"), devices.lease(gpus, 2, lock_seconds=0):
            pass
        with devices.lease(gpus, 1) as second:
            assert [gpu.index for gpu in first + second] == ["0", "1", "2"]
    with devices.lease(gpus, 3, lock_seconds=0) as everything:
        assert len(everything) == 3


def test_a_gpu_whose_memory_is_not_free_is_not_leased(machine):
    machine(70_000, 0)
    gpus = tuple(devices.visible_gpus())
    with devices.lease(gpus, 1) as (gpu,):
        assert gpu.index == "1"
    with (
        pytest.raises(SetupError, match="memory of GPU 0 is still in use"),
        devices.lease(gpus, 2, memory_seconds=0),
    ):
        pass


def raised(message, function="get_attn_backend_cls", kind="ValueError"):
    return Raised(types=[kind], message=message, text="", frames=[("/vllm/file.py", function)])


@pytest.mark.parametrize(
    ("block_size", "error", "is_refusal"),
    [
        (16, raised("not valid: ['block_size not supported']"), True),
        (None, raised("not valid: ['compute capability not supported']"), True),
        (None, raised("No common block size for 32", "select_common_block_size"), False),
        (None, raised("not valid: ['block_size not supported']"), False),
        (16, raised("shapes differ", "forward"), False),
        (16, raised("oops", kind="KeyError"), False),
    ],
)
def test_only_a_refusal_of_what_was_asked_for_is_unsupported(block_size, error, is_refusal):
    assert bool(diagnosis.refusal(Case(block_size=block_size), error)) == is_refusal


def test_a_missing_kernel_blames_the_virtual_gpu_and_nothing_else_does():
    missing = raised(
        "Could not run 'acme::decode' with arguments from the 'CPU' backend.", kind="NotImplementedError"
    )
    blame = diagnosis.not_vllms_fault(missing, virtual=True)
    assert isinstance(blame, MissingKernelError)
    assert "acme::decode" in str(blame)
    assert diagnosis.not_vllms_fault(missing, virtual=False) is None
    assert diagnosis.not_vllms_fault(raised("index out of range", "build"), virtual=True) is None
