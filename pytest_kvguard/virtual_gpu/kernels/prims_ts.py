"""The wrappers of FlashInfer's prims_ts, for Blackwell's decodes. Their plans hold only sizes."""

import copy
from typing import Any

import torch
from torch import Tensor

from pytest_kvguard.domain.errors import MissingKernelError
from pytest_kvguard.support.patching import returns
from pytest_kvguard.virtual_gpu import launches
from pytest_kvguard.virtual_gpu.kernels import fp8, paged, rules, target
from pytest_kvguard.virtual_gpu.kernels.registry import Kernels
from pytest_kvguard.virtual_gpu.kernels.trtllm import Attended, Cache, keys_and_values


class Dense:
    kernel = "BatchDecodePagedTSWrapper"

    def __init__(self, kv_layout: str = "HND") -> None:
        self._layout, self._is_planned = kv_layout, False

    def plan(
        self,
        device: torch.device,
        batch_size: int,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
        max_kv_len: int,
        *,
        max_q_len: int = 1,
        q_dtype: torch.dtype = torch.float16,
        kv_dtype: torch.dtype | None = None,
        out_dtype: torch.dtype | None = None,
        mask_type: str = "dense",
        window_left: int = -1,
        **others: Any,
    ) -> None:
        kernel = f"{self.kernel}.plan"
        target.require_generation(kernel, 10)
        rules.require_one_of(kernel, "the head size", head_dim, (64, 128, 256, 512))
        rules.require_one_of(kernel, "the page size", page_size, (4, 8, 16, 32, 64, 128))
        rules.require_grouped_heads(kernel, num_qo_heads, num_kv_heads)
        rules.require_one_of(kernel, "mask_type", mask_type, ("dense", "causal"))
        rules.require(mask_type == "causal" or window_left < 0, kernel, "a sliding window must be causal")
        rules.require_one_of(kernel, "q_dtype", q_dtype, (*rules.HALVES, rules.FP8))
        rules.refuse_unknown(kernel, others)
        self._query_shape = (batch_size, max_q_len, num_qo_heads, head_dim)
        self._page_shape, self._longest = (page_size, num_kv_heads, head_dim), max_kv_len
        self._dtypes = (q_dtype, kv_dtype or q_dtype, out_dtype or q_dtype)
        self._mask, self._is_planned = (mask_type == "causal", window_left), True

    def run(self, *args: Any, **kwargs: Any) -> Tensor:
        rules.require(self._is_planned, f"{self.kernel}.run", "there is no plan")
        return launches.launch(copy.copy(self)._run, *args, **kwargs)

    def _run(
        self,
        q: Tensor,
        paged_kv_cache: Cache,
        seq_lens_kv: Tensor,
        block_tables: Tensor,
        *,
        softmax_scale: float | None = None,
        output_scale: float | None = None,
        out: Tensor | None = None,
        validate: bool = True,
        **others: Any,
    ) -> Tensor:
        kernel = f"{self.kernel}.run"
        halves = keys_and_values(kernel, paged_kv_cache, self._layout)
        rules.require_dtype(kernel, self._dtypes[0], q=q)
        rules.require_dtype(kernel, self._dtypes[1], paged_kv_cache=halves[0])
        rules.require_shape(kernel, self._query_shape, q=q)
        rules.require_shape(kernel, (len(halves[0]), *self._page_shape), paged_kv_cache=halves[0])
        rules.require_indices(kernel, seq_lens_kv=seq_lens_kv)
        rules.require_shape(kernel, [len(q)], seq_lens_kv=seq_lens_kv)
        rules.require_last_contiguous(kernel, block_tables=block_tables)
        rules.require_within(kernel, "max_kv_len", self._longest, seq_lens_kv.tolist())
        rules.refuse_unknown(kernel, others)
        out = rules.output(kernel, out, q.shape, self._dtypes[2])
        keys, values = (
            paged.read_requests(kernel, each, block_tables, seq_lens_kv.tolist()) for each in halves
        )
        rows, contexts = paged.even_rows(*q.shape[:2]), zip(keys, values, strict=True)
        scale, variant = softmax_scale or q.shape[-1] ** -0.5, paged.Variant(value_scale=output_scale or 1.0)
        paged.attend_batch(
            q.flatten(0, 1), rows, contexts, out.flatten(0, 1), scale, *self._mask, None, variant
        )
        return out


class SparseMla:
    kernel = "BatchSparseMLADecodePagedTSWrapper"

    def __init__(self, workspace_buffer: Tensor | None = None) -> None:
        self._is_planned = False

    def plan(
        self,
        device: torch.device,
        batch_size: int,
        num_qo_heads: int,
        *,
        max_topk: int,
        max_q_len: int = 1,  # vLLM looks for it by name
        packed_query: bool = False,
        q_dtype: torch.dtype = torch.bfloat16,
        qk_rope_head_dim: int = 0,
        return_lse: bool = False,
        **others: Any,
    ) -> None:
        kernel = f"{self.kernel}.plan"
        target.require_generation(kernel, 10)
        rules.require(0 < num_qo_heads <= 128, kernel, f"no kernel has {num_qo_heads} heads")
        rules.require_one_of(kernel, "q_dtype", q_dtype, (torch.bfloat16, rules.FP8))
        rules.require_one_of(kernel, "qk_rope_head_dim", qk_rope_head_dim, (0, 64))
        settings = {**others, "max_q_len": max_q_len, "packed_query": packed_query}
        rules.refuse_unknown(
            kernel, settings, {"kv_cache_format": "native", "max_q_len": 1, "packed_query": True}
        )
        self._requests, self._top_k, self._dtype = batch_size, max_topk, q_dtype
        self._heads, self._size = num_qo_heads, fp8.LATENT + qk_rope_head_dim
        self._returns_lse, self._is_planned = return_lse, True

    def run(self, *args: Any, **kwargs: Any) -> Attended:
        rules.require(self._is_planned, f"{self.kernel}.run", "there is no plan")
        return launches.launch(copy.copy(self)._run, *args, **kwargs)

    def _run(
        self,
        query: Tensor,
        kv_cache: Tensor,
        indices: Tensor,
        lengths: Tensor,
        *,
        qo_indptr: Tensor,
        softmax_scale: float | None = None,
        output_scale: float | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        validate: bool = True,
        **others: Any,
    ) -> Attended:
        kernel, tokens = f"{self.kernel}.run", len(query)
        rules.require_dtype(kernel, self._dtype, query=query, kv_cache=kv_cache)
        rules.require(tokens <= self._requests, kernel, f"planned for {self._requests} tokens, not {tokens}")
        rules.require_shape(kernel, (tokens, self._heads, self._size), query=query)
        rules.require_one_of(kernel, "the cache's head size", kv_cache.shape[-1], [self._size])
        rules.require_dtype(kernel, torch.int32, indices=indices)
        rules.require_indices(kernel, lengths=lengths, qo_indptr=qo_indptr)
        rules.require_shape(kernel, (tokens, self._top_k), indices=indices)
        rules.require_shape(kernel, [tokens], lengths=lengths)
        rules.require_shape(kernel, [self._requests + 1], qo_indptr=qo_indptr)
        rules.require_one_of(kernel, "the end of qo_indptr", int(qo_indptr[-1]), [tokens])
        rules.require_within(kernel, "max_topk", self._top_k, lengths.tolist())
        rules.require_contiguous(kernel, query=query, out=out, lse=lse)
        rules.refuse_unknown(kernel, others)
        if kv_cache.dim() != 2:
            raise MissingKernelError(f"{kernel} with a cache of pages")
        out = rules.output(kernel, out, (tokens, self._heads, fp8.LATENT), torch.bfloat16)
        lse = rules.output(kernel, lse, (tokens, self._heads), torch.float32)
        scale, variant = softmax_scale or self._size**-0.5, paged.Variant(value_scale=output_scale or 1.0)
        lse.copy_(
            paged.attend_chosen(kernel, query, kv_cache[:, None], indices, lengths, out, scale, variant)
        )
        return (out, lse) if self._returns_lse else out


def register(kernels: Kernels) -> None:
    if target.generation(default=10) != 10:  # no other GPU can run them, so none pays for their import
        return
    module = "flashinfer.attention.prims_ts"
    kernels.replace(f"{module}:BatchDecodePagedTSWrapper", Dense)
    kernels.replace(f"{module}:BatchSparseMLADecodePagedTSWrapper", SparseMla)
    kernels.replace(f"{module}:get_prims_ts_sparse_mla_decode_workspace_size", returns(16))
