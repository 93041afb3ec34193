"""FlashInfer's dense kernels: the TRTLLM entry points, and the wrappers that plan and then run."""

import math
from typing import Any

import torch
from torch import Tensor

from pytest_kvguard.patching import returns
from pytest_kvguard.virtual_gpu.kernels import paged
from pytest_kvguard.virtual_gpu.kernels.registry import Kernels

Cache = Tensor | tuple[Tensor, Tensor]
_UNIT_SCALES = {"q_scale": 1, "k_scale": 1, "v_scale": 1, "o_sf_scale": 1, "bmm2_scale": 1}
_DTYPE_HINTS = ("q_data_type", "kv_data_type", "o_data_type", "data_type")
_LOG2_E = math.log2(math.e)  # FlashInfer gives its log-sum-exp in base 2


def _keys_and_values(cache: Cache, layout: str) -> list[Tensor]:
    """Both as (pages, page size, heads, size)."""
    halves = cache.unbind(1) if isinstance(cache, Tensor) else cache
    return [half.transpose(1, 2) if layout == "HND" else half for half in halves]


def _trtllm(
    kernel: str,
    query: Tensor,
    rows: list[slice],
    longest: int,
    *,
    kv_cache: Cache,
    block_tables: Tensor,
    seq_lens: Tensor,
    bmm1_scale: float,
    window_left: int = -1,
    kv_layout: str = "HND",
    causal: bool = True,
    out: Tensor | None = None,
    **others: Any,
) -> Tensor:
    paged.refuse_unknown(kernel, others, _UNIT_SCALES)
    halves, lengths = _keys_and_values(kv_cache, kv_layout), seq_lens.tolist()
    page_size = halves[0].shape[1]
    paged.require(
        page_size >= 16 and page_size.bit_count() == 1, kernel, f"no kernel has pages of {page_size}"
    )
    paged.require_within(kernel, "the longest context", longest, lengths)
    keys, values = (paged.read_requests(kernel, half, block_tables, lengths) for half in halves)
    out = torch.zeros_like(query) if out is None else out
    paged.attend_batch(query, rows, zip(keys, values, strict=True), out, bmm1_scale, causal, window_left)
    return out


def trtllm_context(
    query: Tensor,
    *,
    max_q_len: int,
    max_kv_len: int,
    batch_size: int,
    cum_seq_lens_q: Tensor,
    cum_seq_lens_kv: Tensor,  # the paged kernel goes by seq_lens
    **rest: Any,
) -> Tensor:
    kernel, rows = "trtllm_batch_context_with_kv_cache", paged.spans(cum_seq_lens_q)
    paged.require(batch_size == len(rows), kernel, f"batch_size is {batch_size} for {len(rows)} requests")
    paged.require_within(kernel, "max_q_len", max_q_len, cum_seq_lens_q.diff().tolist())
    return _trtllm(kernel, query, rows, max_kv_len, **rest)


def trtllm_decode(
    query: Tensor,
    *,
    max_seq_len: int,
    q_len_per_req: int | None = 1,
    max_q_len: int | None = None,
    cum_seq_lens_q: Tensor | None = None,
    q_cu_seq_lens: Tensor | None = None,
    mask: Tensor | None = None,
    **rest: Any,
) -> Tensor:
    """Also XQA, whose bit mask says which of a request's new tokens each of them sees."""
    kernel = "trtllm_batch_decode_with_kv_cache"
    starts = q_cu_seq_lens if cum_seq_lens_q is None else cum_seq_lens_q
    rows = (
        paged.even_rows(len(rest["seq_lens"]), q_len_per_req or 1) if starts is None else paged.spans(starts)
    )
    paged.require_within(kernel, "max_q_len", max_q_len, (row.stop - row.start for row in rows))
    if mask is not None:
        bits = mask.flatten(0, -2)[:, 0].int()
        paged.refuse_unknown(kernel, {"mask": bits & (bits + 1)})  # a causal row is all ones from bit 0
    return _trtllm(kernel, query, rows, max_seq_len, **rest)


def trtllm_ragged(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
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
    **others: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    kernel, lengths = "trtllm_ragged_attention_deepseek", seq_lens.tolist()
    paged.refuse_unknown(kernel, others, _UNIT_SCALES)
    paged.require(
        batch_size == len(lengths), kernel, f"batch_size is {batch_size} for {len(lengths)} requests"
    )
    paged.require_within(kernel, "max_q_len", max_q_len, cum_seq_lens_q.diff().tolist())
    paged.require_within(kernel, "max_kv_len", max_kv_len, lengths)
    contexts = [
        (key[span.start :][:length], value[span.start :][:length])
        for span, length in zip(paged.spans(cum_seq_lens_kv), lengths, strict=True)
    ]
    out = query.new_zeros(*query.shape[:2], value.shape[-1]) if out is None else out
    rows = paged.spans(cum_seq_lens_q)
    log_totals = paged.attend_batch(query, rows, contexts, out, bmm1_scale, is_causal, window_left)
    return (out, log_totals * _LOG2_E) if return_lse else out


class _Wrapper:
    """A plan keeps copies of its indices, as the real one does, so a stale plan stays stale."""

    is_cuda_graph_enabled = False

    def __init__(self, _workspace: Tensor, kv_layout: str = "NHD", **_buffers: Any) -> None:
        self._layout = kv_layout

    def _plan(
        self,
        rows: list[slice],
        *,
        num_qo_heads: int,
        num_kv_heads: int,
        sm_scale: float,
        causal: bool = False,
        window_left: int = -1,
        **others: Any,
    ) -> None:
        for hint in (*_DTYPE_HINTS, "head_dim", "head_dim_qk", "head_dim_vo"):
            others.pop(hint, None)
        paged.refuse_unknown(f"{type(self).__name__}.plan", others, {"pos_encoding_mode": "NONE"})
        self._rows, self._heads = rows, (num_qo_heads, num_kv_heads)
        # vLLM checks these against its own settings.
        self._sm_scale, self._causal, self._window_left, self._logits_soft_cap = (
            sm_scale,
            causal,
            window_left,
            0.0,
        )

    def _run(
        self,
        q: Tensor,
        contexts: list[tuple[Tensor, Tensor]],
        out: Tensor | None = None,
        return_lse: bool = False,
        **others: Any,
    ) -> Tensor | tuple[Tensor, Tensor]:
        kernel = f"{type(self).__name__}.run"
        paged.refuse_unknown(kernel, others, _UNIT_SCALES)
        heads = (q.shape[1], contexts[0][0].shape[1])
        paged.require(heads == self._heads, kernel, f"planned for heads {self._heads}, but run with {heads}")
        out = q.new_zeros(*q.shape[:2], contexts[0][1].shape[-1]) if out is None else out
        log_totals = paged.attend_batch(
            q, self._rows, contexts, out, self._sm_scale, self._causal, self._window_left
        )
        return (out, log_totals * _LOG2_E) if return_lse else out


class RaggedPrefill(_Wrapper):
    def plan(self, qo_indptr: Tensor, kv_indptr: Tensor, **settings: Any) -> None:
        self._spans = paged.spans(kv_indptr)
        self._plan(paged.spans(qo_indptr), **settings)

    def run(self, q: Tensor, k: Tensor, v: Tensor, **rest: Any) -> Tensor | tuple[Tensor, Tensor]:
        return self._run(q, [(k[span], v[span]) for span in self._spans], **rest)


class PagedPrefill(_Wrapper):
    def plan(
        self,
        qo_indptr: Tensor,
        paged_kv_indptr: Tensor,
        paged_kv_indices: Tensor,
        paged_kv_last_page_len: Tensor,
        *,
        page_size: int,
        seq_lens: Tensor | None = None,
        **settings: Any,
    ) -> None:
        self._page_size = page_size
        self._pages = [paged_kv_indices[span].clone() for span in paged.spans(paged_kv_indptr)]
        self._lengths = (
            (paged_kv_indptr.diff() - 1).clamp(min=0) * page_size + paged_kv_last_page_len
        ).tolist()
        agree = seq_lens is None or seq_lens.tolist() == self._lengths
        paged.require(
            agree, "FlashInfer's plan", f"seq_lens {seq_lens} differ from the pages' {self._lengths}"
        )
        self._plan(paged.spans(qo_indptr), **settings)

    def run(self, q: Tensor, cache: Cache, **rest: Any) -> Tensor | tuple[Tensor, Tensor]:
        kernel = "FlashInfer's paged run"
        keys, values = _keys_and_values(cache, self._layout)
        paged.require(
            keys.shape[1] == self._page_size,
            kernel,
            f"planned for pages of {self._page_size}, but the cache has pages of {keys.shape[1]}",
        )
        contexts = [
            (paged.read_pages(kernel, keys, pages, length), paged.read_pages(kernel, values, pages, length))
            for pages, length in zip(self._pages, self._lengths, strict=True)
        ]
        return self._run(q, contexts, **rest)


class PagedDecode(PagedPrefill):
    def plan(  # type: ignore[override]
        self,
        indptr: Tensor,
        indices: Tensor,
        last_page_len: Tensor,
        *,
        q_len_per_req: int = 1,
        **settings: Any,
    ) -> None:
        starts = torch.arange(len(indptr)) * q_len_per_req
        super().plan(starts, indptr, indices, last_page_len, causal=True, **settings)


def register(kernels: Kernels) -> None:
    kernels.replace("flashinfer.prefill:trtllm_batch_context_with_kv_cache", trtllm_context)
    kernels.replace("flashinfer.prefill:trtllm_ragged_attention_deepseek", trtllm_ragged)
    kernels.replace("flashinfer.decode:trtllm_batch_decode_with_kv_cache", trtllm_decode)
    kernels.replace("vllm.utils.flashinfer:flashinfer_xqa_batch_decode_with_kv_cache", trtllm_decode)
    kernels.replace("flashinfer:BatchPrefillWithRaggedKVCacheWrapper", RaggedPrefill)
    kernels.replace("flashinfer:BatchPrefillWithPagedKVCacheWrapper", PagedPrefill)
    kernels.replace("flashinfer:BatchDecodeWithPagedKVCacheWrapper", PagedDecode)
    kernels.replace("flashinfer.utils:get_device_sm_count", returns(132))
