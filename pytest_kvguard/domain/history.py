"""What happened to the blocks in one run, and which line of vLLM did it."""

from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel

OnBlocks = Literal["allocated", "reused", "written", "zeroed", "copied", "cached", "evicted", "freed"]
# These name no block. They decide what is done to some.
Decision = Literal[
    "made", "reset", "hashed", "streamed", "looked up", "cut", "asked", "slid", "loading", "handed over"
]
SCHEDULING, RUNNING, AFTER = range(3)


@dataclass(frozen=True)
class Event:
    step: int
    phase: int  # of the step
    action: OnBlocks | Decision
    request: str | None = None
    blocks: tuple[int, ...] = ()
    detail: str = ""
    lines: tuple[str, ...] = ()  # the function that did it, and then its callers

    @property
    def what(self) -> str:
        return ", ".join(filter(None, [self.request and repr(self.request), self.detail]))


class BlockMap(BaseModel):
    """Some of a workload's blocks, around the access that a finding is about."""

    workload: str
    step: int
    block: int
    blocks: list[int]
    steps: list[int]
    holders: list[list[list[str]]]  # by block, and then by step
    events: list[Event]
    cut_blocks: list[int] = []  # whose earlier events are left out
