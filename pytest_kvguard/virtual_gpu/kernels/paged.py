"""What the reference kernels share: plain attention, paged reads and writes, and their rules."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from pytest_kvguard.errors import KernelRuleError, MissingKernelError

# Arguments that steer scheduling or scratch space, and cannot change a result.
_TUNING = frozenset({
    "backend", "deterministic", "disable_split_kv", "enable_pdl", "fixed_split_size",
    "multi_ctas_kv_counter_buffer", "non_blocking", "num_splits", "scheduler_metadata",
    "skip_all_rows_active_check", "workspace_buffer",
})  # fmt: skip


def require(holds: object, kernel: str, rule: str) -> None:
    if not holds:
        raise KernelRuleError(f"{kernel}: {rule}")


def refuse_unknown(kernel: str, arguments: dict[str, Any], neutral: dict[str, Any] | None = None) -> None:
    """Raises on any argument that asks for something the reference does not do."""
    for name, value in arguments.items():
        if name in _TUNING or value is None:
            continue
        is_neutral = value == (neutral or {}).get(name, 0)
        if not (is_neutral.all() if isinstance(is_neutral, Tensor) else is_neutral):
            raise MissingKernelError(f"the argument {name} of {kernel}")


def refuse_quantised(kernel: str, kv_cache_dtype: str) -> None:
    if kv_cache_dtype not in ("auto", "float16", "bfloat16"):
        raise MissingKernelError(f"{kernel} with a {kv_cache_dtype} cache")


def spans(cumulative: Tensor) -> list[slice]:
    return [slice(start, end) for start, end in itertools.pairwise(cumulative.tolist())]


def require_within(kernel: str, name: str, limit: int | None, lengths: Iterable[int]) -> None:
    """Real kernels size their grids by such a limit, and drop whatever lies past it."""
    longest = max(lengths, default=0)
    require(
        limit is None or longest <= limit, kernel, f"{name} is {limit}, but a sequence has {longest} tokens"
    )


def read_pages(kernel: str, cache: Tensor, pages: Tensor, length: int) -> Tensor:
    """The first `length` tokens of a request, from a cache shaped (pages, page size, ...)."""
    count = -(-length // cache.shape[1])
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
    tokens = (slots >= 0).nonzero().flatten()
    slots, page_size = slots[tokens], cache.shape[1]
    capacity = len(cache) * page_size
    require(bool((slots < capacity).all()), kernel, f"a slot lies outside a cache of {capacity} slots")
    cache[slots // page_size, slots % page_size] = values[tokens]


def attend(
    query: Tensor, keys: Tensor, values: Tensor, scale: float, visible: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Grouped-query attention in fp32 over (tokens, heads, size). Gives the output and its log-sum-exp."""
    tokens, heads, kv_heads = len(query), query.shape[1], keys.shape[1]
    grouped = (query.float() * scale).unflatten(1, (kv_heads, heads // kv_heads)).permute(1, 2, 0, 3)
    scores = grouped.flatten(1, 2) @ keys.float().permute(1, 2, 0)
    if visible is not None:
        scores.unflatten(1, (heads // kv_heads, tokens)).masked_fill_(~visible, -torch.inf)
    # Both are written so that a query that sees no key gives zeros and -inf.
    peak = scores.amax(-1, keepdim=True).clamp(min=-1e30) if len(keys) else scores.sum(-1, keepdim=True)
    total = scores.sub_(peak).exp_().sum(-1, keepdim=True)
    output, log_total = scores @ values.float().transpose(0, 1) / total.clamp(min=1e-30), peak + total.log()
    return output.reshape(heads, tokens, values.shape[-1]).transpose(0, 1), log_total.reshape(heads, tokens).T


def visibility(queries: int, keys: int, causal: bool, window_left: int = -1) -> Tensor | None:
    """Which keys each query sees, with the queries at the end of the sequence."""
    if window_left < 0 and (queries == 1 or not causal):
        return None
    distance = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
    visible = distance >= 0 if causal else torch.ones_like(distance, dtype=torch.bool)
    return visible & (distance <= window_left) if window_left >= 0 else visible


def attend_batch(
    query: Tensor,
    rows: list[slice],
    contexts: Iterable[tuple[Tensor, Tensor]],
    out: Tensor,
    scale: float,
    causal: bool,
    window_left: int = -1,
) -> Tensor:
    """Fills `out` request by request, and gives the log-sum-exp as (tokens, heads)."""
    log_totals = torch.full(query.shape[:2], -torch.inf, dtype=torch.float32)
    for row, (keys, values) in zip(rows, contexts, strict=True):
        if row.stop > row.start:
            visible = visibility(row.stop - row.start, len(keys), causal, window_left)
            out[row], log_totals[row] = attend(query[row], keys, values, scale, visible)
    return log_totals


def even_rows(requests: int, tokens_each: int) -> list[slice]:
    return [slice(index * tokens_each, (index + 1) * tokens_each) for index in range(requests)]
