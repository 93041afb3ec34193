"""One thing that cases need of a machine."""

from dataclasses import dataclass
from typing import Literal

# A run stops on what is `lacking`. It goes on with what is `partial`, but some cases are errors or not run.
State = Literal["ok", "partial", "lacking"]


@dataclass(frozen=True)
class Need:
    name: str
    state: State
    text: str  # what was found and, unless it is ok, the remedy


def gibibytes(count: float) -> str:
    return f"{count / (1 << 30):.2f} GiB"
