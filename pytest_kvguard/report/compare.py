"""Comparing two runs."""

from collections.abc import Iterator
from dataclasses import dataclass

from pytest_kvguard.domain import subjects
from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.domain.findings import errors
from pytest_kvguard.domain.record import CaseRecord
from pytest_kvguard.report.record import Report
from pytest_kvguard.report.text import first_line, some_of

_UNCHECKED = ("unsupported", "not-run")


@dataclass(frozen=True)
class Comparison:
    text: str
    is_worse: bool


def compare(before: Report, after: Report) -> Comparison:
    if not before.cases:
        raise SetupError("The earlier report has no cases, so there is nothing to compare with.")
    old = {case.id: case for case in before.cases}
    new = {case.id: case for case in after.cases}
    in_both = [(old[case.id], case) for case in after.cases if case.id in old]
    has_coverage = any(case.coverage.states() for case in after.cases)
    worse = {
        "Newly failing": [
            f"{case.label}: {_outcome(old.get(case.id))} -> {case.outcome}: {first_line(case.reason)}"
            for case in after.cases
            if _newly_fails(old.get(case.id), case)
        ],
        "New error findings": [line for case in after.cases for line in _new_errors(old.get(case.id), case)],
        "No longer checked": [
            f"{case.label}: {case.outcome} -> {_outcome(new.get(case.id))}"
            for case in before.cases
            if _is_no_longer_checked(case, new.get(case.id))
        ],
        "Coverage lost": [line for was, now in in_both for line in _lost_coverage(was, now, has_coverage)],
        "Problems of the later run": list(_problems(after)),
    }
    other = {
        "Fixed": [
            now.label
            for was, now in in_both
            if now.outcome == "passed" and (was.is_red or was.outcome == "known-failure")
        ],
        "Geometry changed": [line for was, now in in_both for line in _geometry_changes(was, now)],
        "Hits, evictions or preemptions changed": [
            line for pair in in_both for line in _count_changes(*pair)
        ],
    }
    lines = [f"before: {_label(before)}", f"after:  {_label(after)}"]
    for title, entries in (worse | other).items():
        lines += ["", f"{title}:" if entries else f"{title}: none", *(f"  {entry}" for entry in entries)]
    return Comparison("\n".join(lines), any(worse.values()))


def _label(report: Report) -> str:
    is_unnamed = report.commit and report.commit not in report.setting
    return f"{report.totals}; {report.setting}" + (f", built from {report.commit}" if is_unnamed else "")


def _outcome(case: CaseRecord | None) -> str:
    return case.outcome if case else "absent"


def _was_checked(case: CaseRecord | None) -> bool:
    """One test that is skipped makes a case not-run, whatever its others examined."""
    return case is not None and (case.outcome not in _UNCHECKED or bool(case.coverage.examined))


def _is_no_longer_checked(was: CaseRecord, now: CaseRecord | None) -> bool:
    if was.outcome not in _UNCHECKED:
        return now is None or now.outcome in _UNCHECKED
    return _was_checked(was) and not _was_checked(now)


def _broken_rules(case: CaseRecord | None) -> set[str]:
    return {finding.rule for finding in errors(case.findings)} if case else set()


def _newly_fails(was: CaseRecord | None, now: CaseRecord) -> bool:
    if now.outcome == "known-failure":
        return was is not None and was.outcome == "passed"
    if not now.is_red:
        return False
    if was is None or not was.is_red:
        return True
    is_now_blamed = (was.outcome, now.outcome) == ("error", "failed")
    return is_now_blamed or bool(_broken_rules(now) - _broken_rules(was))


def _new_errors(was: CaseRecord | None, now: CaseRecord) -> Iterator[str]:
    """In a case that is not red, such as one whose test narrows itself."""
    if now.is_red or _newly_fails(was, now):
        return
    if now.outcome == "known-failure" and not _was_checked(was):  # it came with its errors expected
        return
    known = _broken_rules(was)
    for finding in errors(now.findings):
        if finding.rule not in known:
            known.add(finding.rule)
            yield f"{now.label}: {now.outcome}, with {finding.heading}: {first_line(finding.message)}"


def _lost_coverage(was: CaseRecord, now: CaseRecord, has_coverage: bool) -> Iterator[str]:
    """A report from before there was `coverage` can answer only for workloads."""
    if not _was_checked(now):  # the whole case is listed instead
        return
    still_examined, states = set(_examined(now)), now.coverage.states()
    for subject in _examined(was):
        is_workload = subjects.kind_of(subject) == "workload"
        if subject in still_examined or not (has_coverage or is_workload):
            continue
        if subject in states:
            state = "a gap" if states[subject] == "gaps" else states[subject]
            yield f"{now.label}: {subject} is {state}: {first_line(now.coverage.reasons.get(subject))}"
        else:
            yield f"{now.label}: {subject} is no longer examined"


def _examined(case: CaseRecord) -> list[str]:
    if case.coverage.states():
        return case.coverage.examined
    return [subjects.workload(name) for name, status in case.workloads.items() if status == "ran"]


def _problems(report: Report) -> Iterator[str]:
    yield from report.problems
    if unfinished := report.unfinished:
        yield f"Unfinished: {some_of(unfinished, 20)}."


def _geometry_changes(was: CaseRecord, now: CaseRecord) -> Iterator[str]:
    old, new = was.geometry(), now.geometry()
    places: dict[str, list[str]] = {}  # by their change, as one size has many copies
    for where in old | new:
        if old.get(where) != new.get(where):
            places.setdefault(f"{old.get(where, 'absent')} -> {new.get(where, 'absent')}", []).append(where)
    if old and new and places:
        yield now.label
        yield from (f"  {some_of(own, 1)}: {change}" for change, own in places.items())


def _count_changes(was: CaseRecord, now: CaseRecord) -> Iterator[str]:
    for workload, counts in now.counts.items():
        earlier = was.counts.get(workload, {})
        changes = [
            f"{name} {earlier[name]} -> {count}"
            for name, count in counts.items()
            if earlier.get(name, count) != count
        ]
        if changes:
            yield f"{now.label}, {workload}: {', '.join(changes)}"
