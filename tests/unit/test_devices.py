"""Placement and leases, on simulated machines."""

import dataclasses
import threading
import time

import pynvml
import pytest
from machines import Card

from pytest_kvguard.domain.ask import RunSettings
from pytest_kvguard.domain.errors import NotRunError, SetupError
from pytest_kvguard.engine import devices
from pytest_kvguard.engine.runtime import Runtime
from pytest_kvguard.matrix.case import Case

B200 = Card("NVIDIA B200", (10, 0), 180)
B300 = Card("NVIDIA B300", (10, 3), 288)


def indices():
    return [gpu.index for gpu in devices.visible_gpus()]


def slices(count):
    return tuple(Card("NVIDIA H200 MIG 1g.18gb", memory=16) for _ in range(count))


@pytest.mark.parametrize(
    ("visible", "expected"),
    [
        ("2,0", ["2", "0"]),
        (" 2, 0", ["2", "0"]),
        ("GPU-b", ["1"]),
        ("GPU-", []),
        ("", []),
        ("0,-1,1", ["0"]),
        ("1,7,2", ["1"]),
    ],
)
def test_only_the_callers_gpus_are_seen(machine, monkeypatch, visible, expected):
    machine.has(*(Card(identity=letter * 8) for letter in "abc"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert indices() == expected


def test_auto_takes_a_matching_gpu_and_real_never_falls_back(machine):
    machine.has(Card())
    gpus = devices.visible_gpus()
    assert not devices.place(Case(gpu="h100"), "auto", gpus).virtual
    assert not devices.place(Case(gpu="local"), "auto", gpus).virtual
    assert devices.place(Case(gpu="b200"), "auto", gpus).virtual
    for case in (Case(gpu="b200"), Case(tensor_parallel=2)):
        with pytest.raises(SetupError, match="offers NVIDIA H100"):
            devices.place(case, "real", gpus)
    with pytest.raises(NotRunError, match="real b200"):
        devices.place(Case(gpu="b200", needs_real_gpu=True), "auto", gpus)


def test_a_b300_runs_b200_cases_under_its_own_name_but_not_those_for_exactly_10_0(machine):
    machine.has(B300)
    gpus = devices.visible_gpus()
    placement = devices.place(Case(gpu="b200"), "auto", gpus)
    assert (placement.virtual, placement.description, placement.capability) == (False, B300.name, (10, 3))
    with pytest.raises(SetupError, match=r"--kvguard-gpu 10\.3"):
        devices.place(Case(gpu="10.0"), "real", gpus)


def test_a_broken_driver_is_an_error_and_a_library_with_no_driver_is_no_gpu(machine):
    machine.has(Card(), status=pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)
    with pytest.raises(SetupError, match=r"present but unusable.*version mismatch"):
        devices.visible_gpus()
    machine.has(Card(lost=True))
    with pytest.raises(SetupError, match=r"present but unusable.*lost"):
        devices.visible_gpus()
    machine.has(status=pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
    assert indices() == []


def test_a_card_that_does_not_answer_keeps_no_other_from_running(machine):
    machine.has(Card("Old", (0, 0), 2), Card(lost=True), Card(memory=0))
    assert indices() == ["2"]
    with devices.lease(tuple(devices.visible_gpus()), 1) as leased:
        assert devices.environment(leased)["CUDA_VISIBLE_DEVICES"] == "2"


def test_a_named_mig_slice_is_passed_through(machine, monkeypatch):
    busy, ours = Card(memory=16, used=15), *slices(1)
    machine.has(Card(slices=(busy, ours)))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", f"MIG-{ours.identity}")
    placement = devices.place(Case(gpu="h100"), "real", devices.visible_gpus())
    assert placement.description == ours.name
    with devices.lease(placement.candidates, 1, memory_seconds=0) as leased:
        assert devices.environment(leased)["CUDA_VISIBLE_DEVICES"] == f"MIG-{ours.identity}"


def test_slices_are_leased_one_by_one_and_never_joined(machine):
    machine.has(Card(slices=slices(2)))
    gpus = devices.visible_gpus()
    with devices.lease(tuple(gpus), 1) as first, devices.lease(tuple(gpus), 1, lock_seconds=0) as second:
        names = [devices.environment(leased)["CUDA_VISIBLE_DEVICES"] for leased in (first, second)]
    assert names == [gpu.uuid for gpu in gpus]
    assert devices.place(Case(tensor_parallel=2), "auto", gpus).virtual


def test_a_containers_only_slice_goes_by_its_index(machine):
    machine.has(Card(slices=slices(1)))
    assert devices.environment(devices.visible_gpus())["CUDA_VISIBLE_DEVICES"] == "0"


def test_on_a_mixed_machine_indices_are_read_in_cudas_order(machine, monkeypatch):
    machine.has(Card(), B200)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    machine.has_cuda()
    (gpu,) = devices.visible_gpus()
    assert gpu.name == B200.name
    assert devices.environment([gpu]) == {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": "1"}
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert indices() == ["0"]


def test_an_order_that_cuda_will_not_give_is_never_guessed(machine, monkeypatch):
    machine.has(Card(), B200)
    machine.has_cuda()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5")
    with pytest.raises(SetupError, match="CUDA_DEVICE_ORDER=PCI_BUS_ID"):
        devices.visible_gpus()


def test_on_a_mixed_machine_a_case_gets_one_kind_and_local_is_the_largest(machine):
    machine.has(Card("NVIDIA T400", (7, 5), 4), Card("NVIDIA H200", memory=141), Card(), Card(), B200)
    gpus = devices.visible_gpus()
    assert devices.place(Case(gpu="local"), "auto", gpus).description == B200.name
    pair = devices.place(Case(gpu="h100", tensor_parallel=2), "real", gpus)
    assert [gpu.index for gpu in pair.candidates] == ["2", "3"]


def test_leases_are_exclusive_whole_and_given_back(machine):
    machine.has(Card(), Card(), Card())
    gpus = tuple(devices.visible_gpus())
    with devices.lease(gpus, 2) as first:
        with pytest.raises(SetupError, match="No GPU came free"), devices.lease(gpus, 2, lock_seconds=0):
            pass
        with devices.lease(gpus, 1) as second:
            assert [gpu.index for gpu in first + second] == ["0", "1", "2"]
    with devices.lease(gpus, 3, lock_seconds=0) as everything:
        assert len(everything) == 3
    assert len(list((machine.folder / "locks").iterdir())) == 3


def test_a_gpu_whose_memory_is_not_free_is_not_leased(machine):
    machine.has(Card(used=70), Card())
    gpus = tuple(devices.visible_gpus())
    with devices.lease(gpus, 1) as (gpu,):
        assert gpu.index == "1"
    with (
        pytest.raises(SetupError, match="memory of GPU 0 is still in use"),
        devices.lease(gpus, 2, memory_seconds=0),
    ):
        pass


def test_an_engine_starting_in_another_container_is_left_alone(machine):
    first, second = Card(), Card(used=1, process=7)
    machine.has(first, second)
    gpus = tuple(devices.visible_gpus())
    machine.has(dataclasses.replace(first, used=0.5, process=4242), second)
    with devices.lease(gpus, 1) as (gpu,):
        assert gpu.index == "1"  # what was there from the start is no engine


def test_a_process_that_stays_small_is_waited_for_once(machine):
    card, residents = Card(), set()
    machine.has(card)
    gpus = tuple(devices.visible_gpus())
    machine.has(dataclasses.replace(card, used=0.5, process=4242))
    waits = []
    for _ in range(2):
        started = time.monotonic()
        with devices.lease(gpus, 1, memory_seconds=1, residents=residents):
            waits.append(time.monotonic() - started)
    assert waits[0] >= 1 > waits[1]


def test_a_stranger_is_waited_for_once_in_a_run_and_again_after_it_has_left(machine, tmp_path):
    card = Card()
    taken = dataclasses.replace(card, used=70)
    machine.has(taken)
    workers = [Runtime(tmp_path, RunSettings()) for _ in range(2)]
    placement = workers[0].place(Case())
    waits = []
    for worker in workers:
        started = time.monotonic()
        with pytest.raises(SetupError, match="still in use"), worker.lease(placement, 1, memory_seconds=1):
            pass
        waits.append(time.monotonic() - started)
    assert waits[0] >= 1 > waits[1]

    machine.has(card)
    with workers[0].lease(placement, 1):
        machine.has(taken)  # an engine's memory takes a moment to go
    threading.Timer(0.7, machine.has, [card]).start()
    with workers[1].lease(placement, 1) as variables:
        assert variables["CUDA_VISIBLE_DEVICES"] == "0"


def test_a_virtual_row_does_not_hide_the_gpus_from_later_ones(machine, tmp_path):
    machine.has(Card())
    runtime = Runtime(tmp_path, RunSettings(device="virtual"))
    assert runtime.place(Case(gpu="h100")).virtual
    runtime.settings = RunSettings(device="auto")
    assert not runtime.place(Case(gpu="h100")).virtual
