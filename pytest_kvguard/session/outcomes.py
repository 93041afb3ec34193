"""From what a test raised to its verdict, and from a verdict to how pytest shows it."""

from typing import Any

import pytest
from pydantic import BaseModel

from pytest_kvguard import options
from pytest_kvguard.checks import standing_bugs
from pytest_kvguard.domain import verdict
from pytest_kvguard.domain.ask import Ask
from pytest_kvguard.domain.errors import NotRunError, SetupError
from pytest_kvguard.domain.findings import FindingsError
from pytest_kvguard.domain.record import CaseRecord
from pytest_kvguard.domain.settings import KnownFailure
from pytest_kvguard.domain.verdict import Outcome, Verdict
from pytest_kvguard.session.items import short_name
from pytest_kvguard.support import installation

ATTRIBUTE = "kvguard"


class Note(BaseModel):
    """Rides on a test report, from the process that ran the test to the one that reports."""

    outcome: Outcome | None = None  # of the test
    reason: str | None = None
    causes: list[str] = []  # of the findings that failed it
    record: CaseRecord | None = None  # with a case's last report, and holding the case's outcome
    engine_ran: bool = False
    pending_files: dict[str, str] = {}


def known_failures(item: pytest.Item, ask: Ask) -> list[KnownFailure]:
    """Those that this test is expected to show on this release."""
    if item.config.getoption("runxfail", False):
        return []
    name = short_name(getattr(item, "originalname", ""))
    release = installation.vllm_release()
    return [bug for bug in ask.known_failures if bug.applies_to(release) and bug.check in (None, name)]


def of_test(
    item: pytest.Item, report: pytest.TestReport, error: BaseException | None, ask: Ask, virtual: bool | None
) -> Verdict:
    known = known_failures(item, ask)
    if isinstance(error, pytest.skip.Exception):
        error = NotRunError(str(error))
    standing = [] if item.config.getoption("runxfail", False) else standing_bugs.in_this_release()
    ours = verdict.of_exception(error, known + standing, ask.required, virtual) if error else None
    is_marked_xfail = hasattr(report, "wasxfail") and report.skipped
    # A user's xfail mark must not turn kvguard's own error green.
    if is_marked_xfail and (ours is None or ours.outcome == "failed"):
        expected = tuple(error.findings) if isinstance(error, FindingsError) else ()
        return Verdict("known-failure", report.wasxfail, expected)
    if ours:
        return ours
    if report.failed:
        return Verdict("failed" if report.when == "call" else "error")
    may_miss_a_bug = "fuzz" in ask.checks or item.config.getoption(options.flag("workload"))
    return verdict.of_pass([] if may_miss_a_bug else known, virtual)


def of_trial(error: BaseException | None) -> Verdict:
    if isinstance(error, NotRunError | pytest.skip.Exception):
        return Verdict("not-run", str(error))
    if error:
        return Verdict("error", str(error) if isinstance(error, SetupError) else None)
    return Verdict("passed")


def show(report: pytest.TestReport, ending: Verdict, record: CaseRecord) -> Verdict:
    """Makes pytest's report say the same. A failure that is not kvguard's gets its reason from there."""
    if ending.outcome == "passed":
        return ending
    if ending.outcome == "known-failure":
        report.outcome, report.wasxfail = "skipped", f"known failure: {ending.reason}"
        report.longrepr = report.wasxfail
        return ending
    vars(report).pop("wasxfail", None)
    if not ending.is_red:
        file, line, _ = report.location
        report.outcome, report.longrepr = "skipped", (file, line or 0, f"{ending.outcome}: {ending.reason}")
    elif ending.reason:
        report.outcome = "failed"
        report.longrepr = f"{ending.outcome.upper()} {record.label}\n{ending.reason}\n  rerun: {record.rerun}"
    else:
        report.sections.append(("kvguard", f"{record.label}\nrerun: {record.rerun}"))
        return Verdict(ending.outcome, report.longreprtext[-4000:])
    return ending


def describe(report: pytest.TestReport, record: CaseRecord) -> None:
    """For --junitxml."""
    properties: list[tuple[str, Any]] = [
        ("case", record.id),
        ("vllm", installation.version("vllm")),
        ("device", record.device),
        ("virtual", record.virtual),
        ("coverage", record.coverage.summary),
        ("waived", ", ".join(record.coverage.waived)),
        *(("finding", finding) for finding in record.findings),
    ]
    report.user_properties += [(f"kvguard.{name}", str(value)) for name, value in properties]
