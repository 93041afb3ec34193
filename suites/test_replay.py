"""Replays a schedule that the fuzzer saved, under the ledger and against the reference."""

import json
from pathlib import Path

from pytest_kvguard import Request, Workload


def test_replay(kv_engine, pytestconfig):
    find = json.loads(Path(pytestconfig.getoption("--kvguard-replay")).read_text(encoding="utf-8-sig"))
    workload = Workload("replay", [Request(**request) for request in find["requests"]])
    kv_engine.fail_on(kv_engine.run(workload).findings)
