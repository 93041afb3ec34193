"""`kvguard bisect`, on fake engines whose health each commit sets."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import checkouts
import pytest

from pytest_kvguard.domain.coverage import Coverage
from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.domain.findings import Finding
from pytest_kvguard.domain.record import CaseRecord
from pytest_kvguard.tools.bisect import Bisection, Target

HERE = Path(__file__).parent
GOOD, BAD, OTHER_BUG, UNIMPORTABLE = "FakeEngine", "WrongInOneWorkload", "StaleLength", "Unimportable"


@pytest.fixture
def bisect(tmp_path):
    """Bisects a history of these healths, in a tree with work of the user's own, which must stay as it is."""
    fork = checkouts.outline(tmp_path / "my fork")
    paths = os.pathsep.join(map(str, [HERE, HERE.parent, HERE.parents[1]]))
    environment = {**os.environ, "PYTHONPATH": paths, "KVGUARD_CACHE": str(tmp_path / "cache")}

    def run(*healths, between=None):
        commits = []
        for number, health in enumerate(healths):
            fork.write("vllm/health", health)
            commits.append(fork.commit(f"Change {number}"))
        fork.write("vllm/health", "unsaved work")
        before = fork.state()
        command = [sys.executable, "-P", "-m", "pytest_kvguard", "bisect"]
        command += between or [commits[0], "HEAD"]
        command += ["--kvguard-backend", "FLASH_ATTN", "--kvguard-length=reduced:200", "-pof_checkout"]
        done = subprocess.run(command, cwd=fork.root, env=environment, capture_output=True, text=True)
        assert fork.state() == before
        assert not list(tmp_path.glob("cache/checkouts/*"))
        assert "Traceback" not in done.stderr
        return done, commits

    return run


def test_it_skips_what_cannot_be_judged_and_follows_one_finding(bisect):
    done, commits = bisect(GOOD, GOOD, UNIMPORTABLE, OTHER_BUG, BAD)
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"{commits[4]} is the first bad commit" in done.stdout
    assert f"skip  {commits[2][:7]}" in done.stdout
    assert f"good  {commits[3][:7]}" in done.stdout


def test_a_finding_that_needs_earlier_workloads_is_followed_with_them(bisect):
    done, commits = bisect(GOOD, "WrongAfterOthers", "WrongAfterOthers")
    assert f"{commits[1]} is the first bad commit" in done.stdout


def test_it_names_no_commit_if_one_that_was_not_looked_at_may_be_it(bisect):
    done, commits = bisect(GOOD, "Unfollowed", BAD)
    assert (done.returncode, "first bad commit" in done.stdout) == (1, False)
    suspects = done.stdout.partition("It is one of:")[2]
    assert [commit[:7] in suspects for commit in commits] == [False, True, True]


def test_a_feature_that_only_the_bug_exercises_there_skips_no_commit(bisect):
    done, commits = bisect("HitsOnlyByTheBug", "HitsOnlyByTheBug", "WrongHits")
    assert f"{commits[2]} is the first bad commit" in done.stdout


def judged(followed, found=(), examined=("feature:connector",)):
    """As a run of one workload gives it, where a feature that was not exercised is no gap."""
    at_good = CaseRecord(id="case", outcome="passed", coverage=Coverage(examined=["feature:connector"]))
    case = at_good.model_copy(update={"findings": list(found), "coverage": Coverage(examined=examined)})
    return Target("case", followed, at_good, ("feature:connector",)).judge(case)[0]


def test_a_commit_that_does_not_exercise_the_bad_ones_feature_is_skipped():
    followed = Finding(check="ledger", rule="load-holds-chain", message="A wrong load.", step=1)
    assert (judged(followed), judged(followed, examined=())) == ("good", "skip")


@pytest.mark.parametrize(
    ("state", "term"), [("examined", "good"), ("waived", "skip"), ("inapplicable", "skip")]
)
def test_a_commit_that_left_out_the_findings_workload_is_not_good_even_if_it_is_the_good_end(state, term):
    followed = Finding(check="ledger", rule="read-holds-chain", message="Wrong.", workload="preemption")
    at_good = CaseRecord(id="case", outcome="passed", coverage=Coverage(**{state: ["workload:preemption"]}))
    assert Target("case", followed, at_good, ()).judge(at_good)[0] == term


@pytest.mark.parametrize(("at_good", "term"), [("unsupported", "good"), ("passed", "skip")])
def test_a_refusal_is_good_only_where_the_good_end_refuses_too(at_good, term):
    followed = Finding(check="engine", rule="no-crash", message="The kernel takes no such block.")
    target = Target("case", followed, CaseRecord(id="case", outcome=at_good), ())
    assert target.judge(CaseRecord(id="case", outcome="unsupported"))[0] == term


def test_another_wrong_size_under_the_same_rule_is_skipped():
    followed, same, other = (
        Finding(check="geometry", rule="block-size-agrees", message=message)
        for message in ("The table has 16.", "The table has 32.", "The builder has 16.")
    )
    assert (judged(followed, [same]), judged(followed, [other])) == ("bad", "skip")


def test_an_interruption_leaves_nothing_behind(bisect):
    done, _ = bisect("Interrupted", BAD)
    assert (done.returncode, done.stderr) == (130, "kvguard: interrupted.\n")


@pytest.mark.parametrize(
    ("healths", "between", "words"),
    [
        ((GOOD, GOOD), None, "No case has a finding"),
        ((BAD, BAD), None, "is not good"),
        ((UNIMPORTABLE, BAD), None, "cannot be judged"),
        (("Unfollowed", "Unfollowed", BAD), None, "group:0:ledger was not examined"),
        ((GOOD, BAD), ["HEAD", "HEAD~"], "must come before"),
        ((GOOD, BAD), ["v9", "HEAD"], "knows no commit 'v9'"),
    ],
)
def test_ends_that_are_not_good_and_bad_are_refused(bisect, healths, between, words):
    done, _ = bisect(*healths, between=between)
    assert (done.returncode, words in done.stderr) == (2, True), done.stderr


def test_a_run_that_dies_at_once_is_not_judged_by_the_report_before_it(tmp_path, monkeypatch):
    fork = checkouts.outline(tmp_path / "tree")
    commit = fork.commit("Change")
    (tmp_path / "report").mkdir()
    shutil.copy(HERE.parent / "formats/report-1.json", tmp_path / "report/report.json")
    monkeypatch.setattr(sys, "executable", shutil.which("false"))
    with pytest.raises(SetupError, match="wrote no report"):
        Bisection(fork.root, []).find_target(commit, commit, None)
