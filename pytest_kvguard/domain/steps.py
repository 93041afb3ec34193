"""What an engine's steps were, as its workers saw them."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass, field

FAST_PREFILL, SPLIT_PREFILL = "fast-prefill", "prefill-context-parallel"


@dataclass(frozen=True)
class Scheduled:
    """One request's part of a step."""

    request: str
    computed: int
    tokens: int
    drafts: int
    admitted: bool  # new or resumed, so `computed` came from the prefix cache
    new_blocks: Sequence[int]
    loaded: int = 0  # the last this many of an admitted request's `computed` came from a connector


@dataclass(frozen=True)
class Step:
    """One output of the scheduler. Requests go by their names."""

    scheduled: Sequence[Scheduled]
    preempted: Sequence[str]
    number: int | None = None  # as findings and histories give it


@dataclass(frozen=True)
class Lapse:
    """A rule that the scheduler's own records break."""

    rule: str
    message: str
    request: str | None = None
    block: int | None = None


@dataclass
class Ending:
    """What the engine's core says of a run that is over. Requests go by their names."""

    failed_loads: list[str] = field(default_factory=list)
    aborted_loads: list[str] = field(default_factory=list)  # while the load was in flight
    connector: str = ""  # its class, or the nearest of vLLM's own that it derives from
    has_loads_in_steps: bool = False  # the connector loads synchronously
    pool_fault: str | None = None  # how the pool differs from one that has all its blocks back
    pool_block: int | None = None  # one that shows it
    evictions: int = 0
    lapses: list[Lapse] = field(default_factory=list)
    evictions_for_room: int = 0  # of `evictions`, those whose blocks were handed out again


def summed(*counts: dict[str, int]) -> dict[str, int]:
    """Unlike a Counter's sum, it keeps the zeros."""
    return {name: sum(each.get(name, 0) for each in counts) for count in counts for name in count}


@dataclass
class Activity:
    """What the engine did while it served, counted in its workers."""

    steps: int = 0  # that scheduled any token
    # By KV group: the steps in which the ledger compared all its layers, on the rank with the fewest.
    checked: collections.Counter[int] = field(default_factory=collections.Counter)
    unfollowed: dict[int, str] = field(default_factory=dict)  # groups that the ledger cannot follow, and why
    drafts: int = 0  # tokens
    cached_tokens: int = 0  # that came from the prefix cache
    preemptions: int = 0
    graph_replays: int = 0  # on the rank with the fewest
    replayed_steps: int = 0  # in which the target model ran from a whole graph, or from pieces if it has none
    padded_steps: int = 0  # of those, the ones with fewer tokens than their graph
    has_only_pieces: bool = False  # some rank captured no whole graph
    unseen_tokens: int = 0  # that came out of steps which the ledger missed, on the rank with the most
    cascade_steps: int = 0  # in which attention read a prefix once for all requests
    # By feature, on the rank with the most.
    steps_with: collections.Counter[str] = field(default_factory=collections.Counter)
    split_steps: int = 0  # in which the ledger compared a context-parallel share, on the rank with the fewest
    drafter_steps: int = 0  # in which the ledger compared a drafter's passes
    unfollowed_drafter: str | None = None  # why it could not, if there is a drafter
    staged_steps: int = 0  # that ran on ranks with different layers
    expert_steps: int = 0  # and on ranks with different experts
    idle_steps: int = 0  # dummy steps whose writes the ledger saw, on the rank with the fewest
    events: collections.Counter[str] = field(default_factory=collections.Counter)  # the runs that had each
    situations: set[str] = field(default_factory=set)  # the kinds of state that the ledger saw requests in
    # By layer with a quantised cache: the queries whose attention was worked out again, on all ranks.
    quantised_queries: dict[str, int] = field(default_factory=dict)

    def __add__(self, other: "Activity") -> "Activity":
        return Activity(
            steps=self.steps + other.steps,
            checked=self.checked + other.checked,
            unfollowed=self.unfollowed | other.unfollowed,
            unseen_tokens=self.unseen_tokens + other.unseen_tokens,
            drafts=self.drafts + other.drafts,
            cached_tokens=self.cached_tokens + other.cached_tokens,
            preemptions=self.preemptions + other.preemptions,
            graph_replays=self.graph_replays + other.graph_replays,
            has_only_pieces=self.has_only_pieces or other.has_only_pieces,
            replayed_steps=self.replayed_steps + other.replayed_steps,
            padded_steps=self.padded_steps + other.padded_steps,
            cascade_steps=self.cascade_steps + other.cascade_steps,
            steps_with=self.steps_with + other.steps_with,
            split_steps=self.split_steps + other.split_steps,
            drafter_steps=self.drafter_steps + other.drafter_steps,
            unfollowed_drafter=self.unfollowed_drafter or other.unfollowed_drafter,
            staged_steps=self.staged_steps + other.staged_steps,
            expert_steps=self.expert_steps + other.expert_steps,
            idle_steps=self.idle_steps + other.idle_steps,
            events=self.events + other.events,
            situations=self.situations | other.situations,
            quantised_queries=summed(self.quantised_queries, other.quantised_queries),
        )

    @classmethod
    def of(cls, steps: Sequence[Step]) -> "Activity":
        """What the scheduler's steps alone show."""
        scheduled = [each for step in steps for each in step.scheduled]
        return cls(
            steps=sum(bool(step.scheduled) for step in steps),
            drafts=sum(each.drafts for each in scheduled),
            cached_tokens=sum(each.computed - each.loaded for each in scheduled if each.admitted),
            preemptions=sum(len(step.preempted) for step in steps),
        )
