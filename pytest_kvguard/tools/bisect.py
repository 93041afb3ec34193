"""`kvguard bisect`."""

import contextlib
import dataclasses
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pytest_kvguard import options
from pytest_kvguard.checkout import choice, overlay
from pytest_kvguard.domain import subjects
from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.domain.findings import Finding, errors
from pytest_kvguard.domain.record import CaseRecord
from pytest_kvguard.fuzz import causes
from pytest_kvguard.report import folder, record
from pytest_kvguard.report.record import Report
from pytest_kvguard.report.text import first_line, printable
from pytest_kvguard.support import git, logs
from pytest_kvguard.workloads import general

Term = Literal["good", "bad", "skip"]
_CHOOSE_CASES = tuple(map(options.flag, options.CHOOSE_CASES))
_FOUND = re.compile(r"^([0-9a-f]{40,}) is the first .?bad.? commit", re.MULTILINE)


@dataclass(frozen=True)
class Target:
    """The one finding that makes a commit bad."""

    case: str
    finding: Finding
    at_good: CaseRecord
    features: tuple[str, ...]  # the subjects of those that were exercised where it showed
    workload: str | None = None  # if that alone shows it

    def judge(self, case: CaseRecord | None) -> tuple[Term, str]:
        """A commit is good only if it was examined where the finding would have shown."""
        if case is None:
            return "skip", "the run gave no verdict"
        found = _new_findings(case, self.at_good)
        if any(map(self._is_same, found)):
            return "bad", self.finding.rule
        if other := next((each for each in found if each.check == "engine" or self._is_alike(each)), None):
            return "skip", first_line(other.message)
        if case.outcome == self.at_good.outcome == "unsupported":  # what is sought is the loss of that guard
            return "good", case.outcome
        if case.outcome not in ("passed", "known-failure", "failed"):
            return "skip", f"{case.outcome}: {first_line(case.reason)}"
        if unseen := self._unexamined(case):
            return "skip", f"{unseen[0]} was not examined"
        return "good", case.outcome

    def _is_same(self, other: Finding) -> bool:
        """Any crash breaks one rule, as may two wrong sizes, so their messages must agree too."""
        if other.check in ("engine", "geometry"):
            return other.cause == self.finding.cause
        return self._is_alike(other) and set(self.finding.facts) <= set(other.facts)

    def _is_alike(self, other: Finding) -> bool:
        return other.rule == self.finding.rule

    def _unexamined(self, case: CaseRecord) -> list[str]:
        """A failed case may have gaps too. The good commit's are excused, unless they may hide this."""
        finding, usual = self.finding, self.at_good.coverage
        own = (subjects.workload(finding.workload or ""), subjects.check(finding.check))
        places = (*own, subjects.check("geometry"), *self.features)
        left_out = [each for each in own if each in case.coverage.waived + case.coverage.inapplicable]
        groups = [each for each in usual.gaps if subjects.is_group_under(each, finding.check)]
        excused = set(usual.gaps) - {*places, *groups}
        lost = [each for each in places if each in usual.examined and each not in case.coverage.examined]
        return left_out + lost + [each for each in case.coverage.gaps if each not in excused]

    def narrowing(self) -> list[str]:
        only = [f"{options.flag('workload')}={self.workload}"] if self.workload else []
        return [f"{options.flag('case')}={self.case}", *only]


class Bisection:
    """It works in a worktree of its own, which has its own state of `git bisect`."""

    def __init__(self, tree: Path, pytest_options: Sequence[str]) -> None:
        self._tree, self._options = tree, list(pytest_options)
        self._report, self._log = tree.with_name("report"), tree.with_name("pytest.log")

    def find_target(self, good: str, bad: str, rule: str | None) -> Target:
        report = self._run_at(bad, ["-x"] if rule is None else [])
        cases = sorted(report.cases, key=lambda case: case.outcome != "failed")
        case = next((case for case in cases if _findings(case, rule)), None)
        if case is None:
            what = f"breaks {rule}" if rule else "has a finding"
            reasons = [first_line(case.reason) for case in cases if case.is_red] + report.problems
            raise SetupError(" ".join([f"No case {what} at {bad[:9]}: {report.totals}.", *reasons[:1]]))
        self._options = [word for word in self._options if not word.startswith(f"{options.flag('case')}=")]
        at_good = _only_case(self._run_at(good, [f"{options.flag('case')}={case.id}"]))
        if at_good is None:
            raise SetupError(f"{good[:9]} cannot be judged on {case.id}: the run gave no verdict.")
        if not (new := [each for each in _new_findings(case, at_good) if rule in (None, each.rule)]):
            raise SetupError(f"{good[:9]} is not good: {case.id} has the same findings there.")
        target = Target(case.id, (causes.nearest(new) or new)[0], at_good, _features(case))
        term, why = target.judge(at_good)
        if at_good.is_red and any(each.check == "engine" for each in errors(at_good.findings)):
            term, why = "skip", first_line(at_good.reason)
        if term != "good":
            raise SetupError(f"{good[:9]} cannot be judged on {case.id}: {why}")
        return self._narrowed(target, bad)

    def _narrowed(self, target: Target, bad: str) -> Target:
        """As little as shows it at the bad commit. It may need what an earlier workload left."""
        workloads = [target.finding.workload] if target.finding.workload in general.ALL else []
        for workload in (*workloads, None):
            narrowed = dataclasses.replace(target, workload=workload)
            at_bad = _only_case(self._run_at(bad, narrowed.narrowing()))
            if at_bad and narrowed.judge(at_bad)[0] == "bad":
                return dataclasses.replace(narrowed, features=_features(at_bad))
        raise SetupError(f"{target.case} does not break {target.finding.rule} in every run at {bad[:9]}.")

    def first_bad(self, good: str, bad: str, target: Target) -> str | None:
        """None if commits that were skipped hide it."""
        said = git.text(self._tree, "bisect", "start", bad, good, "--")
        while not (found := _FOUND.search(said)):
            try:
                term, why = self._judge_head(target)
            except SetupError as error:
                term, why = "skip", str(error).splitlines()[-1]
            _say(f"{term:4}  {self.title('HEAD')} ({why[:120]})")
            try:
                said = git.text(self._tree, "bisect", term)
            except SetupError as error:
                if "skip" not in str(error):
                    raise
                _say("Commits that cannot be judged hide it. It is one of:")
                for commit in re.findall(r"^[0-9a-f]{40,}$", str(error), re.MULTILINE):
                    _say(f"  {self.title(commit)}")
                return None
        return found[1]

    def _judge_head(self, target: Target) -> tuple[Term, str]:
        """The bug itself may be what exercised a feature in that one workload. The whole case tells."""
        case = _only_case(self._run(target.narrowing()))
        but_for_features = dataclasses.replace(target, features=()).judge(case)
        if target.workload and target.judge(case) != but_for_features:
            case = _only_case(self._run(dataclasses.replace(target, workload=None).narrowing()))
        return target.judge(case)

    def title(self, commit: str) -> str:
        return git.text(self._tree, "show", "--no-patch", "--format=%h %s", commit)

    def _run_at(self, commit: str, more: Sequence[str]) -> Report:
        git.output(self._tree, "checkout", "--quiet", "--detach", commit)
        _say(f"Trying {self.title(commit)}")
        return self._run(more)

    def _run(self, more: Sequence[str]) -> Report:
        command = [sys.executable, "-P", "-m", "pytest", "-p", "kvguard", "-p", "no:cacheprovider"]
        command += [*self._options, *more, f"--kvguard-vllm={self._tree}", f"--kvguard-report={self._report}"]
        folder.clear(self._report)  # pytest may die before the plugin clears the last commit's
        with self._log.open("wb") as log:
            subprocess.run(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        if not record.file_of(self._report).is_file():
            raise SetupError(f"{shlex.join(command[3:])} wrote no report:\n{logs.tail(self._log, 8).strip()}")
        return record.load(self._report)


def run(repository: Path, good: str, bad: str, rule: str | None, pytest_options: Sequence[str]) -> int:
    if choice.package_around(repository.absolute()) is None:
        raise SetupError(
            f"{repository.absolute()} is not in a checkout of vLLM. Go there, or pass --vllm DIR."
        )
    good, bad = (_commit(repository, name) for name in (good, bad))
    if good == bad or git.answer(repository, "merge-base", good, bad) == bad:
        raise SetupError("The good commit must come before the bad one: kvguard bisect GOOD BAD.")
    has_cases = any(word.startswith(_CHOOSE_CASES) or ".py" in word for word in pytest_options)
    with _worktree(repository, bad) as tree:
        bisection = Bisection(tree, [*pytest_options, *([] if has_cases else ["--kvguard-suite=smoke"])])
        target = bisection.find_target(good, bad, rule)
        _say(f"Looking for the first commit at which {target.case} has\n{target.finding}\n")
        if (commit := bisection.first_bad(good, bad, target)) is None:
            return 1
        _say(f"\n{commit} is the first bad commit")
        _say(git.text(tree, "show", "--stat", "--format=medium", commit))
    return 0


def _commit(repository: Path, name: str) -> str:
    if commit := git.answer(repository, "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}"):
        return commit
    raise SetupError(f"git knows no commit {name!r} in {repository.absolute()}.")


@contextlib.contextmanager
def _worktree(repository: Path, commit: str) -> Iterator[Path]:
    installed = choice.installed_package()
    with _ending_by_exception(), tempfile.TemporaryDirectory(prefix="kvguard-bisect-") as scratch:
        tree = Path(scratch, "tree").resolve()
        try:
            git.output(repository, "worktree", "add", "--quiet", "--detach", str(tree), commit)
            yield tree
        finally:
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # a second one must not stop this
                signal.signal(number, signal.SIG_IGN)
            git.answer(repository, "worktree", "remove", "--force", "--force", str(tree))
            shutil.rmtree(overlay.folder_for(tree / "vllm", installed), ignore_errors=True)


@contextlib.contextmanager
def _ending_by_exception() -> Iterator[None]:
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    handlers = {number: signal.getsignal(number) for number in numbers}
    for number, handler in handlers.items():
        if handler is signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _findings(case: CaseRecord, rule: str | None) -> list[Finding]:
    return [finding for finding in errors(case.findings) if rule in (None, finding.rule)]


def _features(case: CaseRecord) -> tuple[str, ...]:
    """A run of one workload waives those that it does not exercise, so they show as no gap."""
    return tuple(each for each in case.coverage.examined if subjects.kind_of(each) == "feature")


def _new_findings(case: CaseRecord, at_good: CaseRecord) -> list[Finding]:
    usual = {finding.cause for finding in errors(at_good.findings)}
    return [finding for finding in errors(case.findings) if finding.cause not in usual]


def _only_case(report: Report) -> CaseRecord | None:
    return report.cases[0] if report.cases else None


def _say(text: str) -> None:
    print(printable(text), flush=True)
