"""Real engines with bugs put in, and healthy ones that the probe sees only in part."""

import subprocess
import sys

import blind_spots
import pytest

from pytest_kvguard.matrix.faults import FAULTS


@pytest.mark.slow
def test_every_fault_breaks_the_rules_that_it_must_and_its_healthy_twin_breaks_none():
    table = subprocess.run(
        [sys.executable, "-m", "pytest_kvguard", "faults", "--quick"],
        capture_output=True,
        text=True,
        check=False,
    )
    assert table.returncode == 0, table.stdout + table.stderr
    rows = {line.split("`")[1]: line for line in table.stdout.splitlines() if line.startswith("| `")}
    assert list(rows) == list(FAULTS)
    for name, fault in FAULTS.items():
        # The exit status vouches for every rule. A check's cell shows one of them.
        shown = {catch.check for catch in fault.caught_by if f"| {catch.rule}, " in rows[name]}
        assert shown == {catch.check for catch in fault.caught_by}, rows[name]
    of_graphs = [name for name, fault in FAULTS.items() if fault.needs_graphs]
    assert len(of_graphs) >= 6
    assert f"do no harm: {', '.join(of_graphs)}." in table.stdout


def test_what_the_ledger_does_not_see_is_a_gap_in_that_group_and_no_finding(kvguard, pytester, in_engines):
    expected = {
        blind_spots.SKIPS_BUILDER: ("tiny-sliding", ["group:1:ledger"], "the ledger saw 0 of"),
        blind_spots.SKIPS_TWIN_BUILDER: ("tiny-gqa", ["group:0:ledger"], "the ledger saw 0 of"),
        blind_spots.SKIPS_CONTEXT: ("tiny-gqa", ["group:0:ledger"], "the ledger saw 0 of"),
        blind_spots.SKIPS_EXECUTE: ("tiny-gqa", ["group:0:ledger"], "steps that the ledger never saw"),
        blind_spots.HAS_UNKNOWN_KIND: ("tiny-sliding", ["group:1:ledger"], "unknown to kvguard"),
        blind_spots.COPIES_METADATA: ("tiny-gqa", ["group:0:ledger"], "the ledger saw 0 of"),
        blind_spots.SKIPS_CAPTURE: ("tiny-gqa", ["group:0:ledger"], "the ledger saw 0 of"),
    }
    in_engines("blind_spots")
    tables = [
        f'[[matrix]]\nmodel = "{model}"\nbackend = "FLASH_ATTN"\nlength = "reduced:200"\nchecks = "ledger"\n'
        f'workloads = "one-token-prompts"\nengine = {{ seed = {seed} }}\n'
        f"eager = {str(seed != blind_spots.SKIPS_CAPTURE).lower()}\n"
        for seed, (model, _, _) in expected.items()
    ]
    pytester.makefile(".toml", suite="".join(tables))
    ran = kvguard("--kvguard-suite=suite.toml")
    for case, (_, gaps, reason) in zip(ran.cases.values(), expected.values(), strict=True):
        coverage = case["coverage"]
        assert case["outcome"] == "error", ran.text
        assert [gap for gap in coverage["gaps"] if gap.endswith(":ledger") and "group" in gap] == gaps
        assert all(reason in coverage["reasons"][gap] for gap in gaps)
        assert case["findings"] == []
        assert "junk fills 2 of 2 layers" in (ran.folder / "cases" / case["id"] / "engine.log").read_text()
