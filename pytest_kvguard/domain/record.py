"""One case, as report.json holds it."""

from typing import Any

from pydantic import BaseModel

from pytest_kvguard.domain import subjects
from pytest_kvguard.domain.coverage import Coverage
from pytest_kvguard.domain.findings import Finding
from pytest_kvguard.domain.history import BlockMap
from pytest_kvguard.domain.result import LogprobErrors
from pytest_kvguard.domain.verdict import RED, Outcome

_MOST_WORKLOADS_NAMED = 6


class StageChanges(BaseModel):
    """The values that differ from the stage before."""

    rank: int
    stage: str
    values: dict[str, str]


class CaseRecord(BaseModel):
    """Fields are only ever added, each with a default, so that older reports still load."""

    id: str
    outcome: Outcome = "not-run"
    reason: str | None = None
    refusal: str | None = None
    virtual: bool | None = None  # None where it was placed on no device
    device: str | None = None
    seconds: float = 0
    axes: dict[str, Any] = {}
    resolved: dict[str, Any] = {}
    kernels: dict[str, str] = {}  # each optional library: available, missing, or a virtual GPU's reference
    findings: list[Finding] = []
    coverage: Coverage = Coverage()
    tests: dict[str, Outcome] = {}
    timings: dict[str, float] = {}
    workloads: dict[str, str] = {}
    not_covered: list[str] = []
    unrun_changes: list[str] = []  # a checkout's changed functions that the virtual GPU replaces
    notes: list[str] = []
    metrics: dict[str, float] = {}
    stages: list[StageChanges] = []
    logprobs: LogprobErrors | None = None
    shrunk: dict[str, str] = {}  # of a twin: each key of the real config that changed, and how
    rerun: str = ""
    engine_arguments: dict[str, Any] = {}
    prompts: dict[str, dict[str, list[int]]] = {}  # of each workload that has a finding, by request
    find: dict[str, Any] | None = None  # the engine and the schedule of its first finding, in a find's format
    block_map: BlockMap | None = None
    counts: dict[str, dict[str, int]] = {}  # of each general workload: hits, evictions and preemptions

    @property
    def label(self) -> str:
        return self.id + (" [virtual]" if self.virtual else "")

    @property
    def is_red(self) -> bool:
        return self.outcome in RED

    @property
    def cell(self) -> str:
        """In a grid, a pass for being refused must not read as a backend that works."""
        return "refused" if self.refusal and self.outcome == "passed" else self.outcome

    @property
    def cell_with_waivers(self) -> str:
        waived = len(self.coverage.waived)
        return f"{self.cell}, {waived} waived" if waived else self.cell

    @property
    def coverage_line(self) -> str:
        """Such as "11 of 12 workloads, 2 of 2 groups; waived: workload:preemption"."""
        parts = [self.coverage.summary]
        if self.coverage.waived:
            parts.append(f"waived: {', '.join(_with_workloads_counted(self.coverage.waived))}")
        if self.coverage.gaps:
            parts.append(f"gaps: {', '.join(self.coverage.gaps)}")
        return "; ".join(part for part in parts if part)

    def why_unexamined(self, subject: str) -> str:
        return self.coverage.reasons.get(subject) or "no reason was recorded"

    def geometry(self) -> dict[str, str]:
        """Rank 0's final values."""
        return {
            where: value for stage in self.stages if stage.rank == 0 for where, value in stage.values.items()
        }


def _with_workloads_counted(names: list[str]) -> list[str]:
    """To choose one workload waives all the others."""
    others = [name for name in names if subjects.kind_of(name) != "workload"]
    count = len(names) - len(others)
    return names if count <= _MOST_WORKLOADS_NAMED else [*others, f"{count} workloads"]
