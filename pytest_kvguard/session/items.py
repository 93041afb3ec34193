"""Which case, or which conformance trial, a pytest item runs on, and what its test is called."""

from typing import Any

import pytest

from pytest_kvguard.conformance.trial import TrialCase
from pytest_kvguard.matrix.case import Case


def parameters_of(item: object) -> dict[str, Any]:
    return getattr(getattr(item, "callspec", None), "params", {})


def case_of(item: pytest.Item | None) -> Case | None:
    case = parameters_of(item).get("kv_case")
    return case if isinstance(case, Case) else None


def trial_of(item: pytest.Item | None) -> TrialCase | None:
    case = parameters_of(item).get("kv_trial")
    return case if isinstance(case, TrialCase) else None


def short_name(test_name: str) -> str:
    """As a known failure's `check` names the test."""
    return test_name.removeprefix("test_").lower()
