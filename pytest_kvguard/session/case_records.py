"""Gathers test reports into a record for each case, in the process that reports."""

from dataclasses import dataclass, field

import pytest

from pytest_kvguard.domain import verdict
from pytest_kvguard.domain.findings import errors
from pytest_kvguard.domain.record import CaseRecord
from pytest_kvguard.domain.verdict import Verdict
from pytest_kvguard.session.outcomes import ATTRIBUTE, Note
from pytest_kvguard.session.plan import Plan


@dataclass
class _RunningCase:
    waiting: set[str] = field(default_factory=set)  # the node ids of the tests that have yet to end
    verdicts: list[tuple[str, Verdict]] = field(default_factory=list)  # a test may have one for each phase
    record: CaseRecord | None = None


class CaseRecords:
    """A case is finished when the last of its tests has been torn down."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._running = {case_id: _RunningCase() for case_id in plan.reruns}
        for nodeid, case_id in plan.tests.items():
            self._running[case_id].waiting.add(nodeid)
        self._pending_files: dict[str, dict[str, str]] = {}
        self.finished: dict[str, CaseRecord] = {}
        self.has_engine_run = False

    def add(self, report: pytest.TestReport) -> CaseRecord | None:
        """Gives the case's record if this report finished it."""
        case_id = self._plan.tests[report.nodeid]
        running = self._running[case_id]
        if hasattr(report, ATTRIBUTE):
            note = Note.model_validate_json(getattr(report, ATTRIBUTE))
        else:  # xdist made this report up, for a worker that died
            note = Note(outcome="error", reason=report.longreprtext)
        if note.outcome:
            test = report.nodeid.rpartition("::")[2].replace(f"[{case_id}]", "")
            running.verdicts.append((test, Verdict(note.outcome, note.reason)))
        if note.record:
            running.record = note.record
            self._pending_files[case_id] = note.pending_files
            self.has_engine_run |= note.engine_ran
        if report.when in ("setup", "call"):
            return None
        running.waiting.discard(report.nodeid)
        return None if running.waiting else self._finish(case_id)

    def finish_red_cases(self) -> None:
        """A case that -x cut short is red already, and need not wait for its other tests."""
        for case_id, running in self._running.items():
            if case_id not in self.finished and any(ending.is_red for _, ending in running.verdicts):
                self._finish(case_id)

    def in_order(self) -> list[CaseRecord]:
        return [self.finished[case_id] for case_id in self._plan.reruns if case_id in self.finished]

    def files_to_write(self) -> dict[str, str]:
        """Baselines by path, each from the first case in the suite's order that passed with no error."""
        texts: dict[str, str] = {}
        for case in self.in_order():
            if case.outcome == "passed" and not errors(case.findings):
                for path, text in self._pending_files[case.id].items():
                    texts.setdefault(path, text)
        return texts

    def _finish(self, case_id: str) -> CaseRecord:
        running = self._running[case_id]
        case, endings = running.record, [ending for _, ending in running.verdicts]
        if case:  # its worker gave the verdict, but knows nothing of a worker that died before it
            endings.insert(0, Verdict(case.outcome, case.reason))
        else:
            case = CaseRecord(id=case_id, rerun=self._plan.reruns[case_id])
            endings.append(Verdict("error", "The case was cut short before its verdict."))
        worst = verdict.leading(endings)
        case.outcome, case.reason = worst.outcome, worst.reason
        for test, ending in running.verdicts:
            case.tests[test] = verdict.worst([case.tests.get(test, "passed"), ending.outcome])
        self.finished[case_id] = case
        return case
