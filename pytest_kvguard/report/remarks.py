"""What there is to say of the cases beside their outcomes. Cases of which the same is said share a remark."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from pytest_kvguard.domain.findings import errors
from pytest_kvguard.domain.record import CaseRecord
from pytest_kvguard.report.text import first_line


@dataclass
class Remark:
    heading: str
    detail: str  # that of the first of its cases
    cases: list[CaseRecord] = field(default_factory=list)

    @property
    def labels(self) -> list[str]:
        return [case.label for case in self.cases]


def causes(cases: list[CaseRecord]) -> list[Remark]:
    """Of the failed cases' findings. The commonest comes first."""
    failed = [case for case in cases if case.outcome == "failed"]
    found = _grouped((each.cause, str(each), case) for case in failed for each in errors(case.findings))
    return sorted(found, key=lambda remark: -len(remark.cases))


def with_new_causes(cases: list[CaseRecord]) -> list[CaseRecord]:
    """The red cases, less those whose every finding has the cause of an earlier one's."""
    shown: set[str] = set()
    new = []
    for case in filter(lambda case: case.is_red, cases):
        own = {finding.cause for finding in errors(case.findings)}
        if case.outcome != "failed" or not own or own - shown:
            new.append(case)
        shown |= own
    return new


def coverage(cases: list[CaseRecord]) -> list[Remark]:
    return _grouped((f"{case.cell}: {case.coverage_line}", "", case) for case in cases if case.coverage_line)


def gaps(cases: list[CaseRecord]) -> list[Remark]:
    return _grouped(
        (f"{subject}: {case.why_unexamined(subject)}", "", case)
        for case in cases
        for subject in case.coverage.gaps
    )


def waivers(cases: list[CaseRecord]) -> list[Remark]:
    return _grouped(
        (f"{subject}: {case.why_unexamined(subject)}", "", case)
        for case in cases
        for subject in case.coverage.waived
    )


def twins(cases: list[CaseRecord]) -> list[Remark]:
    """What was shrunk, since a pass on a twin is none on the model itself."""
    return _grouped((_twin_line(case), "", case) for case in cases if case.shrunk)


def _twin_line(case: CaseRecord) -> str:
    changes = "; ".join(f"{key} {change}" for key, change in case.shrunk.items())
    return f"{case.axes.get('model')} has seeded weights, and: {changes}"


def errors_that_failed_nothing(cases: list[CaseRecord]) -> list[Remark]:
    """A narrow test or a known failure let them through. There is at most one for each rule and outcome."""
    return _grouped(
        (f"{finding.check}: {finding.rule} ({case.outcome})", finding.message, case)
        for case in cases
        if case.outcome != "failed"
        for finding in errors(case.findings)
    )


def warnings(cases: list[CaseRecord]) -> list[Remark]:
    return _grouped(
        (finding.rule, "", case)
        for case in cases
        for finding in case.findings
        if finding.severity == "warning"
    )


def excuses(cases: list[CaseRecord]) -> list[Remark]:
    """Why cases neither passed nor turned the run red."""
    return _grouped(
        (f"{case.outcome}: {first_line(case.reason)}", "", case)
        for case in cases
        if case.outcome != "passed" and not case.is_red
    )


def _grouped(said: Iterable[tuple[str, str, CaseRecord]]) -> list[Remark]:
    remarks: dict[str, Remark] = {}
    for heading, detail, case in said:
        remark = remarks.setdefault(heading, Remark(heading, detail))
        if not remark.cases or remark.cases[-1] is not case:
            remark.cases.append(case)
    return list(remarks.values())
