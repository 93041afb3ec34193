"""Runs conformance trials in the process that runs the tests. Neighbouring trials share one bench."""

from collections.abc import Generator
from typing import Any

import pytest

from pytest_kvguard.conformance import site
from pytest_kvguard.conformance.bench import Bench
from pytest_kvguard.conformance.trial import TrialCase
from pytest_kvguard.domain.errors import NotRunError, SetupError
from pytest_kvguard.domain.record import CaseRecord
from pytest_kvguard.engine.runtime import Runtime
from pytest_kvguard.session import outcomes
from pytest_kvguard.session.items import trial_of
from pytest_kvguard.session.outcomes import Note
from pytest_kvguard.session.plan import Plan


class Trials:
    def __init__(self, runtime: Runtime, plan: Plan) -> None:
        self._runtime, self._plan = runtime, plan
        self._bench: Bench | None = None
        self._records: dict[str, CaseRecord] = {}

    def _record_of(self, case: TrialCase) -> CaseRecord:
        axes = {"gpu": case.gpu, "kernel": case.trial.kernel, "trial": case.trial.name}
        return self._records.setdefault(
            case.id, CaseRecord(id=case.id, axes=axes, rerun=self._plan.reruns[case.id])
        )

    def run(self, case: TrialCase) -> None:
        """A disagreement blames kvguard's stand-in and not vLLM, so it is an error."""
        if reason := case.trial.why_not_run():
            raise NotRunError(reason)
        self._bench = self._bench or Bench(self._runtime, site.find(case.gpu, self._runtime.settings.device))
        record, placement = self._record_of(case), self._bench.site.placement
        record.virtual, record.device = placement.virtual, placement.description
        if disagreement := self._bench.run(case.trial, record):
            raise SetupError(disagreement)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, None, None]:
        try:
            return (yield)
        finally:
            case, following = trial_of(item), trial_of(nextitem)
            if case and (not following or following.gpu != case.gpu):
                self.close()  # an engine may want the lease next

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[Any]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if case := trial_of(item):
            record, note = self._record_of(case), Note()
            if report.when == "call" or call.excinfo:
                ending = outcomes.show(report, outcomes.of_trial(call.excinfo and call.excinfo.value), record)
                record.outcome, record.reason = ending.outcome, ending.reason
                note.outcome, note.reason = ending.outcome, ending.reason
            if report.when == "teardown":
                outcomes.describe(report, record)
                note.record, note.engine_ran = record, record.device is not None
            setattr(report, outcomes.ATTRIBUTE, note.model_dump_json())
        return report

    def close(self) -> None:
        if self._bench:
            self._bench.close()
            self._bench = None
