"""What the reference kernels share: plain attention, and paged reads and writes."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from pytest_kvguard.virtual_gpu.kernels import rules

_QUERIES_AT_ONCE = 128
# From a request's place in the batch, its tokens and its number of keys, which of those each token sees.
Sight = Callable[[int, slice, int], Tensor | None]
# Forks' kernel hooks import these from here.
require, require_within = rules.require, rules.require_within
refuse_quantised, refuse_unknown = rules.refuse_quantised, rules.refuse_unknown


def spans(cumulative: Tensor) -> list[slice]:
    return [slice(start, end) for start, end in itertools.pairwise(cumulative.tolist())]


def sizes(rows: list[slice]) -> list[int]:
    return [row.stop - row.start for row in rows]


def spans_within(kernel: str, name: str, cumulative: Tensor, **tensors: Tensor) -> list[slice]:
    """The spans of a running total, which must rise and must stay inside the tensors that it cuts up."""
    rows = spans(cumulative)
    require(all(0 <= row.start <= row.stop for row in rows), kernel, f"{name} must not fall or be negative")
    rules.require_rows(kernel, rows[-1].stop if rows else 0, **tensors)
    return rows


def read_pages(kernel: str, cache: Tensor, pages: Tensor, length: int) -> Tensor:
    """The first `length` tokens of a request, from a cache shaped (pages, page size, ...)."""
    require(length >= 0, kernel, f"a sequence has {length} tokens")
    count = math.ceil(length / cache.shape[1])
    require(pages.dtype == torch.int32, kernel, f"page numbers must be int32, not {pages.dtype}")
    require(
        count <= len(pages), kernel, f"{length} tokens need {count} pages; the table row has {len(pages)}"
    )
    used = pages[:count]
    outside = [page for page in used.tolist() if not 0 <= page < len(cache)]
    require(not outside, kernel, f"pages {outside} are outside a cache of {len(cache)}")
    return cache.index_select(0, used).flatten(0, 1)[:length]


def read_requests(kernel: str, cache: Tensor, table: Tensor, lengths: list[int]) -> Iterator[Tensor]:
    require(len(table) >= len(lengths), kernel, f"{len(lengths)} requests, but {len(table)} table rows")
    return (read_pages(kernel, cache, table[row], length) for row, length in enumerate(lengths))


def write_slots(kernel: str, cache: Tensor, slots: Tensor, values: Tensor) -> None:
    """Stores a value per slot. A negative slot marks padding."""
    require(slots.dtype == torch.int64, kernel, f"slots must be int64, not {slots.dtype}")
    require(slots.is_contiguous(), kernel, "slots must be contiguous")
    require(len(slots) <= len(values), kernel, f"{len(slots)} slots, but {len(values)} tokens")
    tokens = (slots >= 0).nonzero().flatten()
    slots, page_size = slots[tokens], cache.shape[1]
    capacity = len(cache) * page_size
    require(bool((slots < capacity).all()), kernel, f"a slot lies outside a cache of {capacity} slots")
    cache[slots // page_size, slots % page_size] = values[tokens]


@dataclass(frozen=True)
class Variant:
    """What some models and caches add to plain attention."""

    cap: float = 0  # scores are squashed to within it
    sinks: Tensor | None = None  # for each head, the score of a key that has no value
    value_scale: float | Tensor = 1.0


PLAIN = Variant()


def attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    visible: Tensor | None = None,
    variant: Variant = PLAIN,
) -> tuple[Tensor, Tensor]:
    """Grouped-query attention in fp32 over (tokens, heads, size). Gives the output and its log-sum-exp."""
    tokens, heads, kv_heads = len(query), query.shape[1], keys.shape[1]
    grouped = (query.float() * scale).unflatten(1, (kv_heads, heads // kv_heads)).permute(1, 2, 0, 3)
    scores = grouped.flatten(1, 2) @ keys.float().permute(1, 2, 0)
    if variant.cap:
        scores.div_(variant.cap).tanh_().mul_(variant.cap)
    if visible is not None:
        scores.unflatten(1, (heads // kv_heads, tokens)).masked_fill_(~visible, -torch.inf)
    # Both are written so that a query that sees no key gives zeros and -inf.
    peak = scores.amax(-1, keepdim=True).clamp(min=-1e30) if len(keys) else scores.sum(-1, keepdim=True)
    total = scores.sub_(peak).exp_().sum(-1, keepdim=True)
    output, log_total = scores @ values.float().transpose(0, 1) / total.clamp(min=1e-30), peak + total.log()
    output = output.reshape(heads, tokens, values.shape[-1]).transpose(0, 1)
    log_total = log_total.reshape(heads, tokens).T
    if variant.sinks is not None:
        with_sinks = log_total.logaddexp(variant.sinks.float())
        output, log_total = output * (log_total - with_sinks).exp()[..., None], with_sinks
    return output.mul_(variant.value_scale), log_total


def _distances(queries: int, keys: int) -> Tensor:
    """How far back from each query each key lies."""
    return torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)


def visibility(queries: int, keys: int, causal: bool, window_left: int = -1) -> Tensor | None:
    """Which keys each query sees, with the queries at the end of the sequence."""
    if window_left < 0 and (queries == 1 or not causal):
        return None
    distance = _distances(queries, keys)
    visible = distance >= 0 if causal else torch.ones_like(distance, dtype=torch.bool)
    return visible & (distance <= window_left) if window_left >= 0 else visible


def around(left: int, right: int) -> Sight:
    """A window on both sides of each query. It has no left edge if that is negative."""

    def sight(_request: int, row: slice, keys: int) -> Tensor:
        distance = _distances(row.stop - row.start, keys)
        return (distance >= -right) & ((distance <= left) | (left < 0))

    return sight


def _also_masked(visible: Tensor | None, keys: int, mask: Tensor) -> Tensor:
    """Column i of `mask` is the request's i-th new token. Earlier tokens are not masked."""
    queries = len(mask)
    earlier = torch.ones(queries, max(keys - queries, 0), dtype=torch.bool)
    allowed = torch.cat([earlier, mask[:, max(queries - keys, 0) : queries]], dim=1)
    return allowed if visible is None else allowed & visible


def attend_batch(
    query: Tensor,
    rows: list[slice],
    contexts: Iterable[tuple[Tensor, Tensor]],
    out: Tensor,
    scale: float,
    causal: bool,
    window_left: int = -1,
    mask: Tensor | None = None,
    variant: Variant = PLAIN,
) -> Tensor:
    """Fills `out` request by request, and gives the log-sum-exp as (tokens, heads)."""

    def sight(_request: int, row: slice, keys: int) -> Tensor | None:
        visible = visibility(row.stop - row.start, keys, causal, window_left)
        return visible if mask is None else _also_masked(visible, keys, mask[row])

    return attend_in_sight(query, rows, contexts, out, scale, sight, variant)


def attend_in_sight(
    query: Tensor,
    rows: list[slice],
    contexts: Iterable[tuple[Tensor, Tensor]],
    out: Tensor,
    scale: float,
    sight: Sight,
    variant: Variant = PLAIN,
) -> Tensor:
    log_totals = torch.full(query.shape[:2], rules.POISON, dtype=torch.float32)
    for request, (row, (keys, values)) in enumerate(zip(rows, contexts, strict=True)):
        if row.stop > row.start:
            visible = sight(request, row, len(keys))
            for tile, seen in _tiles(row.stop - row.start, visible):
                own = None if visible is None else visible[tile, seen]
                out[row][tile], log_totals[row][tile] = attend(
                    query[row][tile], keys[seen], values[seen], scale, own, variant
                )
    return log_totals


def _tiles(queries: int, visible: Tensor | None) -> Iterator[tuple[slice, slice]]:
    """Some queries at a time, with the keys that they may see. A long prefill is then twice as quick."""
    for start in range(0, queries, _QUERIES_AT_ONCE):
        tile, seen = slice(start, start + _QUERIES_AT_ONCE), slice(None)
        if visible is not None and queries > _QUERIES_AT_ONCE:
            columns = visible[tile].view(torch.uint8).amax(0).nonzero().flatten().tolist() or [0]
            seen = slice(columns[0], columns[-1] + 1)
        yield tile, seen


def even_rows(requests: int, tokens_each: int) -> list[slice]:
    return [slice(index * tokens_each, (index + 1) * tokens_each) for index in range(requests)]


def latent_contexts(latents: Iterable[Tensor], value_size: int) -> Iterator[tuple[Tensor, Tensor]]:
    """MLA: one shared key head, whose leading part is also the value."""
    return ((latent[:, None], latent[:, None, :value_size]) for latent in latents)


def attend_latents(
    query: Tensor,
    rows: list[slice],
    latents: Iterable[Tensor],
    out: Tensor,
    scale: float,
    causal: bool = True,
    variant: Variant = PLAIN,
) -> Tensor:
    contexts = latent_contexts(latents, out.shape[-1])
    return attend_batch(query, rows, contexts, out, scale, causal, variant=variant)


def attend_chosen(
    kernel: str,
    query: Tensor,
    cache: Tensor,
    slots: Tensor,
    counts: Tensor | None,
    out: Tensor,
    scale: float,
    variant: Variant = PLAIN,
    decode: Callable[[Tensor], Tensor] = lambda entries: entries,
) -> Tensor:
    """Sparse MLA over a (pages, page size, size) cache. A token sees its first `counts` slots, but for -1."""
    if counts is not None:
        slots = slots.masked_fill(torch.arange(slots.shape[1]) >= counts[:, None], -1)
    page_size = cache.shape[1]
    require(bool((slots < len(cache) * page_size).all()), kernel, "an index lies outside the cache")
    chosen = (row[row >= 0].long() for row in slots)
    latents = (decode(cache[row // page_size, row % page_size]) for row in chosen)
    return attend_latents(query, even_rows(len(query), 1), latents, out, scale, variant=variant)
