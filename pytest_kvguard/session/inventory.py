"""Every case that was collected, before -k, --lf, a shard or anything else has chosen among the tests."""

import difflib
from collections.abc import Collection
from dataclasses import dataclass, field

from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.matrix.case import Case
from pytest_kvguard.session.items import short_name


@dataclass(slots=True)
class CollectedCase:
    """What all the tests of one case id ask of it."""

    tests: set[str] = field(default_factory=set)  # as a known failure names them
    checks: set[str] = field(default_factory=set)
    named_checks: set[str] = field(default_factory=set)
    checks_with_tests: set[str] = field(default_factory=set)
    known_to_fail: dict[str, str] = field(default_factory=dict)  # a known failure's `check`, to its link

    def left_out(self, selected: Collection[str | None]) -> dict[str, str]:
        reasons = dict.fromkeys(sorted(self.named_checks), "no collected test stands for it")
        reasons |= dict.fromkeys(sorted(self.checks_with_tests), "its test was deselected")
        return {check: reason for check, reason in reasons.items() if check not in selected}


class Inventory:
    """Shards are dealt from it, so that no selection moves a case to another shard."""

    def __init__(self) -> None:
        self.cases: dict[str, CollectedCase] = {}

    def add(self, case: Case, test_name: str, check: str | None, names_checks: bool) -> None:
        collected = self.cases.setdefault(case.id, CollectedCase())
        collected.tests.add(short_name(test_name))
        collected.checks.update(case.ask.checks)
        if names_checks:
            collected.named_checks.update(case.ask.checks)
        if check is not None:
            collected.checks_with_tests.add(check)
        for bug in case.ask.known_failures:
            if bug.check is not None:
                collected.known_to_fail[bug.check] = bug.link

    def add_trial(self, trial_id: str) -> None:
        self.cases.setdefault(trial_id, CollectedCase())

    def count_with_check(self, check: str) -> int:
        return sum(check in collected.checks for collected in self.cases.values())

    def require_case(self, case_id: str) -> None:
        if case_id not in self.cases:
            raise SetupError(
                f"There is no case {case_id!r} in this run. The closest are: "
                f"{_closest(case_id, list(self.cases))}."
            )

    def require_known_failures_to_name_tests(self) -> None:
        """With a misspelt name no test would be expected to fail, and nobody would hear of the fix."""
        for case_id, collected in self.cases.items():
            for name, link in collected.known_to_fail.items():
                names = collected.checks | collected.tests
                if name not in names:
                    raise SetupError(
                        f"The known failure {link} has check = {name!r}, but {case_id} has no such check or "
                        f"test. The closest are: {_closest(name, sorted(names))}. "
                        "Name a test without its `test_`."
                    )


def _closest(name: str, names: list[str]) -> str:
    return ", ".join(difflib.get_close_matches(name, names, n=3, cutoff=0)) or "none"
