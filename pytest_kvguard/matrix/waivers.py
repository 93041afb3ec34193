"""The names that a waiver may give. A misspelt one would leave its gap open and seem to do nothing."""

import difflib
import re
from collections.abc import Iterable
from typing import Any

from pytest_kvguard.checks import CHECKS, features
from pytest_kvguard.domain import subjects
from pytest_kvguard.domain.deployment import ARGUMENT
from pytest_kvguard.matrix.axes import VERIFIERS
from pytest_kvguard.workloads.general import ALL


def parse(given: Iterable[Any]) -> tuple[str, ...]:
    """Raises ValueError."""
    known = [
        *map(subjects.workload, ALL),
        *map(subjects.feature, features.NAMES),
        *map(subjects.axis, VERIFIERS),
        *map(subjects.check, CHECKS),
    ]
    names = tuple(dict.fromkeys(str(name).strip().lower() for name in given))
    for name in names:
        kind, _, rest = name.partition(":")
        is_group = kind == "group" and re.fullmatch(r"[0-9]+(:(geometry|ledger))?", rest)
        is_feature = kind == "feature" and features.is_name(rest)
        is_argument = re.fullmatch(f"{ARGUMENT}[a-z0-9-]+", name)  # of a deployment's line
        if name not in known and not is_group and not is_feature and not is_argument:
            close = difflib.get_close_matches(name, [*known, "group:0", "group:0:ledger"], n=3, cutoff=0)
            raise ValueError(f"there is no subject {name!r} to waive; the closest are {', '.join(close)}")
    return names
