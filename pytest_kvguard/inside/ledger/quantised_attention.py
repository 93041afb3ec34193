"""Works out attention over a quantised cache again, from all that a layer has been given.

Logprobs cannot do this: their tolerance must allow for the quantising, which is as large as many a fault.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pytest_kvguard.inside.ledger.cache_formats import Format, Rounded, rounded
from pytest_kvguard.inside.ledger.operations import Floats, Ints

_QUERIES = 6  # of each request, from its first to its last
_ROUNDINGS = 4  # that a kernel may make, besides that of its scores


@dataclass(frozen=True)
class Layer:
    format: Format
    scale: float
    rounding: float  # of the model's dtype
    window: int | None = None
    sinks: Floats | None = None


@dataclass(frozen=True)
class Given:
    """One request's part of a step. Each but `slots` is (tokens, heads, size)."""

    queries: Floats
    keys: Floats
    values: Floats
    outputs: Floats
    slots: Ints  # of all its positions, which end with this step's


class Shadow:
    """What one layer's cache should give back at each slot."""

    def __init__(self, layer: Layer) -> None:
        self._layer = layer
        self._held: dict[int, Floats] = {}  # a key and its slack, and a value and its slack, side by side
        self.compared = 0  # queries that cannot do without the cache

    def clear(self) -> None:
        self._held = {}

    def write(self, given: Given) -> None:
        form = self._layer.format
        parts = (*rounded(form.keys, form.turned(given.keys)), *rounded(form.values, given.values))
        slots = given.slots[-len(given.keys) :].tolist()
        self._held.update(zip(slots, np.concatenate(parts, axis=-1).astype(np.float32), strict=True))

    def problems(self, given: Given) -> Iterator[str]:
        """Call it once all of the step is written. A kernel may take the step's own tokens as they came."""
        layer, count, length = self._layer, len(given.queries), len(given.slots)
        start = max(length - count + 1 - layer.window, 0) if layer.window else 0
        slots = given.slots[start:].tolist()
        if not self._held.keys() >= set(slots):
            return  # it was copied or loaded
        key_size, value_size = given.keys.shape[-1], given.values.shape[-1]
        edges = [key_size, 2 * key_size, 2 * key_size + value_size]
        parts = np.split(np.stack([self._held[slot] for slot in slots]), edges, axis=-1)
        keys, values = Rounded(*parts[:2]), Rounded(*parts[2:])

        chosen = np.unique(np.linspace(0, count - 1, _QUERIES).astype(int))
        distances = (length - count + chosen)[:, None] - np.arange(start, length)
        is_read = (distances >= 0) & (distances < (layer.window or length))
        queries = layer.format.turned(given.queries[chosen])
        ways = [
            (rounded(layer.format.queries, queries), keys, values),
            (
                _exact(queries),
                _ending_in(keys, layer.format.turned(given.keys)),
                _ending_in(values, given.values),
            ),
        ]
        excess = [_excess(layer, *way, is_read, given.outputs[chosen]) for way in ways]
        if length > count:
            self.compared += len(chosen)
        least = min(excess, key=lambda each: each.max())
        if not least.max() <= 1:
            query, head = np.unravel_index(least.argmax(), least.shape)
            yield (
                f"the query at position {length - count + chosen[query]}, in head {head}, is "
                f"{least.max():.3g} times as far from attention over its quantised keys and values "
                "as rounding explains"
            )


def _exact(numbers: Floats) -> Rounded:
    return Rounded(numbers, np.zeros_like(numbers))


def _ending_in(cached: Rounded, own: Floats) -> Rounded:
    return Rounded(
        *(np.concatenate([old[: -len(own)], new]) for old, new in zip(cached, _exact(own), strict=True))
    )


def _by_head(numbers: Rounded, heads: int) -> Rounded:
    return Rounded(*(np.repeat(each.swapaxes(0, 1), heads // each.shape[1], axis=0) for each in numbers))


def _excess(
    layer: Layer, queries: Rounded, keys: Rounded, values: Rounded, is_read: Ints, outputs: Floats
) -> Floats:
    """The error of each query and head, as a share of what is allowed."""
    heads = outputs.shape[1]
    queries, keys, values = (_by_head(each, heads) for each in (queries, keys, values))
    scores = layer.scale * queries.middle @ keys.middle.swapaxes(1, 2)
    doubt = np.abs(queries.middle) @ keys.slack.swapaxes(1, 2) + queries.slack @ np.abs(keys.middle).swapaxes(
        1, 2
    )
    largest = np.abs(scores).max(axis=-1, keepdims=True, where=is_read, initial=0)
    weights = np.exp(np.where(is_read, scores - largest, -np.inf))
    sinks = 0 if layer.sinks is None else np.exp(layer.sinks[:, None, None] - largest)
    weights /= weights.sum(axis=-1, keepdims=True) + sinks
    due, sizes = weights @ values.middle, np.abs(values.middle)

    rounding = max(layer.rounding, layer.format.rounding)
    of_arithmetic = rounding * (_ROUNDINGS + largest) * (weights @ sizes).max(axis=-1, keepdims=True)
    moved = weights * np.expm1(layer.scale * doubt)
    of_ties = weights @ values.slack + moved @ sizes + moved.sum(axis=-1, keepdims=True) * np.abs(due)
    shares = np.abs(outputs.swapaxes(0, 1) - due) / (of_arithmetic + of_ties)
    return np.asarray(np.nan_to_num(shares, nan=np.inf).max(axis=-1).T)
