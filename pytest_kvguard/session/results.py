"""Keeps the run's report: saves it as cases finish, and makes it agree with pytest's exit status."""

import contextlib
import time
from collections.abc import Generator, Iterator
from pathlib import Path

import pytest

from pytest_kvguard.checkout import identity
from pytest_kvguard.conformance import site
from pytest_kvguard.doctor import examination
from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.report import folder, record, terminal
from pytest_kvguard.report.record import Report
from pytest_kvguard.session import repeated_failures
from pytest_kvguard.session.case_records import CaseRecords
from pytest_kvguard.session.other_failures import OtherFailures
from pytest_kvguard.session.plan import Plan
from pytest_kvguard.session.request import RunRequest
from pytest_kvguard.support import files

# A save rewrites every case. A pause that grows with their number keeps saving to a fixed share of the run.
_PAUSE_FOR_EACH_CASE = 0.005


class Results:
    """A pytest plugin, in the one process that reports."""

    def __init__(
        self, config: pytest.Config, request: RunRequest, plan: Plan, other_failures: OtherFailures
    ) -> None:
        self._config, self._folder, self._plan = config, request.report, plan
        self._cases, self._other_failures = CaseRecords(plan), other_failures
        self.report = Report(
            schema=1,
            environment={**record.environment(), **examination.describe_machine()},
            shard=request.shard and (request.shard.part, request.shard.parts),
            matrix=plan.matrix,
            asks=plan.asks,
            seed=request.settings.seed,
            waive=sorted(request.settings.waive),
            workloads=sorted(request.settings.workloads),
            warnings=identity.warnings(),
            planned=list(plan.reruns),
            deselected=plan.deselected,
            fault=request.given.get("fault", [None])[0],
            deployment=request.deployment,
            problems=[record.NOT_ENDED],
            cases=[],
        )
        if plan.is_rehearsal:
            self.report.problems.append(site.REHEARSED)
        self._session: pytest.Session | None = None  # set once it has finished
        self._status_accounted_for: int = pytest.ExitCode.OK
        self._next_save = 0.0
        self._recorded: list[str] = []
        self._save(only_json=True)

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.nodeid not in self._plan.tests:
            self._other_failures.add_test(report)
        elif case := self._cases.add(report):
            terminal.progress(self._config, case, len(self._cases.finished), len(self.report.planned))
            if time.monotonic() >= self._next_save:
                self._save(only_json=True)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        self._session = session
        self._conclude(session)  # first, since a cancelled job may have only seconds left
        with self._watching_for_late_failure():
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_unconfigure(self) -> Generator[None, None, None]:
        with self._watching_for_late_failure():
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_terminal_summary")
    def pytest_before_failures_are_shown(
        self, terminalreporter: pytest.TerminalReporter
    ) -> Generator[None, None, None]:
        failed = terminalreporter.stats.get("failed", [])
        if self._config.get_verbosity() <= 0 and self._config.getoption("tbstyle") not in ("no", "line"):
            repeated_failures.shorten(failed)
            repeated_failures.keep_out_of_short_summary(failed)
        return (yield)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        self._follow_exit_status()
        terminal.summary(terminalreporter, self.report)
        for path in self._recorded:
            terminalreporter.write_line(f"recorded {path}")
        if self._folder:
            terminalreporter.write_line(f"report: {self._folder / 'report.html'}")

    def _conclude(self, session: pytest.Session) -> None:
        report, status = self.report, session.exitstatus
        self._cases.finish_red_cases()
        report.cases = self._cases.in_order()
        report.warnings += [
            f"The checkout changes {name}, which the virtual GPU replaces, so that was not checked."
            for name in sorted({name for case in report.cases for name in case.unrun_changes})
        ]
        report.problems.remove(record.NOT_ENDED)
        report.problems += self._other_failures.problems()
        # Status 5 is an empty shard's, and the other shards may make up for that.
        if status not in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED) and not report.is_red:
            report.problems.append(_describe_status(status))
        if not self._cases.has_engine_run and not any(case.is_red for case in report.cases):
            report.problems.append(record.NO_ENGINE_RAN)
        if status != pytest.ExitCode.INTERRUPTED:
            self._write_baselines()
        self._save()
        if report.is_red and status in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        if report.is_red:
            self._status_accounted_for = session.exitstatus

    @contextlib.contextmanager
    def _watching_for_late_failure(self) -> Iterator[None]:
        """Another plugin, or --max-warnings, can still fail a run whose tests are over."""
        try:
            yield
        except BaseException as error:
            self.report.problems.append(f"pytest failed after its last test: {error!r}")
            self._save()
            raise
        self._follow_exit_status()

    def _follow_exit_status(self) -> None:
        if self._session and self._session.exitstatus not in (pytest.ExitCode.OK, self._status_accounted_for):
            self._status_accounted_for = self._session.exitstatus
            self.report.problems.append(_describe_status(self._session.exitstatus))
            self._save()

    def _save(self, only_json: bool = False) -> None:
        self.report.cases = self._cases.in_order()
        try:
            if self._folder:
                folder.write(self._folder, self.report, only_json)
        except SetupError as error:
            self._folder = None
            self.report.problems.append(str(error))
        self._next_save = time.monotonic() + _PAUSE_FOR_EACH_CASE * len(self.report.cases)

    def _write_baselines(self) -> None:
        for path, text in self._cases.files_to_write().items():
            try:
                files.write_atomically(Path(path), text)
                self._recorded.append(path)
            except SetupError as error:
                self.report.problems.append(str(error))
        if self._config.getoption("--kvguard-update-baselines") and not self._recorded:
            self.report.problems.append("No baseline was recorded: no case that has one passed every check.")


def _describe_status(status: int) -> str:
    return f"pytest ended with status {int(status)}. Its output says why."
