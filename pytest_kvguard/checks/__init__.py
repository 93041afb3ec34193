"""The table of checks that a suite can name."""

import importlib
from typing import TYPE_CHECKING, Protocol, cast

from pytest_kvguard.domain.ask import Ask
from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.domain.result import Result

if TYPE_CHECKING:
    from pytest_kvguard.checks.examination import Examination

# Each is a module of this package. A case's tests run in this order.
CHECKS = (
    "geometry",
    "ledger",
    "logprobs",
    "gsm8k",
    "selection",
    "throughput",
    "fuzz",
    "noise",
    "hashes",
    "memory",
)


class Check(Protocol):
    def owes(self, examination: "Examination", ask: Ask) -> list[str]:
        """The subjects that a pass vouches for. Any of which `run` then says nothing is a gap."""

    def run(self, examination: "Examination", ask: Ask, result: Result) -> None: ...


def load(name: str) -> Check:
    """On demand, since scipy alone takes a second to import."""
    if name not in CHECKS:
        raise SetupError(f"Unknown check {name!r}. Use {', '.join(CHECKS)}.")
    return cast(Check, importlib.import_module(f"{__name__}.{name}"))
