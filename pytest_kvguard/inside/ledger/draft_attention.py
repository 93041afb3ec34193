"""Works out a drafter's attention again, from its queries and the slots that the scheduler holds."""

import numpy as np

from pytest_kvguard.inside.ledger.cache import Cache
from pytest_kvguard.inside.ledger.operations import Attention, DraftPass, Floats, Ints
from pytest_kvguard.inside.ledger.requests import Row
from pytest_kvguard.inside.ledger.rules import Rule

_RULE: Rule = "attention-matches-cache"
_QUERIES = 6  # of each request, from its first to its last
_ROUNDINGS = 4  # that a kernel may make, besides that of its scores


def judge(cache: Cache, operation: DraftPass, row: Row, start: int, positions: Ints, slots: Ints) -> None:
    """The request's queries begin at `start`, and have those positions, or -1. `slots` has its context."""
    chosen = np.flatnonzero(positions >= 0)
    chosen = chosen[np.unique(np.linspace(0, len(chosen) - 1, _QUERIES).astype(int))]
    for attention in operation.attention:
        seen = chosen[attention.is_seen[start + chosen]]
        last_read = positions[seen] if attention.is_causal else np.full(len(seen), len(slots) - 1)
        due, allowed = _attend(attention, attention.queries[start + seen], last_read, slots)
        errors = np.abs(attention.outputs[start + seen] - due).max(axis=-1)
        if not np.isfinite(allowed).all():
            what = f"{row.request.label} has a query, key or value in {attention.layer} that is not finite."
            cache.breach(_RULE, "not-finite", what, operation, row.request.name)
        elif len(wrong := np.argwhere(~(errors <= allowed))):
            query, head = wrong[0]
            what = (
                f"{row.request.label} has its query at position {positions[seen[query]]}, in head {head} of "
                f"{attention.layer}. The output is off by {errors[query, head]:.3g} from attention over its "
                f"positions 0-{last_read[query]}, where rounding explains {allowed[query, head]:.3g}."
            )
            fact = "later-pass" if operation.number else "first-pass"
            cache.breach(_RULE, fact, what, operation, row.request.name)


def _attend(attention: Attention, queries: Floats, last_read: Ints, slots: Ints) -> tuple[Floats, Floats]:
    """The outputs, and how far rounding may move those of each query and head."""
    sides = attention.cached(slots)
    heads, value_size = attention.outputs.shape[1:]
    # A latent is the key, and begins with the value.
    keys, values = (
        np.repeat(each.swapaxes(0, 1), heads // each.shape[1], axis=0)
        for each in (sides[0], sides[-1][..., :value_size])
    )
    with np.errstate(invalid="ignore"):
        scores = attention.scale * queries.swapaxes(0, 1) @ keys.swapaxes(1, 2)
        is_read = np.arange(len(slots)) <= last_read[:, None]
        largest = np.abs(scores).max(axis=-1, where=is_read, initial=0)
        scores = np.where(is_read, scores, -np.inf)
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        weights /= weights.sum(axis=-1, keepdims=True)
        allowed = attention.rounding * (_ROUNDINGS + largest) * (weights @ np.abs(values)).max(axis=-1)
        return (weights @ values).swapaxes(0, 1), allowed.T
