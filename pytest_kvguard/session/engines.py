"""Owns the engines' lives in the process that runs the tests: one at a time, a case's tests sharing it."""

import contextlib
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Any

import pytest

from pytest_kvguard.domain.engine import Engine
from pytest_kvguard.domain.errors import NotRunError, RefusedError, SetupError
from pytest_kvguard.domain.findings import EngineDownError, Finding, FindingsError, errors
from pytest_kvguard.domain.result import Result
from pytest_kvguard.domain.verdict import Verdict
from pytest_kvguard.engine.choice import engine_for
from pytest_kvguard.engine.runtime import Runtime
from pytest_kvguard.matrix.case import Case
from pytest_kvguard.session import outcomes
from pytest_kvguard.session.collection import Collection
from pytest_kvguard.session.examiner import Examiner
from pytest_kvguard.session.items import case_of
from pytest_kvguard.session.outcomes import Note
from pytest_kvguard.support import installation

# kvguard's own tests put a maker of fake engines here.
ENGINE_MAKER = pytest.StashKey[Callable[[Case], Engine]]()


@dataclass
class _OpenCase:
    """The case whose tests are running."""

    examiner: Examiner
    was_started: bool = False
    start_failure: Exception | None = None
    tests: list[Verdict] = field(default_factory=list)
    is_closed: bool = False


class Engines:
    def __init__(self, config: pytest.Config, runtime: Runtime, collection: Collection) -> None:
        self._runtime, self._collection = runtime, collection
        self._make_fake = config.stash.get(ENGINE_MAKER, None)
        self._runs_xfail = config.getoption("runxfail", False)
        self._open: _OpenCase | None = None

    def warm_up(self) -> None:
        if self._make_fake or not installation.has_vllm():
            return
        cases, servers = [shared.case for shared in self._collection.cases.values()], []
        for case in cases:
            with contextlib.suppress(NotRunError):
                servers.append(self._runtime.server_for(case, self._runtime.place(case).virtual))
        needs_reference = bool(servers) and any("logprobs" in case.ask.checks for case in cases)
        self._runtime.warm_up(servers, reference=needs_reference)

    def _opened(self, case: Case) -> _OpenCase:
        if self._open and self._open.examiner.spec.id == case.id:
            return self._open
        self._close_case()
        shared = self._collection.cases[case.id]
        engine = self._make_fake(shared.case) if self._make_fake else engine_for(shared.case, self._runtime)
        rerun = self._collection.plan.reruns[case.id]
        self._open = _OpenCase(Examiner(case.spec, shared.asks, engine, self._runtime.settings, rerun))
        for check, reason in shared.left_out.items():
            self._open.examiner.tally.leave_out(check, reason)
        left_out = Result()
        for subject, reason in self._collection.request.gaps_of(case).items():
            left_out.gap(subject, reason)
        self._open.examiner.tally.add([], left_out)
        return self._open

    def started(self, case: Case) -> Examiner:
        """A failure to start is kept for the call phase, so that it fails the test and not its set-up."""
        current = self._opened(case)
        if not current.was_started:
            current.was_started = True
            try:
                current.examiner.start()
            except (RefusedError, NotRunError, SetupError, EngineDownError) as error:
                current.start_failure = error
        return current.examiner

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(self, item: pytest.Item) -> None:
        __tracebackhide__ = True
        if not (case := case_of(item)):
            return
        current = self._opened(case)
        examiner, failure = current.examiner, current.start_failure
        if case.ask.needs_real_gpu and examiner.record.virtual:
            raise NotRunError(f"it needs a real {case.spec.gpu} GPU")
        if isinstance(failure, EngineDownError):
            raise FindingsError(errors(examiner.record.findings))
        if failure and not (case.ask.refused and isinstance(failure, RefusedError)):
            raise failure.with_traceback(None)
        if case.ask.refused and examiner.has_started:
            message = f"vLLM should refuse this case, but built it with {examiner.record.resolved}."
            finding = Finding(check="geometry", rule="refused-as-expected", message=message)
            examiner.note([finding])
            raise FindingsError([finding])
        if examiner.misbuilt:  # a test must not pass on some other engine than its id describes
            raise FindingsError(examiner.misbuilt + errors(examiner.record.findings))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, None, None]:
        try:
            return (yield)
        finally:
            case, following = case_of(item), case_of(nextitem)
            if case and (not following or following.id != case.id):
                self._opened(case)
                self._close_case()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[Any]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        if not (case := case_of(item)):
            return (yield)
        current, note = self._opened(case), Note()
        record, error = current.examiner.record, call.excinfo.value if call.excinfo else None
        if isinstance(error, EngineDownError):
            current.examiner.note([error.finding])
            error = FindingsError([error.finding])
        if isinstance(error, NotRunError | RefusedError):
            call.excinfo = _as_skip(error)
        report = yield
        if report.when == "call" or not report.passed:
            ending = outcomes.show(
                report, outcomes.of_test(item, report, error, case.ask, record.virtual), record
            )
            current.tests.append(ending)
            note.outcome, note.reason = ending.outcome, ending.reason
            if isinstance(error, FindingsError) and ending.outcome == "failed":
                note.causes = list(dict.fromkeys(finding.cause for finding in error.findings))
        if report.when == "teardown":
            outcomes.describe(report, record)
        if current.is_closed:
            self._conclude(current, report, note)
        setattr(report, outcomes.ATTRIBUTE, note.model_dump_json())
        return report

    def _conclude(self, current: _OpenCase, report: pytest.TestReport, note: Note) -> None:
        examiner = current.examiner
        tests = list(current.tests)
        if tests and not current.was_started:
            tests.append(Verdict("not-run", "none of its tests starts an engine"))
        ending = examiner.conclude(tests, excuses_known=not self._runs_xfail)
        if ending.is_red and ending not in current.tests:  # no test has said so yet
            outcomes.show(report, ending, examiner.record)
        note.record, note.pending_files = examiner.record, examiner.pending_files
        has_judged = any(test.outcome not in ("not-run", "unsupported") for test in current.tests)
        note.engine_ran = current.was_started and has_judged
        self._open = None

    def _close_case(self) -> None:
        if self._open and not self._open.is_closed:
            self._open.is_closed = True
            report, examiner = self._collection.request.report, self._open.examiner
            examiner.close(report / "cases" / examiner.spec.id if report else None)

    def close(self) -> None:
        with contextlib.suppress(SetupError):
            self._close_case()
        self._runtime.close()


def _as_skip(error: Exception) -> pytest.ExceptionInfo[BaseException]:
    """For anything else pytest formats a traceback, which is most of the cost of a case that is not run."""
    try:
        pytest.skip(str(error))
    except pytest.skip.Exception as skip:
        return pytest.ExceptionInfo.from_exception(skip)
