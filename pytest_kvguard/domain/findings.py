"""A finding: one broken rule, with what is needed to locate it."""

import re
from collections.abc import Iterable
from typing import Literal

from pydantic import BaseModel

from pytest_kvguard.domain.history import Event

Severity = Literal["error", "warning"]


class Finding(BaseModel, frozen=True):
    check: str
    rule: str
    severity: Severity = "error"
    message: str
    rank: int | None = None
    group: int | None = None
    workload: str | None = None
    facts: tuple[str, ...] = ()  # what sets it apart from others of its rule, such as "after-preemption"
    step: int | None = None  # from 1, in its workload
    request: str | None = None
    block: int | None = None
    slot: int | None = None
    source_block: int | None = None  # where what the block holds was made, if that is another
    history: tuple[Event, ...] = ()

    @property
    def cause(self) -> str:
        """What it shares with findings that have its cause, as far as they show that."""
        parts = [f"{self.check}: {self.rule}", *self.facts]
        if self.step is None and self.request is None:
            parts.append(" ".join(self.gist.split()))
        return ", ".join(parts)

    @property
    def gist(self) -> str:
        """Its first line, less the numbers and names that differ each time."""
        return re.sub(r"'[^']*'|0x\w+|\d+", "_", self.message.partition("\n")[0])[:120]

    @property
    def heading(self) -> str:
        places = [
            f"{name} {value}"
            for name, value in (("rank", self.rank), ("group", self.group), ("workload", self.workload))
            if value is not None
        ]
        return f"{self.check}: {self.rule}" + (f" ({', '.join(places)})" if places else "")

    def in_engine(self, name: str) -> "Finding":
        """For a case that has several."""
        return self.model_copy(
            update={"message": f"In the {name}: {self.message}", "facts": (*self.facts, name)}
        )

    def __str__(self) -> str:
        heading = self.heading if self.severity == "error" else f"warning, {self.heading}"
        return "\n  ".join([heading, *self.message.splitlines()])


def errors(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.severity == "error"]


class EngineDownError(Exception):
    """The engine crashed or hung, by vLLM's fault."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(str(finding))
        self.finding = finding


class FindingsError(AssertionError):
    """Fails a test. A rule that several workloads break is spelt out once."""

    def __init__(self, findings: Iterable[Finding]) -> None:
        self.findings = list(dict.fromkeys(findings))
        first: dict[object, Finding] = {}
        for finding in self.findings:
            kind = (finding.rule, finding.facts, finding.rank, finding.group)
            first.setdefault(kind if finding.workload else finding, finding)
        others = [str(finding.workload) for finding in self.findings if finding not in first.values()]
        more = [f"  More of the same in: {', '.join(dict.fromkeys(others))}."] if others else []
        super().__init__("\n".join([*map(str, first.values()), *more]))
