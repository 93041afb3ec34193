"""The pure functions from results to coverage, and from coverage to an outcome."""

from hypothesis import given
from hypothesis import strategies as st

from pytest_kvguard.domain import coverage, verdict
from pytest_kvguard.domain.coverage import Coverage
from pytest_kvguard.domain.findings import Finding
from pytest_kvguard.domain.result import Result
from pytest_kvguard.domain.settings import KnownFailure
from pytest_kvguard.domain.verdict import OUTCOMES, Verdict

SUBJECTS = ["workload:a", "workload:b", "group:0:ledger", "group:0:geometry", "feature:c"]
subject_sets = st.sets(st.sampled_from(SUBJECTS))
METHODS = ["saw", "gap", "waived", "inapplicable"]
notes = st.lists(
    st.tuples(st.sampled_from(METHODS), st.sampled_from(SUBJECTS)),
    max_size=8,
)
findings = st.builds(
    Finding,
    check=st.just("ledger"),
    rule=st.sampled_from(["first", "second"]),
    severity=st.sampled_from(["error", "warning"]),
    message=st.just(""),
    facts=st.sampled_from([(), ("late",)]),
)
BUG = KnownFailure(rule="first", facts=("late",), vllm=">=0.1", link="https://example.org/1")


def covered(owed, noted):
    result = Result()
    for method, subject in noted:
        getattr(result, method)(subject, 1 if method == "saw" else "why")
    return coverage.account(owed, result)


@given(subject_sets, notes)
def test_an_owed_subject_is_a_gap_unless_something_was_said_for_it(owed, noted):
    spoken_for = {subject for _, subject in noted}
    declared = {subject for method, subject in noted if method == "gap"}
    found = covered(owed, noted)
    assert set(found.gaps) == (owed - spoken_for) | declared
    assert set(found.examined) == {subject for method, subject in noted if method == "saw"} - declared
    assert len(found.states()) == len(found.gaps + found.examined + found.waived + found.inapplicable)


@given(subject_sets, notes, subject_sets, notes)
def test_one_checks_gap_is_not_closed_by_another(owed, noted, other_owed, other_noted):
    first, second = covered(owed, noted), covered(other_owed, other_noted)
    assert set(first.merged(second).gaps) == {*first.gaps, *second.gaps}
    assert first.merged(second).states() == second.merged(first).states()


@given(
    tests=st.lists(st.sampled_from(OUTCOMES).map(Verdict), max_size=3),
    found=st.lists(findings, max_size=3),
    owed=subject_sets,
    noted=notes,
    waivers=subject_sets,
    is_known=st.booleans(),
    is_narrow=st.booleans(),
)
def test_a_case_is_red_just_when_something_stands_that_nobody_accepted(
    tests, found, owed, noted, waivers, is_known, is_narrow
):
    gaps = set(covered(owed, noted).gaps) - waivers
    errors = [finding for finding in found if finding.severity == "error"]
    unknown = [each for each in errors if not (is_known and (each.rule, each.facts) == ("first", ("late",)))]
    outcome = verdict.of_case(
        tests, found, covered(owed, noted).waiving(waivers), [BUG] if is_known else [], is_narrow
    )
    is_red_by_tests = not tests or any(test.is_red for test in tests)
    assert outcome.is_red == (is_red_by_tests or bool(gaps) or (bool(unknown) and not is_narrow))
    if outcome.outcome == "passed":
        assert {test.outcome for test in tests} == {"passed"}
        assert is_narrow or not errors


def test_a_group_counts_only_if_each_of_its_checks_does():
    found = Coverage(
        examined=["workload:a", "group:0:geometry", "group:0:ledger", "group:1:geometry"],
        waived=["workload:b", "group:1:ledger"],
        inapplicable=["workload:c"],
    )
    assert found.summary == "1 of 2 workloads, 1 of 2 groups"


def test_a_groups_waiver_covers_each_of_its_checks_and_no_other_group():
    found = Coverage(gaps=["group:1:geometry", "group:1:ledger", "group:10:ledger"]).waiving(["group:1"])
    assert found.gaps == ["group:10:ledger"]


def test_a_crash_is_told_before_the_known_failure_that_it_kept_from_showing():
    missed, crashed = verdict.of_pass([BUG]), Verdict("failed", "It crashed.")
    assert verdict.of_case([missed, crashed], [], Coverage()) == crashed
    assert verdict.of_case([Verdict("passed"), missed], [], Coverage()) == missed
