"""FlashInfer's dense kernels that need no plan: TRTLLM's context, decode and ragged ones, and XQA."""

import math
from typing import Any

import torch
from torch import Tensor

from pytest_kvguard.domain.errors import KernelRuleError, MissingKernelError
from pytest_kvguard.virtual_gpu.kernels import paged, rules, target

Cache = Tensor | tuple[Tensor, Tensor]
Attended = Tensor | tuple[Tensor, Tensor]  # the output, perhaps with its log-sum-exp
LOG2_E = math.log2(math.e)  # FlashInfer gives its log-sum-exp in base 2
UNIT_SCALES = dict.fromkeys(("q_scale", "k_scale", "v_scale", "o_scale", "o_sf_scale", "bmm2_scale"), 1)
_NEUTRAL = {**UNIT_SCALES, "uses_shared_paged_kv_idx": True, "window_right": -1, "cp_world": 1}


def keys_and_values(kernel: str, cache: Cache, layout: str) -> tuple[Tensor, Tensor]:
    """Both as (pages, page size, heads, size)."""
    rules.require_one_of(kernel, "kv_layout", layout, ("NHD", "HND"))
    if isinstance(cache, Tensor):
        rules.require_one_of(kernel, "the cache's second dimension", cache.shape[1], (1, 2))
        cache = (cache[:, 0], cache[:, -1])
    keys, values = cache
    rules.require_dimensions(kernel, 4, keys=keys, values=values)
    rules.require_shape(kernel, (*keys.shape[:-1], values.shape[-1]), values=values)
    rules.require_dtype(kernel, keys.dtype, values=values)
    rules.require_last_contiguous(kernel, keys=keys, values=values)
    return (keys.transpose(1, 2), values.transpose(1, 2)) if layout == "HND" else (keys, values)


def _attend_paged(
    kernel: str,
    query: Tensor,
    rows: list[slice],
    halves: tuple[Tensor, Tensor],
    table: Tensor,
    seq_lens: Tensor,
    out: Tensor,
    scale: float,
    causal: bool,
    window_left: int,
    variant: paged.Variant,
    mask: Tensor | None = None,
) -> Tensor:
    """Fills `out`, and gives the log-sum-exp."""
    rules.require_dtype(kernel, torch.float32, sinks=variant.sinks)
    rules.require_shape(kernel, [query.shape[1]], sinks=variant.sinks)
    rules.require_grouped_heads(kernel, query.shape[1], halves[0].shape[2])
    rules.require_dimensions(kernel, 2, block_tables=table)
    # These kernels take a row's width for its stride. Rows past the batch are never read.
    rules.require_indices(kernel, block_tables=table, seq_lens=seq_lens)
    rules.require_rows(kernel, len(rows), block_tables=table, seq_lens=seq_lens)
    rules.refuse_packed(kernel, halves[0].dtype)
    for half in halves:
        rules.require_one_of(kernel, "the cache's head size", half.shape[-1], [query.shape[-1]])
    lengths = seq_lens[: len(rows)].tolist()
    keys, values = (paged.read_requests(kernel, half, table, lengths) for half in halves)
    return paged.attend_batch(
        query, rows, zip(keys, values, strict=True), out, scale, causal, window_left, mask, variant
    )


def _require_trtllm_pages(kernel: str, query: Tensor, keys: Tensor) -> None:
    _, page_size, kv_heads, _ = keys.shape
    _, heads, size = query.shape
    rules.require(
        page_size >= 16 and page_size.bit_count() == 1, kernel, f"no kernel has pages of {page_size}"
    )
    if page_size >= 128:
        rules.require_one_of(kernel, f"with pages of {page_size}, the head size", size, (64, 128, 256))
    if target.is_older(target.FLASHINFER):
        rules.require_one_of(kernel, "the head size", size, (64, 80, 128, 256, 512))
        rules.require(page_size < 128 or heads > kv_heads, kernel, f"pages of {page_size} need grouped heads")


def _trtllm(
    kernel: str,
    query: Tensor,
    rows: list[slice],
    longest: int,
    *,
    kv_cache: Cache,
    block_tables: Tensor,
    seq_lens: Tensor,
    bmm1_scale: float = 1.0,
    bmm2_scale: float = 1.0,
    sinks: Tensor | None = None,
    window_left: int = -1,
    kv_layout: str = "HND",
    causal: bool = True,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    lse: Tensor | None = None,
    return_lse: bool = False,
    **others: Any,
) -> Attended:
    target.require_generation(kernel, 10)
    halves = keys_and_values(kernel, kv_cache, kv_layout)
    rules.require_dtype(kernel, *rules.HALVES, rules.FP8, query=query)
    rules.require_dtype(kernel, *dict.fromkeys((query.dtype, rules.FP8, torch.uint8)), kv_cache=halves[0])
    if not isinstance(out, Tensor | None) or isinstance(out_dtype, str):
        raise MissingKernelError(f"{kernel} with an nvfp4 output")
    out_dtype = out_dtype or (query.dtype if out is None else out.dtype)
    out_dtypes = (*rules.HALVES, rules.FP8) if query.dtype == rules.FP8 else (query.dtype,)
    rules.require_one_of(kernel, "out", out_dtype, out_dtypes)
    out = rules.output(kernel, out, query.shape, out_dtype)
    rules.require_last_contiguous(kernel, query=query)
    _require_trtllm_pages(kernel, query, halves[0])
    rules.require(causal or window_left < 0, kernel, "a sliding window must be causal")
    rules.require_within(kernel, "the longest context", longest, seq_lens[: len(rows)].tolist())
    rules.refuse_unknown(kernel, others, _NEUTRAL)
    variant = paged.Variant(sinks=sinks, value_scale=bmm2_scale)
    settings = (halves, block_tables, seq_lens, out, bmm1_scale, causal, window_left, variant)
    if lse is None and not return_lse:
        _attend_paged(kernel, query, rows, *settings)
        return out
    # A context-parallel rank may hold nothing of a request, and then neither result is written.
    rules.require_rows(kernel, len(rows), seq_lens=seq_lens)
    rows = [row if length else slice(0, 0) for row, length in zip(rows, seq_lens.tolist(), strict=False)]
    lse = rules.output(kernel, lse, query.shape[:2], torch.float32)
    log_totals = _attend_paged(kernel, query, rows, *settings)
    for row in rows:
        lse[row] = log_totals[row] * LOG2_E
    return (out, lse) if return_lse else out


def _rows(kernel: str, query: Tensor, cumulative: Tensor, requests: int, longest: int) -> list[slice]:
    rules.require_indices(kernel, cum_seq_lens_q=cumulative)
    rules.require(
        requests == len(cumulative) - 1,
        kernel,
        f"batch_size is {requests} for {len(cumulative) - 1} requests",
    )
    rows = paged.spans_within(kernel, "cum_seq_lens_q", cumulative, query=query)
    rules.require_within(kernel, "max_q_len", longest, paged.sizes(rows))
    return rows


def _even_rows(kernel: str, query: Tensor, tokens_each: int) -> list[slice]:
    rules.require_multiple(kernel, "the number of query tokens", len(query), tokens_each)
    return paged.even_rows(len(query) // tokens_each, tokens_each)


@rules.in_order(
    "query kv_cache workspace_buffer block_tables seq_lens max_q_len max_kv_len bmm1_scale bmm2_scale "
    "batch_size cum_seq_lens_q cum_seq_lens_kv window_left out out_dtype o_sf_scale o_sf_vec_size kv_layout "
    "enable_pdl sinks kv_cache_sf skip_softmax_threshold_scale_factor uses_shared_paged_kv_idx causal lse "
    "return_lse"
)
def trtllm_context(
    *,
    query: Tensor,
    max_q_len: int,
    max_kv_len: int,
    batch_size: int,
    cum_seq_lens_q: Tensor,
    cum_seq_lens_kv: Tensor,  # the paged kernel goes by seq_lens
    backend: str = "trtllm-gen",
    **rest: Any,
) -> Attended:
    kernel = "trtllm_batch_context_with_kv_cache"
    rules.refuse_unknown(kernel, {"backend": backend}, {"backend": "trtllm-gen"})
    return _trtllm(
        kernel, query, _rows(kernel, query, cum_seq_lens_q, batch_size, max_q_len), max_kv_len, **rest
    )


@rules.in_order(
    "query kv_cache workspace_buffer block_tables seq_lens max_seq_len bmm1_scale bmm2_scale window_left out "
    "out_dtype o_sf_scale o_sf_vec_size sinks kv_layout enable_pdl backend q_len_per_req o_scale mask "
    "max_q_len cum_seq_lens_q skip_softmax_threshold_scale_factor kv_cache_sf uses_shared_paged_kv_idx lse "
    "return_lse"
)
def trtllm_decode(
    *,
    query: Tensor,
    max_seq_len: int,
    kv_layout: str = "HND",
    backend: str = "auto",
    q_len_per_req: int | None = 1,
    mask: Tensor | None = None,  # only XQA reads it
    max_q_len: int | None = None,
    cum_seq_lens_q: Tensor | None = None,
    **rest: Any,
) -> Attended:
    kernel = "trtllm_batch_decode_with_kv_cache"
    if backend == "auto":
        backend = "trtllm-gen" if target.generation(default=10) == 10 else "xqa"
    if backend == "xqa":
        rules.require(
            max_q_len is None and cum_seq_lens_q is None, kernel, "XQA takes no cum_seq_lens_q here"
        )
        return xqa_decode(query=query, kv_layout=kv_layout, q_len_per_req=q_len_per_req, mask=mask, **rest)
    rules.refuse_unknown(kernel, {"backend": backend}, {"backend": "trtllm-gen"})
    if q_len_per_req is None:
        if cum_seq_lens_q is None or max_q_len is None:
            raise KernelRuleError(f"{kernel}: it needs q_len_per_req, or cum_seq_lens_q and max_q_len")
        rows = _rows(kernel, query, cum_seq_lens_q, len(cum_seq_lens_q) - 1, max_q_len)
    elif cum_seq_lens_q is None:
        rows = _even_rows(kernel, query, q_len_per_req)
    else:  # q_len_per_req still sets the batch and the longest query
        rows = _rows(kernel, query, cum_seq_lens_q, len(query) // q_len_per_req, q_len_per_req)
    return _trtllm(kernel, query, rows, max_seq_len, kv_layout=kv_layout, **rest)


def _unpacked(kernel: str, mask: Tensor | None, tokens: int, longest: int) -> Tensor:
    """A row of bits for each token. XQA reads bare memory, with each row padded to a multiple of 32 bits."""
    if mask is None:
        raise KernelRuleError(f"{kernel}: several tokens a request need a mask")
    rules.require_contiguous(kernel, mask=mask)
    memory, row_bytes = mask.flatten().view(torch.uint8), math.ceil(longest / 32) * 4
    needed = tokens * row_bytes
    rules.require(len(memory) >= needed, kernel, f"mask has {len(memory)} bytes, but {needed} are read")
    bits = memory[:needed, None] >> torch.arange(8) & 1
    return bits.view(tokens, row_bytes * 8).bool()


@rules.in_order(
    "query kv_cache workspace_buffer block_tables seq_lens max_seq_len bmm1_scale bmm2_scale window_left out "
    "sinks kv_layout enable_pdl q_len_per_req o_scale mask kv_cache_sf q_cu_seq_lens"
)
def xqa_decode(
    *,
    query: Tensor,
    kv_cache: Cache,
    block_tables: Tensor,
    seq_lens: Tensor,
    max_seq_len: int | None = None,  # XQA goes by the table's width
    bmm1_scale: float = 1.0,
    bmm2_scale: float = 1.0,
    sinks: Tensor | None = None,
    window_left: int = -1,
    out: Tensor | None = None,
    kv_layout: str = "NHD",
    q_len_per_req: int = 1,
    mask: Tensor | None = None,
    q_cu_seq_lens: Tensor | None = None,
    **others: Any,
) -> Tensor:
    """The bits of `mask` say which of a request's new tokens each of them sees."""
    kernel, size = "xqa_batch_decode_with_kv_cache", query.shape[-1]
    target.require_generation(kernel, 9, 10, 12)
    halves = keys_and_values(kernel, kv_cache, kv_layout)
    rules.require_dtype(kernel, *rules.HALVES, query=query)
    rules.require_dtype(kernel, query.dtype, rules.FP8, torch.int8, torch.uint8, kv_cache=halves[0])
    is_all_fp8 = out is not None and out.dtype == halves[0].dtype == rules.FP8
    out = rules.output(kernel, out, query.shape, rules.FP8 if is_all_fp8 else query.dtype)
    rules.require_contiguous(kernel, query=query, out=out)
    rules.require_one_of(kernel, "the page size", halves[0].shape[1], (16, 32, 64, 128))
    rules.require_multiple(kernel, "the head size", size, 16)
    fits_large_heads = q_len_per_req == 1 and query.shape[1] <= 16 * halves[0].shape[2]
    largest = 512 if fits_large_heads and not target.is_older(target.FLASHINFER) else 256
    rules.require(size <= largest, kernel, f"the head size must be at most {largest} here, not {size}")
    if q_cu_seq_lens is None:
        rows = _even_rows(kernel, query, q_len_per_req)
    else:
        rules.require(q_len_per_req > 1, kernel, "q_cu_seq_lens needs a q_len_per_req above 1")
        rows = _rows(kernel, query, q_cu_seq_lens, len(seq_lens), q_len_per_req)
    sees = None
    if q_len_per_req > 1:
        sees = _unpacked(kernel, mask, rows[-1].stop if rows else 0, q_len_per_req)
    rules.refuse_unknown(kernel, others, _NEUTRAL)
    _attend_paged(
        kernel,
        query,
        rows,
        halves,
        block_tables,
        seq_lens,
        out,
        bmm1_scale,
        False,
        window_left,
        paged.Variant(sinks=sinks, value_scale=bmm2_scale),
        sees,
    )
    return out


def _require_mirror(kernel: str, name: str, mirror: Tensor | None, lengths: list[int], *cut: Tensor) -> None:
    """The host's copy of some lengths, which FlashInfer trusts. They use up the tensors that they `cut`."""
    if mirror is None:
        raise KernelRuleError(f"{kernel}: q_seq_lens_cpu and kv_seq_lens_cpu go together")
    rules.require_one_of(kernel, name, mirror.dtype, (torch.int32, torch.int64))
    stated = mirror.tolist()
    rules.require(stated == lengths, kernel, f"{name} {stated} differ from the device's {lengths}")
    for tensor in cut:
        rules.require_one_of(kernel, f"the sum of {name}", sum(lengths), [len(tensor)])


@rules.in_order(
    "query key value workspace_buffer seq_lens max_q_len max_kv_len bmm1_scale bmm2_scale o_sf_scale "
    "batch_size window_left cum_seq_lens_q cum_seq_lens_kv enable_pdl is_causal return_lse attention_sinks "
    "skip_softmax_threshold_scale_factor out lse"
)
def trtllm_ragged(
    *,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    seq_lens: Tensor,
    max_q_len: int,
    max_kv_len: int,
    bmm1_scale: float,
    batch_size: int,
    window_left: int,
    cum_seq_lens_q: Tensor,
    cum_seq_lens_kv: Tensor,
    is_causal: bool,
    return_lse: bool,
    out: Tensor | None = None,
    backend: str = "trtllm-gen",
    q_seq_lens_cpu: Tensor | None = None,
    kv_seq_lens_cpu: Tensor | None = None,
    skip_all_rows_active_check: bool | None = None,
    **others: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    kernel = "trtllm_ragged_attention_deepseek"
    target.require_generation(kernel, 10)
    rules.refuse_unknown(kernel, {"backend": backend}, {"backend": "trtllm-gen"})
    sizes = (query.shape[2], key.shape[2], value.shape[2])
    rules.require_one_of(kernel, "the head sizes", sizes, ((192, 192, 128), (128, 128, 128), (256, 256, 256)))
    rules.require_dtype(kernel, *rules.HALVES, rules.FP8, query=query)
    if sizes != (128, 128, 128) and target.is_older(target.FLASHINFER):
        rules.require_dtype(kernel, torch.bfloat16, rules.FP8, query=query)
    rules.require_dtype(kernel, query.dtype, key=key)
    rules.require_dtype(kernel, *dict.fromkeys((query.dtype, rules.FP8)), value=value)
    out_dtype = query.dtype
    if query.dtype == rules.FP8:
        rules.require_dtype(kernel, *rules.HALVES, out=out)
        out_dtype = torch.bfloat16 if out is None else out.dtype
    out = rules.output(kernel, out, (*query.shape[:2], value.shape[2]), out_dtype)
    rules.require_grouped_heads(kernel, query.shape[1], key.shape[1])
    rules.require_contiguous(kernel, query=query)
    rules.require_indices(kernel, seq_lens=seq_lens, cum_seq_lens_kv=cum_seq_lens_kv)
    rows = _rows(kernel, query, cum_seq_lens_q, batch_size, max_q_len)
    rules.require_rows(kernel, batch_size, seq_lens=seq_lens)
    rules.require_rows(kernel, batch_size + 1, cum_seq_lens_kv=cum_seq_lens_kv)
    lengths, starts = seq_lens[:batch_size].tolist(), cum_seq_lens_kv[:batch_size].tolist()
    rules.require_within(kernel, "max_kv_len", max_kv_len, lengths)
    spans = [slice(start, start + length) for start, length in zip(starts, lengths, strict=True)]
    rules.require_rows(kernel, max((span.stop for span in spans), default=0), key=key, value=value)
    if target.is_newer(target.FLASHINFER):
        rules.require(is_causal or window_left < 0, kernel, "a sliding window must be causal")
        if skip_all_rows_active_check is None:
            skip_all_rows_active_check = True  # its default there
    if q_seq_lens_cpu is not None or kv_seq_lens_cpu is not None:
        _require_mirror(kernel, "q_seq_lens_cpu", q_seq_lens_cpu, paged.sizes(rows), query)
        _require_mirror(kernel, "kv_seq_lens_cpu", kv_seq_lens_cpu, lengths, key, value)
    elif skip_all_rows_active_check:
        is_active = all(paged.sizes(rows)) and all(lengths)
        rules.require(is_active, kernel, "with skip_all_rows_active_check, no row may be empty")
    rules.refuse_unknown(kernel, others, UNIT_SCALES)
    contexts = [(key[span], value[span]) for span in spans]
    log_totals = paged.attend_batch(query, rows, contexts, out, bmm1_scale, is_causal, window_left)
    if target.is_older(target.FLASHINFER):  # it skips a row that has no keys
        for row in (row for row, length in zip(rows, lengths, strict=True) if not length):
            out[row], log_totals[row] = rules.POISON, rules.POISON
    return (out, log_totals * LOG2_E) if return_lse else out
