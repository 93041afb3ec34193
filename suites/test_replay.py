"""Replays a schedule that the fuzzer saved, under the ledger and against the reference."""

from pathlib import Path

from pytest_kvguard.fuzz import finds


def test_replay(kv_engine, pytestconfig):
    find = finds.load(Path(pytestconfig.getoption("--kvguard-replay")))
    kv_engine.fail_on(kv_engine.run(find.workload("replay")).findings)
