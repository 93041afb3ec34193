"""What the probe in the scheduler tells those in the workers. It rides on each of the scheduler's outputs."""

from dataclasses import dataclass, field
from typing import Any

_ATTRIBUTE = "kvguard_notes"


@dataclass
class Notes:
    step: int = 0
    owned: dict[str, list[list[int]]] = field(default_factory=dict)  # by request id, and then by KV group
    loaded: dict[str, int] = field(default_factory=dict)  # tokens, of the requests that are admitted
    restarted: list[str] = field(default_factory=list)  # by a reset, of which older releases tell no worker
    failed_blocks: list[int] = field(default_factory=list)  # whose loads have failed since the last output
    spoilt_blocks: list[int] = field(default_factory=list)  # those of them that kvguard made fail
    # By request id, the blocks that a worker is to report as failed, or None for the request as a whole.
    doomed: dict[str, list[int] | None] = field(default_factory=dict)
    encoded: list[str] = field(default_factory=list)  # the hashes that the encoder cache counts


def of(output: Any) -> Notes:
    return getattr(output, _ATTRIBUTE, None) or Notes()


def put_on(output: Any, notes: Notes) -> None:
    setattr(output, _ATTRIBUTE, notes)
