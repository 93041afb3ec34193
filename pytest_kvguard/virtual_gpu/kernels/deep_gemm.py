"""DeepGEMM's scores for the sparse indexer, and the schedule of its paged kernel.

Columns outside a row's context are NaN here, where the real kernels leave junk, so that reading them shows.
"""

import math

import torch
from torch import Tensor

from pytest_kvguard.domain.errors import MissingKernelError
from pytest_kvguard.virtual_gpu.kernels import index_cache, paged, rules, schedules, target

Query = tuple[Tensor, Tensor | None]
_ROW_ALIGNMENT = 1024  # bytes


def _logits_dtype(asked: torch.dtype | None, weights: Tensor) -> torch.dtype:
    """Releases with no argument for it, such as 0.33, give bf16 logits for bf16 weights."""
    return asked or (torch.bfloat16 if weights.dtype == torch.bfloat16 else torch.float32)


def _require_query(kernel: str, q: Query, weights: Tensor, logits_dtype: torch.dtype) -> int:
    """Gives the GPU's generation."""
    values, scales = q
    heads, size = values.shape[-2:]
    is_older = target.is_older(target.VLLM)
    generations = (9, 10) if is_older else (9, 10, 12)
    major = target.generation(default=9 if scales is None else 10)
    rules.require_one_of(kernel, "the major compute capability", major, generations)
    if values.dtype == torch.int8 and major > 9:
        raise MissingKernelError(f"{kernel} with fp4 values")
    rules.require_dtype(kernel, rules.FP8, q=values)
    if major != 10 or is_older:
        rules.require(scales is None, kernel, "an fp8 query takes no scales here")
    elif target.is_newer(target.VLLM):
        rules.require(scales is not None, kernel, "the query needs packed scales on compute capability 10")
    rules.require_indices(kernel, q_scales=scales)
    rules.require_shape(kernel, values.shape[:-1], q_scales=scales)
    rules.require_contiguous(kernel, q=values)
    rules.require_one_of(kernel, "the head size", size, (32, 64, 128))
    if major == 10 and not is_older:
        rules.require(heads <= 128 and heads % 4 == 0, kernel, f"no kernel has {heads} heads")
    else:
        rules.require_one_of(kernel, "the number of heads", heads, (16, 32, 64) if major == 12 else (32, 64))

    rules.require_one_of(kernel, "logits_dtype", logits_dtype, (torch.float32, torch.bfloat16))
    if major == 10 and logits_dtype == torch.bfloat16 and not is_older:
        rules.require_dtype(kernel, torch.float32, torch.bfloat16, weights=weights)
    else:
        rules.require_dtype(kernel, torch.float32, weights=weights)
    rules.require_shape(kernel, (values.shape[:-2].numel(), heads), weights=weights)
    rules.require_last_contiguous(kernel, weights=weights)
    return major


def _require_pages(kernel: str, major: int, page_size: int) -> None:
    if target.is_older(target.VLLM):
        allowed = [32, 64] if major == 10 else [64]
    else:
        allowed = [32, 64, 128] if major == 10 else [32, 64]
    rules.require_one_of(kernel, "the page size", page_size, allowed)


def _require_rows(kernel: str, major: int, context_lens: Tensor, owners: Tensor | None) -> None:
    """`owners` gives each row's request, when a request's tokens each have a row of their own."""
    rules.require_dimensions(kernel, 2, context_lens=context_lens)
    rules.require_indices(kernel, context_lens=context_lens, indices=owners)
    rows, each = context_lens.shape
    if owners is None:
        needs_owners = major == 10 and target.is_newer(target.VLLM)
        rules.require(not needs_owners, kernel, "it needs indices on compute capability 10")
    else:
        rules.require(major != 9, kernel, "it takes no indices on compute capability 9")
        rules.require_one_of(kernel, "with indices, next_n", each, [1])
        rules.require_shape(kernel, [rows], indices=owners)


def _rows_layout(context_lens: Tensor, owners: Tensor | None) -> object:
    return context_lens.shape[1], None if owners is None else owners.tolist()


def paged_schedule(
    context_lens: Tensor, block_kv: int, num_sms: int, indices: Tensor | None = None
) -> Tensor:
    kernel = "get_paged_mqa_logits_metadata"
    major = target.generation(default=9 if indices is None else 10)
    _require_pages(kernel, major, block_kv)
    _require_rows(kernel, major, context_lens, indices)
    return schedules.make(
        (num_sms + 1, 2), context_lens.flatten().tolist(), _rows_layout(context_lens, indices)
    )


def _scores(query: Tensor, weights: Tensor, keys: Tensor) -> Tensor:
    return (weights.float()[:, None] @ (query @ keys.T).relu())[:, 0]


def _dequantised(query: Query) -> Tensor:
    values, scales = query
    if scales is None:
        return values.float()
    return index_cache.dequantise(values, scales, packed=True)


def _logits(rows: int, columns: int, dtype: torch.dtype, fill: float = torch.nan) -> Tensor:
    """Rows are aligned as the real ones are, since vLLM picks its top-k kernel by their stride."""
    alignment = _ROW_ALIGNMENT // dtype.itemsize
    return torch.full((rows, math.ceil(columns / alignment) * alignment), fill, dtype=dtype)[:, :columns]


def mqa_logits(
    q: Query,
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    starts: Tensor,
    ends: Tensor,
    max_seqlen_k: int = 0,
    *,
    logits_dtype: torch.dtype | None = None,
    clean_logits: bool = False,
) -> Tensor:
    kernel, (keys, scales), packed = "fp8_fp4_mqa_logits", kv, q[1] is not None
    rules.require_dimensions(kernel, 3, q=q[0])
    logits_dtype = _logits_dtype(logits_dtype, weights)
    _require_query(kernel, q, weights, logits_dtype)
    rules.require_dtype(kernel, rules.FP8, kv=keys)
    rules.require_dtype(kernel, torch.int32 if packed else torch.float32, kv_scales=scales)
    rules.require_shape(kernel, (len(keys), q[0].shape[-1]), kv=keys)
    rules.require_shape(kernel, [len(keys)], kv_scales=scales)
    rules.require_contiguous(kernel, kv=keys, kv_scales=scales)
    rules.require_indices(kernel, cu_seqlen_ks=starts, cu_seqlen_ke=ends)
    rules.require_shape(kernel, [len(q[0])], cu_seqlen_ks=starts, cu_seqlen_ke=ends)
    rules.require_rows(kernel, max(ends.tolist(), default=0), kv=keys)
    rules.require_within(kernel, "max_seqlen_k", max_seqlen_k or None, (ends - starts).tolist())

    scores = _scores(_dequantised(q), weights, index_cache.dequantise(keys, scales, packed))
    out = _logits(
        len(scores), max_seqlen_k or len(keys), logits_dtype, -torch.inf if clean_logits else torch.nan
    )
    for row, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        first = 0 if max_seqlen_k else start
        out[row, first : first + end - start] = scores[row, start:end]
    return out


def paged_mqa_logits(
    q: Query,
    cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    table: Tensor,
    schedule: Tensor,
    max_model_len: int,
    *,
    logits_dtype: torch.dtype | None = None,
    clean_logits: bool = False,
    indices: Tensor | None = None,
) -> Tensor:
    kernel = "fp8_fp4_paged_mqa_logits"
    rules.require_dimensions(kernel, 4, q=q[0], kv_cache=cache)
    requests, each, _, size = q[0].shape
    logits_dtype = _logits_dtype(logits_dtype, weights)
    major = _require_query(kernel, q, weights, logits_dtype)
    _require_pages(kernel, major, cache.shape[1])
    rules.require_dtype(kernel, torch.uint8, kv_cache=cache)
    rules.require_one_of(kernel, "the number of KV heads", cache.shape[2], [1])
    _require_rows(kernel, major, context_lens, indices)
    rules.require_shape(kernel, (requests, each), context_lens=context_lens)
    if major == 9:
        rules.require_one_of(kernel, "next_n", each, (1, 2) if target.is_older(target.VLLM) else (1, 2, 4))
    rules.require_dtype(kernel, torch.int32, block_table=table)
    rules.require_shape(kernel, (requests, table.shape[-1]), block_table=table)
    rules.require_last_contiguous(kernel, block_table=table)
    rules.require(not clean_logits, kernel, "it cannot clean its logits")
    ends = context_lens.flatten().tolist()
    rules.require_within(kernel, "max_model_len", max_model_len, ends)
    # With four tokens a request on Hopper, two processors share a task.
    tasks = target.PROCESSORS // 2 if (major, each) == (9, 4) else target.PROCESSORS
    rules.require_shape(kernel, (tasks + 1, 2), schedule_metadata=schedule)
    schedules.require_fresh(kernel, schedule, ends, _rows_layout(context_lens, indices))

    queries, parts = _dequantised(q).flatten(0, 1), index_cache.sections(kernel, cache, size)
    out = _logits(len(ends), max_model_len, logits_dtype)
    for row, end in enumerate(ends):
        if end <= 0:  # padding
            continue
        keys, scales = (paged.read_pages(kernel, part, table[row // each], end) for part in parts)
        keys = index_cache.dequantise(keys.view(rules.FP8), scales, packed=q[1] is not None)
        out[row, :end] = _scores(queries[row, None], weights[row, None], keys)[0]
    return out
