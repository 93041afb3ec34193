"""Groups findings by their cause, as far as they show it."""

from collections.abc import Sequence
from dataclasses import dataclass

from pytest_kvguard.domain.findings import Finding, errors
from pytest_kvguard.domain.settings import KnownFailure

# A finding of an earlier check is nearer to the cause than what follows from it.
_NEAREST_FIRST = ("geometry", "ledger", "engine", "workload", "logprobs")


@dataclass(frozen=True)
class Cause:
    name: str
    is_known: bool


def of(finding: Finding, known: Sequence[KnownFailure], backend: str) -> Cause:
    if bug := next((bug for bug in known if bug.explains(finding)), None):
        return Cause(bug.link, is_known=True)
    parts = [finding.rule, *finding.facts]
    if finding.check == "engine":
        parts.append(finding.gist)
    elif finding.check == "logprobs":
        parts.append(backend)
    return Cause(", ".join(parts), is_known=False)


def nearest(findings: Sequence[Finding]) -> list[Finding]:
    """The errors of the first check that has any."""
    by_check = ([each for each in errors(findings) if each.check == check] for check in _NEAREST_FIRST)
    return next(filter(None, by_check), [])
