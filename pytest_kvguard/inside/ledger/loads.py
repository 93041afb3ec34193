"""What a connector loads: no step wrote it here, so it is judged by its bytes alone."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pytest_kvguard.domain.dependencies import DIFFERENCES, LEFT_BY_PREEMPTION
from pytest_kvguard.inside.ledger import contents
from pytest_kvguard.inside.ledger.book import Book
from pytest_kvguard.inside.ledger.cache import Cache, ranges
from pytest_kvguard.inside.ledger.chains import Chains
from pytest_kvguard.inside.ledger.operations import Bytes, Ints
from pytest_kvguard.inside.ledger.reads import Context
from pytest_kvguard.inside.ledger.rules import Rule
from pytest_kvguard.inside.ledger.shadow import ENTRY, FAILED_LOAD

_STEPS_IN_FLIGHT = 10  # one for each pipeline stage, and more


class _Suspect(NamedTuple):
    blocks: Ints
    step: int
    report: Callable[[], None]


class Loads:
    """vLLM runs a step on a failed load, and then discards it. So findings wait for the run's end."""

    def __init__(self, cache: Cache, written: contents.Contents, chains: Chains, book: Book) -> None:
        self._cache, self._contents, self._chains, self._book = cache, written, chains, book
        self._suspects: list[_Suspect] = []

    def admit(self, look: Bytes, context: Context) -> Context:
        """Enters the slots that hold bytes once written for their chains. Gives what is left to judge."""
        request, shadow = context.request, self._cache.shadow(look.group)
        cached = request.cached or 0
        inherited = context.part(context.positions < cached)
        is_new = shadow.chains(inherited.slots) != inherited.chains
        if not len(is_new) or not (look.is_sampled or is_new.any()):
            return context
        heads = contents.fingerprint_heads(look.memory, inherited.slots)
        is_new |= self._contents.differing(look.group, inherited.slots, heads).any(1)
        if not request.loaded:  # what was computed from a failed load is in the book too
            is_new &= shadow.chains(inherited.slots) != FAILED_LOAD
        new, heads = inherited.part(is_new), heads[is_new]
        is_known = self._book.knows(heads, new.chains)
        is_right = is_known.all((1, 2))
        self._enter(look, new.part(is_right), heads[is_right])
        if is_right.all():
            return context
        wrong = new.part(~is_right)
        self._suspect(look, wrong, heads[~is_right][0], ~is_known[~is_right][0].all(0))
        return context.part(~np.isin(context.positions, wrong.positions))

    def excuse(self, failed_blocks: Ints) -> None:
        """A failure is reported a few steps late at most, and speaks only for the blocks that it names."""
        self._suspects = [
            suspect
            for suspect in self._suspects
            if suspect.step < self._cache.step - _STEPS_IN_FLIGHT
            or not np.isin(suspect.blocks, failed_blocks).all()
        ]

    def conclude(self) -> None:
        suspects, self._suspects = self._suspects, []
        for suspect in suspects:
            suspect.report()

    def _enter(self, look: Bytes, right: Context, heads: Ints) -> None:
        entries = np.zeros(len(right.slots), dtype=ENTRY)
        entries["chain"], entries["position"] = right.chains, right.positions
        entries["writer"], entries["step"] = right.request.number, self._cache.step
        self._cache.shadow(look.group).store(right.slots, entries)
        tokens = [origin.token if (origin := self._book.origin(each)) else -1 for each in heads]
        self._contents.record(look.group, right.slots, right.chains, heads, tokens)

    def _suspect(self, look: Bytes, wrong: Context, heads: Ints, sides: Ints) -> None:
        """`heads` and `sides` are of its first slot."""
        _, request, positions, slots = wrong
        if not self._book.is_whole and int(wrong.chains[0]) not in self._book.chains:
            reason = (
                f"{request.label} is given keys from a store that kvguard could not empty, and did not fill"
            )
            self._cache.breaches.doubt(look, reason)
            return
        fact, held = self._describe(wrong, heads, sides)
        facts: tuple[str, ...] = (fact,)
        if self._book.chains.isdisjoint(wrong.chains.tolist()) and self._chains.were_interrupted(wrong):
            facts, held = LEFT_BY_PREEMPTION, f"{held}. A request with its tokens was preempted before it"
        cached = request.cached or 0
        is_loaded = positions[0] >= cached - request.loaded
        source = (
            f"A connector loaded its positions {cached - request.loaded} to {cached - 1}."
            if is_loaded
            else f"The prefix cache gave it its first {cached - request.loaded} positions."
        )
        what = (
            f"{request.label} reads position {positions[0]} from {look.group.describe(slots[0])}, {held}.\n"
            f"{len(slots)} of its slots do not hold its tokens: positions {ranges(positions)}; "
            f"slots {ranges(slots)}.\n{source}"
        )
        rule: Rule = "load-holds-chain" if is_loaded else "cache-hit-holds-chain"
        access = self._cache.access(look, request.name, slots[0])
        report = functools.partial(self._contents.breach, rule, facts, what, look, access, self._cache.step)
        self._suspects.append(_Suspect(np.unique(slots // look.group.block_size), self._cache.step, report))

    def _describe(self, wrong: Context, heads: Ints, sides: Ints) -> tuple[str, str]:
        origin = self._book.origin(heads)
        if origin is None or origin.chain == wrong.chains[0]:
            return "unknown-bytes", f"whose {contents.name_sides(sides)} no step has ever written for it"
        held = f"which holds the keys of request {origin.name!r}, position {origin.position}"
        if fact := wrong.request.other_weights(wrong.positions[0], origin.chain, origin.dependencies):
            return fact, f"{held}. That has the same tokens, but {DIFFERENCES[fact]}"
        return "other-chain", held
