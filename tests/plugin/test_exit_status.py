"""Whatever is selected, broken or waived, exit 0 means no error and no gap that nobody accepted.

Errors and gaps are known from what the fake engines did. The report says only which tests ran.
"""

import itertools
from dataclasses import dataclass

from hypothesis import HealthCheck, Phase, event, example, given, settings
from hypothesis import strategies as st

from pytest_kvguard.domain.findings import Finding
from pytest_kvguard.engine.fake import FakeEngine

BLOCK_SIZES = (16, 32)
ERRORS = ("geometry", "ledger", "logprobs", "crash")
# Each way to leave something unexamined, with the waiver that accepts it.
GAPS = {"blind": "group:0:ledger", "feature": "feature:fast-prefill"}
TESTS = {
    "plain": "def test_plain(kv_snapshot): pass",
    "generates": "def test_generates(kv_engine): kv_engine.generate([[5, 6]])",
    "skips": "def test_skips(kv_engine):\n    kv_engine.generate([[5]])\n    pytest.skip()",
    "swallows": "def test_swallows(kv_engine):\n    with suppress(Exception): kv_engine.check('logprobs')",
    "narrow": "@pytest.mark.kvguard(narrow=True)\ndef test_narrow(kv_engine): kv_engine.run('aborts')",
}
OPTIONS = [
    ("-k", "geometry"),
    ("-k", "ledger"),
    ("-k", "logprobs or narrow"),
    ("-k", "not geometry and not ledger"),
    ("-k", "narrow"),
    ("-k", "plain or skips or swallows"),
    ("-k", "bs32"),
    ("-m", "not kvguard"),
    ("--deselect", "kvguard/test_matrix.py"),
    ("--kvguard-shard", "1/2"),
    ("--kvguard-shard", "2/2"),
    ("test_mine.py",),
    ("--setup-only",),
    ("--runxfail",),
    ("--lf",),
    ("--ff",),
    ("--sw",),
    ("-x",),
]
REPORTS = itertools.count()


@dataclass
class Run:
    troubles: list  # one for each case
    checks: list
    tests: list
    waived: list
    options: list


def subsets(values, **limits):
    return st.lists(st.sampled_from(list(values)), unique=True, **limits)


runs = st.builds(
    Run,
    troubles=st.permutations([None, None, None, *ERRORS, *GAPS]).map(lambda each: each[:2]),
    checks=subsets(["geometry", "ledger", "logprobs"], min_size=1),
    tests=subsets(TESTS, max_size=3),
    waived=subsets([*GAPS.values(), "check:geometry", "workload:aborts"]),
    options=st.lists(st.sampled_from(OPTIONS), unique_by=lambda option: option[0], max_size=2),
)


def troubled(run, happened):
    """An engine that notes each trouble in `happened` at the moment when it comes about."""

    class Troubled(FakeEngine):
        @property
        def trouble(self):
            return run.troubles[BLOCK_SIZES.index(self.spec.block_size)]

        def has(self, trouble):
            if self.trouble == trouble:
                happened.add((self.spec.id, trouble))
            return self.trouble == trouble

        def start(self):
            resolved = super().start()
            self.has("feature")
            if self.has("geometry"):
                self.ranks[0][-1].lengths[0].value += 512
            return resolved

        def run(self, workload, mode):
            if self.has("crash"):
                self.go_down()
            if self.has("ledger"):
                self.ledger_findings.append(Finding(check="ledger", rule="read-holds-chain", message=""))
            trace = super().run(workload, mode)
            if self.has("blind"):
                trace.activity.checked.clear()
            return trace

        def reference(self, completions, dtype="float32"):
            if self.has("logprobs"):
                return [[{token: -9.0} for token in done.tokens] for done in completions]
            return super().reference(completions, dtype)

    return Troubled


def write_suite(pytester, run):
    source = ["import pytest", "from contextlib import suppress", *(TESTS[name] for name in run.tests)]
    pytester.makepyfile(test_mine="\n".join(source))
    lines = ['tests = ["test_mine.py"]']
    for size, trouble in zip(BLOCK_SIZES, run.troubles, strict=True):
        lines += ["[[matrix]]", f"block_size = {size}", f"checks = {run.checks}", f"waive = {run.waived}"]
        lines += ['length = "reduced:137"', 'workloads = ["one-token-prompts", "aborts"]']
        if trouble == "feature":
            lines.append("engine = { kv_sharing_fast_prefill = true }")
    return pytester.makefile(".toml", "\n".join(lines))


@settings(
    max_examples=60,
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.explicit, Phase.generate],  # shrinking whole runs takes minutes
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
@given(runs)
@example(Run(["geometry", None], ["geometry", "ledger"], [], [], [("-k", "ledger")]))
@example(Run(["geometry", None], ["geometry"], [], [], [("--setup-only",)]))
@example(Run(["ledger", None], ["logprobs"], ["narrow"], [], []))
@example(Run(["ledger", None], ["geometry"], ["narrow"], [], [("-k", "narrow")]))
@example(Run(["blind", None], ["logprobs"], ["swallows"], [], []))
@example(Run(["blind", "feature"], ["ledger"], [], list(GAPS.values()), []))
@example(Run(["crash", None], ["geometry"], ["swallows"], [], []))
def test_exit_0_leaves_no_error_or_gap_that_was_not_accepted(faked, pytester, run):
    happened = set()
    options = [word for option in run.options for word in option]
    suite = write_suite(pytester, run)
    ran = faked(
        f"--kvguard-suite={suite}", *options, engine=troubled(run, happened), report=f"r{next(REPORTS)}"
    )
    event(f"exit {int(ran.status)}")
    assert ran.status in (0, 1, 2, 5), ran.text
    if (ran.folder / "report.md").exists():
        assert (ran.folder / "report.md").read_text().startswith("# kvguard: green") == (ran.status == 0)
    if ran.status != 0:
        return
    assert any("passed" in case["tests"].values() for case in ran.cases.values())
    for case in ran.cases.values():  # a check that was asked for is never left out in silence
        accounted = case["coverage"]["examined"] + case["coverage"]["waived"]
        assert {f"check:{check}" for check in run.checks} <= set(accounted)
    for case_id, trouble in happened:
        case = ran.cases[case_id]
        is_narrowed = set(case["tests"]) == {"test_narrow"}
        if trouble in ERRORS:
            assert is_narrowed
            assert case["findings"][0]["rule"] in ran.text
        else:
            assert GAPS[trouble] in run.waived or not was_owed(case, trouble, is_narrowed)
            assert GAPS[trouble] not in case["coverage"]["examined"]


def was_owed(case, trouble, is_narrowed):
    """logprobs alone runs the workloads, but does not vouch for the ledger."""
    owing = {"test_ledger", "test_generates", "test_skips", "test_narrow"}
    return not is_narrowed if trouble == "feature" else bool(owing & set(case["tests"]))


def test_the_same_runs_are_green_when_nothing_is_wrong(faked, pytester):
    run = Run([None, None], ["geometry", "ledger", "logprobs"], ["plain", "generates", "narrow"], [], [])
    assert faked(f"--kvguard-suite={write_suite(pytester, run)}", engine=troubled(run, set())).status == 0


def test_a_run_whose_gaps_are_all_waived_is_green(faked, pytester):
    run, happened = Run(["blind", "feature"], ["ledger"], [], list(GAPS.values()), []), set()
    ran = faked(f"--kvguard-suite={write_suite(pytester, run)}", engine=troubled(run, happened))
    assert (ran.status, {trouble for _, trouble in happened}) == (0, {"blind", "feature"})
