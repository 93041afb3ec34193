"""A `vllm serve` line: what vLLM reads in it, and what kvguard makes of each argument."""

from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import BaseModel

ARGUMENT = "argument:"  # before a name, the subject that is a gap when that argument is left out
Fate = Literal["kept", "scaled", "ignored", "gap"]


@dataclass(frozen=True)
class Parsed:
    """Only what the line gives, by vLLM's names, as plain data."""

    model: str | None = None
    engine: dict[str, Any] = field(default_factory=dict)
    server: tuple[str, ...] = ()  # the arguments that never reach the engine


@dataclass(frozen=True)
class Judgement:
    """What vLLM makes of a line at its real sizes. With neither, it accepts the line."""

    refusal: str | None = None
    obstacle: str | None = None  # why it could not say


class Decision(BaseModel):
    """What became of one argument or variable. It shows no value that was left out, which may be secret."""

    name: str  # such as --max-model-len, --kv-transfer-config.kv_port or VLLM_PORT
    fate: Fate
    note: str  # the value that is kept, the old and the new one, or why it is left out

    @property
    def subject(self) -> str:
        return ARGUMENT + self.name.partition(".")[0].lower().replace("_", "-").strip("-")


class Deployment(BaseModel):
    model: str  # as the line names it
    table: dict[str, Any]  # the [[matrix]] table that stands for it
    decisions: list[Decision]
    unjudged: str | None = None  # why vLLM could not judge the line at its real sizes

    @property
    def gaps(self) -> dict[str, str]:
        """The reason for each subject."""
        reasons: dict[str, list[str]] = {}
        for each in self.decisions:
            if each.fate == "gap":
                reasons.setdefault(each.subject, []).append(f"{each.name} was left out: {each.note}")
        return {subject: "; ".join(found) for subject, found in reasons.items()}
