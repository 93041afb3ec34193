"""What an earlier release offered is still where it was."""

import importlib

import pytest

import pytest_kvguard
from pytest_kvguard.matrix.case import Case


@pytest.mark.parametrize(
    "place",
    [
        "cli:main",
        "errors:SetupError",
        "examiner:Run",
        "findings:Finding",
        "kv_engine:KvEngine",
        "probe:register",
        "probe.groups:tensor_of",
        "session.collection:case_of",
        "snapshot:Snapshot",
        "workloads.schedule:Completion",
        "workloads.schedule:Request",
    ],
)
def test_a_module_that_moved_is_found_by_its_old_name(place):
    module, name = place.split(":")
    found = getattr(importlib.import_module(f"pytest_kvguard.{module}"), name)
    assert found is getattr(importlib.import_module(found.__module__), name)


def test_every_old_name_leads_somewhere():
    for old, new in pytest_kvguard._MOVED.items():
        assert importlib.import_module(f"pytest_kvguard.{old}").__name__ == f"pytest_kvguard.{new}"


def test_a_case_keeps_its_id_and_its_attributes():
    case = Case(
        model="tiny-mla",
        gpu="10.3",
        backend="CUTLASS_MLA",
        block_size=128,
        length="refit:512",
        runner="v2",
        tensor_parallel=2,
        speculation="mtp",
        core="separate",
        kv_cache_dtype="fp8",
        eager=True,
        engine={"seed": 1},
    )
    assert case.id == "sm103-tiny-mla-CUTLASS_MLA-bs128-refit512-runner2-tp2-mtp-separate-fp8-eager-aab95d"
    assert (case.block_size, case.engine, case.required) == (128, {"seed": 1}, False)
