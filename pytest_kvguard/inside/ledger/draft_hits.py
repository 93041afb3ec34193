"""An EAGLE or MTP key depends on the next token too, so a hit's last one suits only a request that has it."""

import numpy as np

from pytest_kvguard.inside.ledger.cache import Cache
from pytest_kvguard.inside.ledger.operations import DraftPass, Ints
from pytest_kvguard.inside.ledger.reads import Context
from pytest_kvguard.inside.ledger.requests import Row


class DraftHits:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        # By the writer's number and the step: its first position there, and the token after each.
        self._following: dict[tuple[int, int], tuple[int, Ints]] = {}

    def note(self, operation: DraftPass, index: int, row: Row) -> None:
        """Of a first pass."""
        if operation.tokens_ahead:
            starts, first = operation.query_start_loc, row.positions.start
            tokens = operation.tokens[starts[index] : starts[index + 1]].astype(np.int64)
            known = row.request.known[first + 1 : first + 1 + len(tokens)]
            tokens[: len(known)] = known  # a wrong one there is named as it is given
            self._following[row.request.number, self._cache.step] = first, tokens

    def judge(self, operation: DraftPass, context: Context) -> None:
        request, last = context.request, (context.request.cached or 0) - 1
        slots = context.slots[context.positions == last]
        if request.has_run_before or request.loaded or not len(slots) or last + 1 >= len(request.known):
            return
        (entry,) = self._cache.shadow(operation.group).entries(slots)
        first, tokens = self._following.get((int(entry["writer"]), int(entry["step"])), (0, slots[:0]))
        is_its_own = entry["chain"] == request.chain[last] and 0 <= last - first < len(tokens)
        if is_its_own and tokens[last - first] != request.known[last + 1]:
            what = (
                f"{request.label} has token {request.known[last + 1]} after its hit of {last + 1} positions. "
                f"The drafter's key at the last of them was made with token {tokens[last - first]}."
            )
            self._cache.breach(
                "cache-hit-holds-chain", "other-next-token", what, operation, request.name, slots[0]
            )
