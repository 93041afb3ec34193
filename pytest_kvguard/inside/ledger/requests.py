"""Follows each request's tokens: whether a step runs the right ones, and what chains they make.

A chain is a hash of a request's tokens up to one position, and of the weights that they pass through.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from pytest_kvguard.domain import images
from pytest_kvguard.domain.dependencies import AFTER_FAILED_LOAD, Dependencies
from pytest_kvguard.domain.steps import Scheduled
from pytest_kvguard.inside.ledger.accesses import Access
from pytest_kvguard.inside.ledger.operations import AttentionGroup, Batch, Ints
from pytest_kvguard.inside.ledger.rules import Breaches


def chain_terms(tokens: Ints, first_position: int) -> Ints:
    """splitmix64 of each token and its position. Their running sum is the chain."""
    positions = np.arange(first_position + 1, first_position + 1 + len(tokens), dtype=np.uint64)
    mixed: Ints = (positions << np.uint64(32)) + tokens.astype(np.uint64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    mixed ^= mixed >> np.uint64(31)
    return mixed


def chain_start(dependencies: Dependencies) -> np.uint64:
    if not dependencies.adapter and not dependencies.weights:
        return np.uint64(0)
    # Two adapters with one seed have the same weights, whatever their names.
    adapter = dependencies.adapter and (dependencies.adapter.seed, dependencies.adapter.rank)
    digest = hashlib.blake2b(repr((adapter, dependencies.weights)).encode(), digest_size=8).digest()
    return np.uint64(int.from_bytes(digest))


class RanToken(NamedTuple):
    step: int
    position: int
    token: int


@dataclass
class TokensRun:
    """What a request ran beyond its prompt, to compare with what came out."""

    name: str
    prompt_length: int
    generated: list[RanToken] = field(default_factory=list)
    furthest: int = 0  # the end of all that it has run


@dataclass
class Request:
    """A request that is running or preempted."""

    number: int
    ran: TokensRun
    known: Ints  # its prompt, and its outputs if the scheduler sent those on resuming it
    chain: Ints
    dependencies: Dependencies
    has_failed_load: bool = False
    has_run_before: bool = False  # since it was last admitted, not counting the step that is being judged
    loaded: int = 0  # the last this many of the `cached` positions came from a connector
    cached: int | None = None  # positions below this came from the prefix cache; None until it runs
    settled: int = 0  # the end of its last step, less the drafts
    drafts: list[RanToken] = field(default_factory=list)  # of its last step
    has_drafted: bool = False
    began_with_drafts: bool = False  # in the step that ran its first token
    holds: dict[AttentionGroup, Ints] = field(default_factory=dict)  # the slots that it will read again

    @property
    def name(self) -> str:
        return self.ran.name

    @property
    def label(self) -> str:
        return f"request {self.name!r}"

    def restart(self) -> None:
        """It has lost its place in the cache, and will go on from wherever the scheduler says."""
        self.cached, self.drafts, self.has_drafted = None, [], False
        self.holds.clear()

    def other_tokens(self, tokens: Ints, first: int) -> Ints:
        """The indices of those that differ from its own, from that position on."""
        chains = np.concatenate([[chain_start(self.dependencies)], self.chain[: first + len(tokens)]])
        differing = np.flatnonzero(np.diff(chains)[first:] != chain_terms(tokens, first))
        return self.with_ids(differing, first)

    def with_ids(self, indices: Ints, first: int) -> Ints:
        """Of those, counted from `first`, the ones whose id is what the model is given."""
        embedded = self.dependencies.embedded
        if not embedded or not len(indices):
            return indices
        has_text = images.are_in(embedded)
        has_id = [
            at >= len(embedded) or (has_text and not images.is_of_image(embedded[at]))
            for at in first + indices
        ]
        return indices[has_id]

    def other_weights(self, position: int, chain: int, theirs: Dependencies) -> str | None:
        """How the weights behind `chain` differ, if it has just this request's tokens up to that position."""
        ours = self.dependencies
        offset = int(chain_start(theirs)) - int(chain_start(ours))
        if not offset or (int(self.chain[position]) + offset) % (1 << 64) != chain:
            return None
        return ours.difference(theirs)


class Row(NamedTuple):
    """One request's part of a batch."""

    request: Request
    start: int  # in the batch
    positions: range
    owned: Sequence[Sequence[int]] | None = None  # its blocks in each KV group, if the scheduler said

    def unowned(self, group: AttentionGroup, blocks: Ints) -> Ints:
        """The indices of those blocks that the scheduler does not hold for it."""
        strangers = set() if self.owned is None else set(blocks.tolist()) - set(self.owned[group.kv_group])
        return np.flatnonzero(np.isin(blocks, list(strangers))) if strangers else blocks[:0]


class Requests:
    """Every request of a run, as one rank is told of them."""

    def __init__(self, breaches: Breaches, is_async: bool) -> None:
        self.live: dict[str, Request] = {}
        self.names = [""]  # by request number
        self._breaches, self._is_async = breaches, is_async
        self._tokens_run: dict[str, TokensRun] = {}
        self._described: dict[str, Dependencies] = {}  # by name
        self.is_astray = False

    def describe(self, dependencies: Mapping[str, Dependencies]) -> None:
        self._described |= dependencies

    def dependencies_of(self, name: str) -> Dependencies:
        return self._described.get(name, Dependencies())

    def admit(self, request_id: str, name: str, known_tokens: Sequence[int], step: int) -> None:
        dependencies = self.dependencies_of(name)
        known_tokens = [*dependencies.embedded, *known_tokens[len(dependencies.embedded) :]]
        known = np.array(known_tokens, dtype=np.int64)
        earlier = self.live.get(request_id)
        if dependencies.streams:  # its prompt grows with each input
            self._tokens_run.pop(request_id, None)
        ran = self._tokens_run.setdefault(request_id, TokensRun(name, len(known)))
        # Outputs that are sent again on resuming must be the ones that came out, too.
        for position in range(ran.prompt_length, len(known)):
            ran.generated.append(RanToken(step, position, known_tokens[position]))
        chain = chain_terms(known, 0).cumsum() + chain_start(dependencies)
        request = self.live[request_id] = Request(len(self.names), ran, known, chain, dependencies)
        self.names.append(name)
        if earlier:  # the next input of a stream keeps its blocks
            request.cached, request.loaded = earlier.cached, earlier.loaded

    def follow(self, batch: Batch, step: int) -> list[Row] | None:
        """None if the batch is too far from what was scheduled to say whose each token is."""
        if self.is_astray or not self._has_scheduled_requests(batch, step):
            return None
        rows, start = [], 0
        for request_id in batch.request_ids:
            request, scheduled = self.live[request_id], batch.scheduled[request_id]
            own = slice(start, start + scheduled.tokens)
            first = self._first_position(request, scheduled, batch.positions[own], step)
            if self.is_astray:
                return None
            request.has_run_before = request.cached is not None
            if request.cached is None:
                request.cached, request.loaded = first, min(scheduled.loaded, first)
            if first > len(request.chain):
                what = f"runs position {first}, but only {len(request.chain)} of its tokens are known."
                self._mismatch(request.name, ("skipped",), step, f"{request.label} {what}")
                return None
            self._compare_with_known(request, batch.tokens[own], first, step)
            self._advance(request, batch.tokens[own], first, scheduled.drafts, step)
            owned = batch.owned[request_id] if batch.owned else None
            rows.append(Row(request, start, range(first, first + scheduled.tokens), owned))
            start = own.stop
        return rows

    def compare_outputs(self, outputs: Mapping[str, Sequence[int]]) -> int:
        """Each generated token that was run must be the one that came out.

        Gives how many tokens came out of steps that were not seen.
        """
        if self.is_astray:
            return 0
        # vLLM adds a random suffix to the id that it is given.
        by_id = {request_id.rpartition("-")[0]: each for request_id, each in self._tokens_run.items()}
        by_id |= self._tokens_run
        unseen = 0
        for request_id, tokens in outputs.items():
            ran = by_id.get(request_id)
            if ran is None:
                unseen += len(tokens)
                continue
            if self.dependencies_of(ran.name).streams:  # its outputs start afresh with each input
                continue
            sampled = max(ran.furthest - ran.prompt_length + 1, 0)
            unseen += max(len(tokens) - sampled, 0)
            for step, position, token in ran.generated:
                index = position - ran.prompt_length
                if index < len(tokens) and token != tokens[index]:  # a step may run on past the last output
                    what = (
                        f"request {ran.name!r} runs token {token} at position {position}, "
                        f"where {tokens[index]} was sampled."
                    )
                    self._mismatch(ran.name, ("sampled-token",), step, what)
        return unseen

    def _mismatch(self, name: str, facts: tuple[str, ...], step: int, what: str) -> None:
        self._breaches.add("inputs-match-request", facts, step, what, access=Access(name))

    def _has_scheduled_requests(self, batch: Batch, step: int) -> bool:
        total = sum(scheduled.tokens for scheduled in batch.scheduled.values())
        if missing := batch.scheduled.keys() - set(batch.request_ids):
            name = batch.scheduled[min(missing)].request
            fact, what = "not-in-batch", f"request {name!r} is scheduled, but not in the batch."
        elif len(batch.request_ids) > len(batch.scheduled):
            counts = f"{len(batch.request_ids)} requests, but {len(batch.scheduled)} are scheduled"
            fact, what = "not-scheduled", f"the batch has {counts}."
        elif (count := min(len(batch.tokens), len(batch.positions))) < total:
            fact, what = "token-count", f"the batch has {count} tokens, but {total} are scheduled."
        else:
            return True
        self._breaches.add("scheduled-token-written", (fact,), step, what)
        return False

    def _first_position(self, request: Request, scheduled: Scheduled, positions: Ints, step: int) -> int:
        """Where the step starts, or else where it should have."""
        earliest = scheduled.computed
        if self._is_async and request.has_drafted:
            # The scheduler counts drafts as accepted until it hears otherwise.
            earliest = min(request.settled, scheduled.computed)
        first = int(positions[0])
        is_consecutive = len(positions) == 1 or (np.diff(positions) == 1).all()
        if earliest <= first <= scheduled.computed and is_consecutive:
            return first
        what = (
            f"{request.label} runs positions {first} to {positions[-1]} for {len(positions)} tokens, "
            f"where the scheduler counts {scheduled.computed} as computed."
        )
        facts: tuple[str, ...] = ("position",)
        if request.has_failed_load and first > scheduled.computed and is_consecutive:
            facts += (AFTER_FAILED_LOAD,)
            what += " Its load failed, and the runner has not gone back to compute those tokens."
            self.is_astray = True  # every rule would now fire, for this one cause
        self._mismatch(request.name, facts, step, what)
        return min(max(first, earliest), scheduled.computed)

    def _compare_with_known(self, request: Request, tokens: Ints, first: int, step: int) -> None:
        known = request.known[first : first + len(tokens)]
        if len(differing := request.with_ids(np.flatnonzero(tokens[: len(known)] != known), first)):
            at = differing[0]
            what = (
                f"{request.label} runs token {tokens[at]} at position {first + at}, where it has {known[at]}."
            )
            self._mismatch(request.name, ("prompt-token",), step, what)

    def _advance(self, request: Request, tokens: Ints, first: int, drafts: int, step: int) -> None:
        ran, end = request.ran, first + len(tokens)
        ran.generated += [draft for draft in request.drafts if draft.position < first]  # the accepted
        ran.furthest = max(ran.furthest, end)
        request.settled, request.drafts = end - drafts, []
        request.has_drafted |= drafts > 0
        if not first:
            request.began_with_drafts = drafts > 0
        start = max(first, len(request.known))
        if start >= end:
            return
        generated = tokens[start - first :]
        for position, token in enumerate(generated.tolist(), start):
            kept_in = ran.generated if position < request.settled else request.drafts
            kept_in.append(RanToken(step, position, token))
        chains = chain_terms(generated, start).cumsum() + request.chain[start - 1]
        # Those of rejected drafts are replaced here.
        request.chain = np.concatenate([request.chain[:start], chains, request.chain[end:]])
