"""The ledger of recurrent states: which token chain each state stands for.

A state is known by a fingerprint of its bytes, taken as a layer leaves it. So whatever moves states between
steps is judged by its result, and need not be followed.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from pytest_kvguard.domain.dependencies import DIFFERENCES, DRAFTS_AT_FIRST_TOKEN, ONE_TOKEN_PROMPT
from pytest_kvguard.inside.ledger.accesses import Access
from pytest_kvguard.inside.ledger.book import Book, StateOrigin
from pytest_kvguard.inside.ledger.cache import Cache
from pytest_kvguard.inside.ledger.operations import Ints, StateUse, StoredState
from pytest_kvguard.inside.ledger.requests import Row
from pytest_kvguard.inside.ledger.rules import Rule


class States:
    def __init__(self, cache: Cache, book: Book) -> None:
        self._cache, self._breaches = cache, cache.breaches
        self._origins = book.states

    def step(self, uses: Sequence[StateUse], rows: list[Row], tokens: Ints) -> None:
        for use in uses:
            if use.row >= len(rows):
                self._check_padding(use)
        real = [use for use in uses if use.row < len(rows)]
        for group, part in dict.fromkeys((use.group, use.part) for use in uses):
            self._require_rows([use for use in real if use.group is group and use.part == part], rows)
        for use in real:
            self._check_start(use, rows[use.row])
        self._check_sharing(real, rows)
        for use in real:
            for stored in use.stored:
                self._store(use, stored, rows[use.row], tokens)

    def _breach(self, rule: Rule, fact: str, what: str, use: StateUse, block: int) -> None:
        rows = self._cache.rows
        access = self._cache.access(
            use, rows[use.row].request.name if use.row < len(rows) else None, block=block
        )
        self._breaches.add(rule, ("state", fact), self._cache.step, what, use, access)

    def _check_padding(self, use: StateUse) -> None:
        if blocks := [stored.block for stored in use.stored if stored.block > 0]:
            what = f"row {use.row} is padding, but writes the state in block {blocks[0]}."
            self._breach("write-is-exclusive", "padding", what, use, blocks[0])

    def _require_rows(self, uses: list[StateUse], rows: list[Row]) -> None:
        """`uses` are those of one part of one group's state."""
        given = {use.row: use.tokens for use in uses}
        for index, (request, _, positions, _) in enumerate(rows):
            if (tokens := given.get(index, 0)) != len(positions):
                what = (
                    f"{request.label} has {len(positions)} tokens scheduled, but its state takes in {tokens}."
                )
                operation = next(iter(uses), None)
                facts, step = ("state", "token-count"), self._cache.step
                self._breaches.add(
                    "scheduled-token-written", facts, step, what, operation, Access(request.name)
                )

    def _check_start(self, use: StateUse, row: Row) -> None:
        request, first = row.request, row.positions.start
        runs = f"{request.label} runs position {first}"
        if use.starts_afresh:
            if first:
                what = f"{runs} from an empty {use.part} state, as if no token came before it."
                self._breach("state-holds-chain", "initial-state-lost", what, use, use.block)
            return
        if not self._is_usable(use, use.block, f"{runs} from the {use.part} state in"):
            return
        self._check_owned(use, row, use.block, "read")
        origins = self._origins.get((use.group.where, use.part, use.found), [])
        if first and any(origin.chain == request.chain[first - 1] for origin in origins):
            return
        fact, contents = self._contents(origins, row)
        lines = [f"{runs} from the {use.part} state in block {use.block}, which {contents}."]
        if not first:
            fact = "stale-on-reuse"
            lines.append("It is the request's first token, so it should start from no state.")
        elif use.accepted is not None:
            lines.append(f"The layer is told that {use.accepted} of the last step's tokens were accepted.")
        is_hit = first > 0 and first == request.cached
        if is_hit:
            lines.append(f"The prefix cache gave it its first {first} positions.")
        facts = ["state", fact]
        if first == 1 and request.began_with_drafts:
            facts.append(DRAFTS_AT_FIRST_TOKEN)
        if not first and len(request.known) == 1:
            facts.append(ONE_TOKEN_PROMPT)
        rule: Rule = "cache-hit-holds-chain" if is_hit else "state-holds-chain"
        access = self._cache.access(use, request.name, block=use.block)
        if origins and origins[-1].block != use.block:
            access = dataclasses.replace(access, source_block=origins[-1].block)
        self._breaches.add(rule, tuple(facts), self._cache.step, "\n".join(lines), use, access)

    def _contents(self, origins: list[StateOrigin], row: Row) -> tuple[str, str]:
        if not origins:
            return "never-written", "holds no state that any step has left"
        for origin in origins:
            if origin.length == row.positions.start and (
                fact := row.request.other_weights(origin.length - 1, origin.chain, origin.dependencies)
            ):
                return fact, f"holds the state of {origin.name!r}, which {DIFFERENCES[fact]}"
        own = [origin for origin in origins if _is_own(origin, row)]
        origin = (own or origins)[-1]
        left = f"left in block {origin.block} at step {origin.step}"
        if own:
            return "wrong-position", f"holds the state after {origin.length} of its tokens, {left}"
        return "other-chain", f"holds the state after {origin.length} tokens of {origin.name!r}, {left}"

    def _check_owned(self, use: StateUse, row: Row, block: int, access: str) -> None:
        if len(row.unowned(use.group, np.array([block]))):
            what = (
                f"the {use.part} state of {row.request.label} is {access} in block {block}, "
                "which the scheduler does not hold for it."
            )
            self._breach("block-is-owned", access, what, use, block)

    def _is_usable(self, use: StateUse, block: int, what: str) -> bool:
        if block == 0:
            self._breach(
                "null-block-untouched", "used", f"{what} the null block, which kernels skip.", use, block
            )
        elif not 0 < block < use.group.num_blocks:
            outside = f"{what} block {block}, in a pool of {use.group.num_blocks}."
            self._breach("index-in-bounds", "block", outside, use, block)
        return 0 < block < use.group.num_blocks

    def _check_sharing(self, uses: list[StateUse], rows: list[Row]) -> None:
        """KV groups draw on one pool, so no two of them may write one block either."""
        writers: dict[int, StateUse] = {}
        for use in uses:
            for stored in use.stored:
                other = writers.setdefault(stored.block, use)
                if stored.block > 0 and (other.row, other.group.kv_group) != (use.row, use.group.kv_group):
                    first, second = (
                        f"{rows[each.row].request.label} in group {each.group.kv_group}"
                        for each in (other, use)
                    )
                    what = f"{first} and {second} both write their state to block {stored.block}."
                    self._breach("write-is-exclusive", "same-step", what, use, stored.block)

    def _store(self, use: StateUse, stored: StoredState, row: Row, tokens: Ints) -> None:
        request, taken = row.request, min(stored.tokens, len(row.positions))
        length, last_token = row.positions.start + taken, int(tokens[row.start + taken - 1])
        what = f"{request.label} leaves its {use.part} state after {length} tokens in"
        if not self._is_usable(use, stored.block, what):
            return
        self._check_owned(use, row, stored.block, "written")
        content = (use.group.where, use.part, stored.after)
        origins = self._origins.setdefault(content, [])
        # The same tokens leave the same bytes, and a token that repeats may leave them as they are.
        may_stand = any(origin.last_token == last_token for origin in origins)
        if stored.after == stored.before and not may_stand:
            self._breach(
                "scheduled-token-written",
                "unchanged",
                f"{what} block {stored.block}, which has not changed.",
                use,
                stored.block,
            )
            return
        chain = int(request.chain[length - 1])
        origins.append(
            StateOrigin(
                request.name,
                length,
                chain,
                last_token,
                stored.block,
                self._cache.step,
                request.dependencies,
            )
        )
        detail = f"its {use.part} state after {length} tokens"
        self._cache.note("written", use.group, np.array([stored.block]), request.name, detail)


def _is_own(origin: StateOrigin, row: Row) -> bool:
    """Whether it is a state of this request's tokens, or of its rejected drafts."""
    chain = row.request.chain
    is_of_prefix = origin.length <= len(chain) and chain[origin.length - 1] == origin.chain
    return bool(is_of_prefix) or origin.name == row.request.name
