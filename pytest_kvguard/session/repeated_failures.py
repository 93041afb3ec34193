"""Keeps pytest from spelling out one cause for each test that it fails."""

from collections import UserString
from collections.abc import Iterable

import pytest

from pytest_kvguard.session.outcomes import ATTRIBUTE, Note


def shorten(reports: Iterable[pytest.TestReport]) -> None:
    """Call it once the JUnit file and the report have each failure whole."""
    shown_by: dict[str, str] = {}
    for report in reports:
        causes = Note.model_validate_json(getattr(report, ATTRIBUTE, "{}")).causes
        lines = report.longreprtext.splitlines()
        if causes and shown_by.keys() >= set(causes):
            earlier = ", ".join(dict.fromkeys(shown_by[cause] for cause in causes))
            report.longrepr = "\n".join([*lines[:2], f"  As in {earlier}.", lines[-1]])
        for cause in causes:
            shown_by.setdefault(cause, report.head_line or report.nodeid)


def keep_out_of_short_summary(reports: Iterable[pytest.TestReport]) -> None:
    """Where `CI` is set, pytest's short summary repeats the whole of a failure that is a plain `str`."""
    for report in reports:
        if hasattr(report, ATTRIBUTE) and isinstance(report.longrepr, str):
            report.longrepr = UserString(report.longrepr)  # type: ignore[assignment]
