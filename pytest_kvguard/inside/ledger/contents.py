"""The byte ledger: a write changes its slot, and a slot that is read holds what was written to it.

It trusts whatever a forward pass leaves in a slot. Whether those are the right numbers is for the logprobs.
"""

import functools
import hashlib
from typing import Any

import numpy as np

from pytest_kvguard.inside.ledger.accesses import Access
from pytest_kvguard.inside.ledger.book import Book, TokenOrigin
from pytest_kvguard.inside.ledger.cache import Cache, ranges
from pytest_kvguard.inside.ledger.operations import AttentionGroup, Bytes, Copy, Ints, Memory
from pytest_kvguard.inside.ledger.reads import Context
from pytest_kvguard.inside.ledger.requests import Row
from pytest_kvguard.inside.ledger.rules import Rule
from pytest_kvguard.inside.ledger.shadow import DRAFT, NEVER_WRITTEN, Shadow

SIDES = ("keys", "values")
_RECORD = np.dtype([("chain", np.uint64), ("sides", np.uint64, 2), ("token", np.int64)])
_SLOTS_AT_ONCE = 2048
_EXPECTED = DRAFT + 1  # in place of a chain: the record is of what the slot held before any write


class Contents:
    """With a `book`, bytes may also arrive from a connector's store."""

    def __init__(self, cache: Cache, book: Book | None, has_alike_tokens: bool) -> None:
        self._cache, self._book = cache, book
        # A trained model's unused tokens may share one embedding, and so one value in the first layer.
        self._first_telling_layer = int(has_alike_tokens)
        self._records: dict[AttentionGroup, Shadow] = {}

    def copy(self, copy: Copy) -> None:
        records = self._records_of(copy.group)
        records.store(records.slots_of(copy.destinations), records.entries(records.slots_of(copy.sources)))

    def write(self, look: Bytes, slots: Ints, tokens: Ints, rows: list[Row]) -> None:
        if not len(slots):
            return
        after, entries = look.memory.fingerprints(slots), self._cache.shadow(look.group).entries(slots)
        if look.has_weights:
            self._check_changed(look, slots, after, tokens, entries)
            self._check_layers_apart(look, slots, after, entries)
        heads = _by_head(look.memory, after)
        self.record(look.group, slots, entries["chain"], heads, tokens)
        if self._book:
            requests = {row.request.number: row.request for row in rows}
            origins = [
                TokenOrigin(requests[writer].name, position, token, chain, requests[writer].dependencies)
                for (chain, writer, position, _), token in zip(entries.tolist(), tokens.tolist(), strict=True)
            ]
            self._book.add(heads, origins)

    def record(self, group: AttentionGroup, slots: Ints, chains: Ints, heads: Ints, tokens: Any) -> None:
        records = np.zeros(len(slots), dtype=_RECORD)
        records["chain"], records["token"] = chains, tokens
        records["sides"][:, : heads.shape[2]] = heads.sum(1)
        self._records_of(group).store(slots, records)

    def expect_unseen_writes(self, look: Bytes, slots: Ints, token: int) -> None:
        """Later passes may write these unseen, so a write that changes nothing there is not a lost one."""
        self.forget(look, slots[self._records_of(look.group).chains(slots) == NEVER_WRITTEN], token)

    def forget(self, look: Bytes, slots: Ints, token: int) -> None:
        """Their bytes are not compared until they are next written."""
        if len(slots):
            heads = fingerprint_heads(look.memory, slots)
            self.record(look.group, slots, np.full(len(slots), _EXPECTED), heads, token)

    def differing(self, group: AttentionGroup, slots: Ints, heads: Ints) -> Ints:
        """For each slot and side, whether it is other than was recorded."""
        recorded = self._records_of(group).entries(slots)["sides"][:, : heads.shape[2]]
        differing: Ints = recorded != heads.sum(1)
        return differing

    def read(self, look: Bytes, contexts: list[Context]) -> None:
        """Each slot of these was last written with its reader's chain."""
        slots = np.concatenate([context.slots for context in contexts])
        if not len(slots):
            return
        chains = np.concatenate([context.chains for context in contexts])
        differing = self.differing(look.group, slots, fingerprint_heads(look.memory, slots))
        differing[self._records_of(look.group).chains(slots) != chains] = False  # its step was not seen whole
        if not differing.any():
            return
        ends = np.cumsum([len(context.slots) for context in contexts])
        for context, own in zip(contexts, np.split(differing, ends[:-1]), strict=True):
            if own.any():
                self._report_read(look, context.part(own.any(1)), own[own.any(1)][0])

    def _report_read(self, look: Bytes, wrong: Context, sides: Ints) -> None:
        _, request, positions, slots = wrong
        entry = self._cache.shadow(look.group).entries(slots)[0]
        lines = [
            f"{request.label} reads position {positions[0]} from {look.group.describe(slots[0])}, whose "
            f"{name_sides(sides)} have changed since they were written {self._cache.last_write(entry)}.",
            f"No step's slot mapping has named it since. {len(slots)} of its slots have changed: "
            f"positions {ranges(positions)}; slots {ranges(slots)}.",
        ]
        access = self._cache.access(look, request.name, slots[0])
        self.breach("read-holds-bytes", ("changed",), "\n".join(lines), look, access)

    def _check_changed(self, look: Bytes, slots: Ints, after: Ints, tokens: Ints, entries: Ints) -> None:
        if not len(look.slots_before):
            return
        at = np.minimum(np.searchsorted(look.slots_before, slots), len(look.slots_before) - 1)
        is_same = look.before[at] == after
        is_same[:, : self._first_telling_layer] = False
        if not is_same.any():
            return
        # The first layer's values depend on the token alone, and a recomputed token leaves the same bytes.
        earlier = self._records_of(look.group).entries(slots)
        heads_before = _by_head(look.memory, look.before[at])
        has_changed = self.differing(look.group, slots, heads_before).any(1)
        was_written = np.where(earlier["chain"] == _EXPECTED, has_changed, earlier["chain"] != NEVER_WRITTEN)
        is_repeat = was_written & (earlier["token"] == tokens)
        for index in np.flatnonzero(is_same.any((1, 2, 3)) & (look.slots_before[at] == slots) & ~is_repeat):
            if self._book:
                origin = self._book.origin(heads_before[index])
                if origin and origin.token == tokens[index]:  # a connector put them there
                    continue
            layer, head, _ = np.argwhere(is_same[index])[0]
            what = (
                f"{self._cache.token(entries[index])} is written to {look.group.describe(slots[index])}, but "
                f"the {name_sides(is_same[index, layer, head])} of head {head} in "
                f"{look.memory.layers[layer]} have not changed there.\n"
                f"{is_same[index].any((1, 2)).sum()} of {is_same.shape[1]} layers kept some of what it held."
            )
            access = self._cache.access(look, self._cache.writer(entries[index]), slots[index])
            self.breach("write-changes-bytes", ("unchanged",), what, look, access)
            return

    def _check_layers_apart(self, look: Bytes, slots: Ints, after: Ints, entries: Ints) -> None:
        layers = after.sum((2, 3))
        ordered = np.sort(layers, axis=1)
        is_twice = ordered[:, 1:] == ordered[:, :-1]
        if is_twice.any(1).all():  # not just one slot, whose write was lost and left the junk in all layers
            first, second = np.flatnonzero(layers[0] == ordered[0, np.argmax(is_twice[0])])[:2]
            what = (
                f"{look.memory.layers[first]} and {look.memory.layers[second]} hold the same bytes for "
                f"{self._cache.token(entries[0])}, in {look.group.describe(slots[0])}. "
                "Either they share memory, or neither has written it."
            )
            access = self._cache.access(look, self._cache.writer(entries[0]), slots[0])
            self.breach("write-changes-bytes", ("layers-alike",), what, look, access)

    def breach(
        self, rule: Rule, facts: tuple[str, ...], what: str, look: Bytes, access: Access, step: int = 0
    ) -> None:
        if look.memory.is_layout_known:
            self._cache.breaches.add(rule, facts, step or self._cache.step, what, look, access)
        else:
            reason = (
                f"kvguard does not know how {look.group.backend} lays out a slot's bytes, and finds that "
            )
            self._cache.breaches.doubt(look, reason + what.splitlines()[0].removesuffix("."))

    def _records_of(self, group: AttentionGroup) -> Shadow:
        if group not in self._records:
            self._records[group] = Shadow(group, _RECORD)
        return self._records[group]


def name_sides(is_meant: Ints) -> str:
    return " and ".join(side for side, meant in zip(SIDES, is_meant, strict=False) if meant)


def fingerprint_heads(memory: Memory, slots: Ints) -> Ints:
    """As (slots, heads, sides), each over all the layers."""
    parts = [slots[start : start + _SLOTS_AT_ONCE] for start in range(0, len(slots), _SLOTS_AT_ONCE)]
    return np.concatenate([_by_head(memory, memory.fingerprints(part)) for part in parts])


def _by_head(memory: Memory, fingerprints: Ints) -> Ints:
    factors = _factors(tuple(memory.layers), memory.first_head, *fingerprints.shape[2:])
    heads: Ints = (fingerprints * factors).sum(1)
    return heads


@functools.cache
def _factors(layers: tuple[str, ...], first_head: int, heads: int, sides: int) -> Ints:
    """One for each layer, head and side, so that the right bytes in the wrong one of those show."""
    names = [(layer, first_head + head, side) for layer in layers for head, side in np.ndindex(heads, sides)]
    digests = b"".join(hashlib.blake2b(repr(name).encode(), digest_size=8).digest() for name in names)
    factors: Ints = np.frombuffer(digests, dtype=np.uint64).reshape(len(layers), heads, sides) | np.uint64(1)
    return factors
