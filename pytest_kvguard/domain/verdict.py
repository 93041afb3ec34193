"""From how its tests ended, what was found and what was covered, to a case's outcome."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from pytest_kvguard.domain.ask import Required
from pytest_kvguard.domain.coverage import Coverage
from pytest_kvguard.domain.errors import UNSEEN_BY_A_REAL_GPU, NotRunError, RefusedError, SetupError
from pytest_kvguard.domain.findings import Finding, FindingsError, errors
from pytest_kvguard.domain.settings import KnownFailure

Outcome = Literal["failed", "error", "unsupported", "not-run", "known-failure", "passed"]
# Worst first.
OUTCOMES: tuple[Outcome, ...] = ("failed", "error", "unsupported", "not-run", "known-failure", "passed")
RED = ("failed", "error")
VIRTUAL_ONLY_RULES = (*(fault.rule for fault in UNSEEN_BY_A_REAL_GPU), "ignores-later-tokens")


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    reason: str | None = None
    expected: tuple[Finding, ...] = ()  # the errors that make it a known failure
    misses_known_failure: bool = False

    @property
    def is_red(self) -> bool:
        return self.outcome in RED


def worst(outcomes: Iterable[Outcome]) -> Outcome:
    return min(outcomes, key=OUTCOMES.index, default="not-run")


def leading(verdicts: Iterable[Verdict]) -> Verdict:
    """The worst. Another failure, such as a crash, may be why a known one did not show."""
    return min(verdicts, key=lambda verdict: (OUTCOMES.index(verdict.outcome), verdict.misses_known_failure))


def of_case(
    tests: Sequence[Verdict],
    findings: Sequence[Finding],
    coverage: Coverage,
    known: Sequence[KnownFailure] = (),
    is_narrow: bool = False,
) -> Verdict:
    """The one place where a case gets its outcome. `is_narrow`: each of its tests narrows itself."""
    verdicts = list(tests) or [Verdict("error", "None of its tests ran.")]
    expected = {finding for test in tests for finding in test.expected}
    unasserted = [finding for finding in errors(findings) if finding not in expected]
    if unasserted and not is_narrow:
        verdict = of_findings(unasserted, known)
        if verdict.is_red:
            verdict = Verdict("failed", f"No test asserted these errors, but they stand:\n{verdict.reason}")
        verdicts.append(verdict)
    if coverage.gaps:
        verdicts.append(Verdict("error", coverage.describe_gaps()))
    return leading(verdicts)


def of_findings(findings: Sequence[Finding], known: Sequence[KnownFailure]) -> Verdict:
    bugs = [next((bug for bug in known if bug.explains(finding)), None) for finding in findings]
    if not all(bugs):
        return Verdict("failed", str(FindingsError(findings)))
    links = dict.fromkeys(bug.link for bug in bugs if bug)
    return Verdict("known-failure", ", ".join(links), tuple(findings))


def of_exception(
    error: BaseException, known: Sequence[KnownFailure], required: Required, virtual: bool | None
) -> Verdict | None:
    """A test's verdict, if what it raised is kvguard's. `virtual` is None where it had no device."""
    if isinstance(error, FindingsError):
        return of_findings(error.findings, known)
    if isinstance(error, SetupError):
        return Verdict("error", str(error))
    is_required = virtual is False if required == "on-real-gpu" else bool(required)
    if isinstance(error, RefusedError):
        if is_required:
            return Verdict("failed", f"This case is required, but is unsupported: {error}")
        return Verdict("unsupported", str(error))
    if isinstance(error, NotRunError):
        if is_required and required != "if-present":  # a release may lack the backend altogether
            return Verdict("error", f"This case is required, but is not-run: {error}")
        return Verdict("not-run", str(error))
    return None


def of_pass(known: Sequence[KnownFailure], virtual: bool | None = True) -> Verdict:
    """A test that raised nothing, although `known` may say that it should have."""
    for bug in known:
        if virtual is not False or bug.rule not in VIRTUAL_ONLY_RULES:
            missed = f"The known failure {bug.link} no longer breaks {bug.rule}."
            advice = "If it is fixed, end its version range."
            return Verdict("failed", f"{missed} {advice}", misses_known_failure=True)
    if known:
        unchecked = f"only the virtual GPU checks {known[0].rule}, by which {known[0].link} shows"
        return Verdict("not-run", f"it found nothing, but {unchecked}")
    return Verdict("passed")
