"""What the geometry rules work with: one rank, and the account of what they have compared on it."""

import enum

from pytest_kvguard import kinds
from pytest_kvguard.checks.geometry.history import Evidence, History
from pytest_kvguard.domain import subjects
from pytest_kvguard.domain.findings import Finding, Severity
from pytest_kvguard.domain.result import Result
from pytest_kvguard.domain.snapshot import CoreState, Group, Missing, State


class Part(enum.StrEnum):
    """What must have been compared before a group counts as examined."""

    TABLE = "its block table"
    TABLE_BLOCK_SIZE = "its table's block size"
    CACHE = "its KV tensors"
    BUILDER = "its metadata builders"
    LENGTH = "the runner's max_model_len"
    BATCH_BUFFERS = "the runner's batch buffers"
    POOL = "the runner's block count"
    SCHEDULER_BLOCK_SIZE = "the scheduler's block size"
    SCHEDULER_POOL = "the scheduler's block count"


_OF_LAYERS = {Part.CACHE, Part.BUILDER}
_OF_SCHEDULER = {Part.SCHEDULER_BLOCK_SIZE, Part.SCHEDULER_POOL}


class Audit:
    """Rules judge `state`, the last stage. Earlier ones hold placeholders, and only date a finding."""

    def __init__(self, stages: list[State], result: Result) -> None:
        self.history = History(stages)
        self.state = stages[-1]
        self.core: CoreState | None = None  # None unless this rank is the one compared with the scheduler
        self.known_groups = [group for group in self.state.groups if self.knows(group)]
        self._result = result
        self._parts: set[tuple[int | None, Part]] = set()  # each with its group, or None for the whole rank
        self._missing = list(self.state.missing)

    @staticmethod
    def knows(group: Group) -> bool:
        """Whether its kind is in the table. If not, only the rules that hold for any kind apply to it."""
        return (group.addresses_tokens or group.holds_state) and group.kind in kinds.KINDS

    def compares(self, rule: str, place: str, group: Group | None = None, part: Part | None = None) -> None:
        """A rule calls this at each comparison, whatever comes of it."""
        self._result.compared.add((rule, place))
        if group:
            self._result.saw(subjects.group(group.index, "geometry"))
        if part:
            self._parts.add((group.index if group else None, part))

    def cannot_compare(self, group: Group, reason: str) -> None:
        self._missing.append(Missing(reason=reason, group=group.index))

    def note(self, text: str) -> None:
        if text not in self._result.notes:
            self._result.notes.append(text)

    def report(
        self,
        rule: str,
        evidence: list[Evidence],
        why: str,
        group: Group | None = None,
        severity: Severity = "error",
        facts: tuple[str, ...] = (),
    ) -> None:
        self._result.findings.append(
            Finding(
                check="geometry",
                rule=rule,
                severity=severity,
                facts=facts,
                message=self.history.describe(evidence, why),
                rank=self.state.rank,
                group=group.index if group else None,
            )
        )

    def shortfalls(self, index: int) -> list[str]:
        """Why this rank's share of a group is not wholly examined."""
        rank = self.state.rank
        group = next((group for group in self.state.groups if group.index == index), None)
        if group is None:
            return [f"the probe did not find it on rank {rank}"]
        if not self.knows(group):
            return [kinds.why_unknown(group.kind)]

        owed = set(Part)
        if not group.has_layers:
            owed -= _OF_LAYERS
        if self.core is None:
            owed -= _OF_SCHEDULER
        owed -= {part for owner, part in self._parts if owner in (index, None)}
        reasons = [missing.reason for missing in self._missing if missing.group in (index, None)]
        if owed:
            reasons.append(f"on rank {rank} the probe did not find {' or '.join(sorted(owed))}")
        return reasons
