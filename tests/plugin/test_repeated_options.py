"""Options that are given twice, from two places, or empty."""

import shlex

import pytest

CASE = "h100-tiny-gqa-{}-bs{}-full"


def options_of(rerun):
    return shlex.split(rerun.partition("pytest -p kvguard ")[2])


def suite(pytester, name, block_size):
    pytester.makefile(".toml", **{name: f'[[matrix]]\nchecks = "geometry"\nblock_size = {block_size}'})
    return f"--kvguard-suite={name}.toml"


def test_repeated_axes_add_up_and_a_rerun_finds_each_case(faked):
    ran = faked(
        *("--kvguard-backend", "FLASHINFER", "--kvguard-backend=FLASH_ATTN", "-k", "geometry"),
        *("--kvguard-block-size", "16", "--kvguard-block-size", "32,16"),
    )
    cases = ran.cases
    assert list(cases) == [
        CASE.format(name, size) for name in ("FLASHINFER", "FLASH_ATTN") for size in (16, 32)
    ]
    for case_id, case in cases.items():
        assert list(faked(*options_of(case["rerun"]), "-k", "geometry").cases) == [case_id]


def test_repeated_suites_waivers_and_cases_add_up(faked, pytester):
    suites = [suite(pytester, "one", 16), suite(pytester, "two", [32, 64]), "--kvguard-suite=./one.toml"]
    waivers = ["--kvguard-waive=workload:preemption", "--kvguard-waive=group:0"]
    ran = faked(*suites, *waivers)
    ids = [CASE.format("auto", size) for size in (16, 32, 64)]
    assert (ran.status, list(ran.cases)) == (0, ids)
    assert ran.report["waive"] == ["group:0", "workload:preemption"]

    again = faked(*options_of(ran.cases[ids[0]]["rerun"]))
    assert (list(again.cases), again.report["waive"]) == (ids[:1], ["group:0", "workload:preemption"])
    assert list(faked(*suites, f"--kvguard-case={ids[2]}", f"--kvguard-case={ids[0]}").cases) == ids[::2]


def test_options_in_an_arguments_file_add_up_too(faked, pytester):
    pytester.makefile(".txt", sizes="--kvguard-block-size=16\n--kvguard-block-size=32")
    assert len(faked("@sizes.txt", "--kvguard-block-size=64", "-k", "geometry").cases) == 3


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [("seed", 1, 2), ("shard", "1/2", "2/2"), ("device", "virtual", "real"), ("timeout", 5, 6)],
)
def test_two_values_for_a_single_option_are_refused(faked, pytester, name, first, second):
    arguments = [suite(pytester, "one", [16, 32]), f"--kvguard-{name}={first}"]
    ran = faked(*arguments, f"--kvguard-{name}={second}")
    assert ran.status == pytest.ExitCode.USAGE_ERROR
    assert f"--kvguard-{name} takes one value, but was given '{first}' and '{second}'" in ran.text
    assert faked(*arguments, f"--kvguard-{name}={first}").status == 0


@pytest.mark.parametrize("place", ["ini", "environment"])
def test_the_command_line_replaces_addopts_but_waivers_add_up(faked, pytester, monkeypatch, place):
    defaults = f"{suite(pytester, 'one', 16)} --kvguard-seed 1 --kvguard-waive group:0 --kvguard-report=usual"
    if place == "ini":
        pytester.makeini(f"[pytest]\naddopts = {defaults}")
    else:
        monkeypatch.setenv("PYTEST_ADDOPTS", defaults)
    assert faked(report=None).status == 0
    ran = faked(suite(pytester, "two", 32), "--kvguard-seed=2", "--kvguard-waive=group:1")
    assert (ran.status, list(ran.cases)) == (0, [CASE.format("auto", 32)])
    assert (ran.report["seed"], ran.report["waive"]) == (2, ["group:0", "group:1"])
    assert (pytester.path / "usual/report.json").exists()


def test_a_conftest_may_set_an_option(faked, pytester):
    suite(pytester, "one", 16)
    pytester.makeconftest("def pytest_configure(config): config.option.kvguard_suite = 'one.toml'")
    assert list(faked().cases) == [CASE.format("auto", 16)]


@pytest.mark.parametrize(
    "option", ["report=", "report= ", "baselines=", "gsm8k-data=", "waive=", "waive=,", "case=", "backend="]
)
def test_an_empty_value_is_refused(faked, pytester, option):
    (pytester.path / "report.md").write_text("the user's own")
    ran = faked(suite(pytester, "one", 16), f"--kvguard-{option}", report=None)
    assert ran.status == pytest.ExitCode.USAGE_ERROR
    assert f"--kvguard-{option.partition('=')[0]} is empty" in ran.text
    assert (pytester.path / "report.md").read_text() == "the user's own"
    assert not (pytester.path / "report.json").exists()
