"""What one worker keeps of a run, and how much of it the ledger was told."""

import collections
from dataclasses import dataclass, field

from pytest_kvguard.domain.steps import Step
from pytest_kvguard.inside.ledger.ledger import Ledger
from pytest_kvguard.inside.ledger.operations import AttentionGroup
from pytest_kvguard.inside.probe.attention_groups import Survey
from pytest_kvguard.inside.probe.calls import WorkerReport
from pytest_kvguard.inside.probe.dry_runner import DryRunner

_NO_NOTES = "the probe was not told which blocks the scheduler holds for each request"


@dataclass
class Run:
    ledger: Ledger | None = None
    dry_runner: DryRunner | None = None
    loses_writes: bool = False
    steps: list[Step] = field(default_factory=list)
    running: set[str] = field(default_factory=set)
    checked: collections.Counter[str] = field(default_factory=collections.Counter)  # by attention group
    replayed_steps: int = 0
    padded_steps: int = 0
    cascade_steps: int = 0
    steps_with: collections.Counter[str] = field(default_factory=collections.Counter)
    split_steps: int = 0
    drafter_steps: int = 0
    idle_steps: int = 0
    lacks_notes: bool = False
    # Once a step of a group is missed, its shadow lacks writes, and would blame vLLM for them.
    missed: set[AttentionGroup] = field(default_factory=set)
    unseen_drafter: str | None = None  # likewise, with the reason

    def report(
        self, survey: Survey, unseen_tokens: int, replays: int, has_whole_graphs: bool
    ) -> WorkerReport:
        unfollowed = (self.ledger.doubts if self.ledger else {}) | survey.unfollowed
        if self.lacks_notes:
            unfollowed = {each.group.kv_group: _NO_NOTES for each in survey.followed} | unfollowed
        return WorkerReport(
            steps=self.steps,
            checked=self._checked_by_kv_group(survey),
            unfollowed=unfollowed,
            unseen_tokens=unseen_tokens,
            graph_replays=replays,
            has_only_pieces=bool(survey.followed) and not has_whole_graphs,
            replayed_steps=self.replayed_steps,
            padded_steps=self.padded_steps,
            cascade_steps=self.cascade_steps,
            steps_with=self.steps_with,
            split_steps=self.split_steps,
            drafter_steps=self.drafter_steps,
            idle_steps=self.idle_steps,
            unfollowed_drafter=survey.unfollowed_drafter or self.unseen_drafter,
            layers=[layer for followed in survey.followed for layer in followed.layers],
            has_some_experts=survey.has_some_experts,
            situations=self.ledger.situations.seen if self.ledger else set(),
        )

    def _checked_by_kv_group(self, survey: Survey) -> dict[int, int]:
        checked: dict[int, int] = {}
        for followed in survey.followed:
            index, count = followed.group.kv_group, self.checked[followed.group.where]
            checked[index] = min(count, checked.get(index, count))
        # vLLM may leave the drafter out of a step, as near the end of its length.
        steps = sum(bool(step.scheduled) for step in self.steps)
        for followed in survey.drafting:
            checked.setdefault(followed.group.kv_group, 0 if self.unseen_drafter else steps)
        return checked
