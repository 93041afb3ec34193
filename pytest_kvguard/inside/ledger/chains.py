"""Whether each slot that is read was last written with the reader's own chain."""

from typing import Any

import numpy as np

from pytest_kvguard.domain.dependencies import DIFFERENCES, LEFT_BY_PREEMPTION
from pytest_kvguard.inside.ledger.cache import Cache, ranges
from pytest_kvguard.inside.ledger.reads import Context
from pytest_kvguard.inside.ledger.requests import Request
from pytest_kvguard.inside.ledger.rules import Rule
from pytest_kvguard.inside.ledger.shadow import DRAFT, FAILED_LOAD, NEVER_WRITTEN, OTHER_GROUP, ZEROED

_CONTENTS = {
    NEVER_WRITTEN: "never-written",
    OTHER_GROUP: "other-group",
    ZEROED: "zeroed",
    FAILED_LOAD: "failed-load",
    DRAFT: "draft",
}


class Chains:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        # For each position that a preempted request had yet to run: the chain before it, and the last step.
        self._interrupted: dict[int, int] = {}

    def note_preemption(self, request: Request) -> None:
        parents = request.chain[max(request.settled - 1, 0) :]
        self._interrupted |= dict.fromkeys(parents.tolist(), self._cache.step)

    def were_interrupted(self, context: Context) -> bool:
        """Whether a request with those tokens was preempted before it had run any of those positions."""
        return all(parent in self._interrupted for parent in _parents(context))

    def check(self, context: Context) -> Context:
        """Gives the part that is right."""
        is_wrong = self._cache.shadow(context.read.group).chains(context.slots) != context.chains
        if not is_wrong.any():
            return context
        self._report(context.part(is_wrong))
        return context.part(~is_wrong)

    def _report(self, wrong: Context) -> None:
        """Slots that are wrong in different ways get a finding each, so that one bug cannot hide another."""
        read, request, positions, slots = wrong
        entries = self._cache.shadow(read.group).entries(slots)
        parents = _parents(wrong)
        ways: dict[tuple[bool, tuple[str, ...]], list[int]] = {}
        for index, (position, entry) in enumerate(zip(positions.tolist(), entries.tolist(), strict=True)):
            facts = self._facts(request, position, entry, parents[index])
            ways.setdefault((position < (request.cached or 0), facts), []).append(index)
        for (is_hit, facts), indices in ways.items():
            at = indices[0]
            contents = self._cache.contents(entries[at])
            if facts == LEFT_BY_PREEMPTION and entries[at]["chain"] != NEVER_WRITTEN:
                contents = f"was never written for these tokens, and {contents}"
            lines = [
                f"{request.label} reads position {positions[at]} from {read.group.describe(slots[at])}, "
                f"which {contents}."
            ]
            if facts[0] in DIFFERENCES:
                lines.append(f"That request has the same tokens, but {DIFFERENCES[facts[0]]}.")
            lines.append(
                f"{len(indices)} of its slots do not hold its tokens: "
                f"positions {ranges(positions[indices])}; slots {ranges(slots[indices])}."
            )
            if is_hit:
                lines.append(f"The prefix cache gave it its first {request.cached} positions.")
            if facts == LEFT_BY_PREEMPTION:
                lines.append(
                    f"A request with these tokens was preempted after step {self._interrupted[parents[at]]}, "
                    "before it had run that position."
                )
            if positions[at] < read.common_prefix:
                lines.append(f"Cascade attention reads the first {read.common_prefix} through the first row.")
            rule: Rule = "cache-hit-holds-chain" if is_hit else "read-holds-chain"
            access = self._cache.access(read, request.name, slots[at])
            self._cache.breaches.add(rule, facts, self._cache.step, "\n".join(lines), read, access)

    def _facts(self, request: Request, position: int, entry: Any, parent: int) -> tuple[str, ...]:
        chain, writer, _, written_at = entry
        preempted_at = self._interrupted.get(parent)
        if preempted_at is not None and (written_at <= preempted_at or chain == ZEROED):
            return LEFT_BY_PREEMPTION
        if chain in _CONTENTS:
            return (_CONTENTS[chain],)
        requests = self._cache.requests
        theirs = requests.dependencies_of(requests.names[writer])
        return (request.other_weights(position, chain, theirs) or "overwritten",)


def _parents(context: Context) -> list[int]:
    return list(context.request.chain[np.maximum(context.positions - 1, 0)].tolist())
