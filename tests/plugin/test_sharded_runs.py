"""Shards under selection, and which shards merge."""

import json
from pathlib import Path

import pytest
from fakes import Crashing
from hypothesis import given, seed
from hypothesis import strategies as st

from pytest_kvguard.matrix.shards import Shard
from pytest_kvguard.report import record
from pytest_kvguard.tools import cli

TABLE = """
[[matrix]]
checks = ["geometry", "ledger"]
workloads = "block-boundaries"
block_size = [16, 32, 48, 64]
"""
SUITE = "--kvguard-suite=suite.toml"


@pytest.fixture(autouse=True)
def suite(pytester):
    pytester.makefile(".toml", suite=TABLE)


def merge(*folders):
    return cli.main(["merge", "--output", "merged", *folders])


@seed(0)
@given(st.sets(st.integers().map(str)), st.integers(1, 9))
def test_each_case_is_dealt_once_and_evenly(ids, count):
    shards = [Shard(part, count).select(ids) for part in range(1, count + 1)]
    assert sorted(case_id for shard in shards for case_id in shard) == sorted(ids)
    assert max(map(len, shards)) - min(map(len, shards)) <= 1


def test_last_failed_runs_all_of_a_shards_failures(faked):
    failed = list(faked(SUITE, "--kvguard-shard=2/2", engine=Crashing).cases)
    assert len(failed) == 2
    assert list(faked(SUITE, "--kvguard-shard=2/2", "--lf", engine=Crashing).cases) == failed


def test_last_failed_does_not_hide_other_files_from_the_deal(faked, pytester):
    test = "import pytest\n@pytest.mark.kvguard(block_size={})\ndef test_it(kv_case): assert {}"
    pytester.makepyfile(
        test_a=test.format([16, 32], False), test_b=test.format(list(range(48, 160, 16)), True)
    )
    failures = 0
    for part in (1, 2, 3):
        cases = faked(f"--kvguard-shard={part}/3", "--cache-clear").cases
        failed = [case_id for case_id, case in cases.items() if case["outcome"] == "failed"]
        failures += len(failed)
        if failed:
            again = faked(f"--kvguard-shard={part}/3", "--lf")
            assert (list(again.cases), again.report["deselected"]) == (failed, len(cases) - len(failed))
    assert failures == 2


def test_no_selection_moves_a_case_to_another_shard(faked):
    for part in (1, 2):
        shard = f"--kvguard-shard={part}/2"
        first, second = faked(SUITE, shard).cases
        assert list(faked(SUITE, shard, "-k", f"not {first}").cases) == [second]
        assert list(faked(SUITE, shard, f"--kvguard-case={first}").cases) == [first]


def test_shards_of_one_selection_merge_and_say_what_was_left_out(faked):
    ran = [faked(SUITE, f"--kvguard-shard={part}/2", "-k", "bs48", report=str(part)) for part in (1, 2)]
    assert sorted(each.status for each in ran) == [0, 1]  # one is empty
    assert merge("1", "2") == 0
    assert record.load(Path("merged")).totals == "1 passed, 3 deselected"


@pytest.mark.parametrize(
    ("table", "options", "difference"),
    [
        (TABLE.replace(', "ledger"', ""), [], "suite or selected tests"),
        (TABLE.replace("block-boundaries", "one-token-prompts"), [], "suite or selected tests"),
        (f'{TABLE}\nwaive = "group:0"', [], "suite or selected tests"),
        (TABLE, ["-k", "geometry"], "suite or selected tests"),
        (TABLE, ["-k", "not bs48"], "selected cases"),
        (TABLE, ["--kvguard-seed=2"], "seed (0 against 2)"),
        (TABLE, ["--kvguard-waive=group:0"], "waivers (none against group:0)"),
        (TABLE, [], None),
    ],
)
def test_only_shards_of_one_run_merge(faked, pytester, capsys, table, options, difference):
    faked(SUITE, "--kvguard-shard=1/2", report="1")
    other = pytester.mkdir("another checkout") / "suite.toml"
    other.write_text(table)
    assert faked(f"--kvguard-suite={other}", "--kvguard-shard=2/2", *options, report="2").status == 0
    capsys.readouterr()
    assert merge("1", "2") == (2 if difference else 0)
    assert (difference or "4 passed") in "".join(capsys.readouterr())


def test_shards_of_the_first_format_still_merge(pytester):
    report = json.loads((Path(__file__).parents[1] / "formats/report-1.json").read_text())
    for part in (1, 2):
        case = {**report["cases"][0], "id": f"case-{part}"}
        shard = {**report, "shard": [part, 2], "planned": [case["id"]], "cases": [case]}
        pytester.makefile(".json", **{str(part): json.dumps(shard)})
    assert merge("1.json", "2.json") == 0
    assert record.load(Path("merged")).totals == "2 known-failure"
    assert "priority-preemption: ran" in Path("merged/report.html").read_text()


@pytest.mark.parametrize(
    ("recorded", "status"), [({"vllm_commit": None}, 2), ({}, 0)], ids=["wheel", "older"]
)
def test_a_shard_of_a_wheel_does_not_merge_with_one_of_a_checkout(pytester, recorded, status):
    report = json.loads((Path(__file__).parents[1] / "formats/report-1.json").read_text())
    for part, more in enumerate([recorded, {"vllm_commit": "4cc0dd4cb"}], 1):
        case = {**report["cases"][0], "id": f"case-{part}"}
        shard = {**report, "shard": [part, 2], "planned": [case["id"]], "cases": [case]}
        shard["environment"] = report["environment"] | more
        pytester.makefile(".json", **{str(part): json.dumps(shard)})
    assert merge("1.json", "2.json") == status
