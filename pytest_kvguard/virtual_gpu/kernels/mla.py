"""MLA decode, dense and sparse: FlashInfer's TRTLLM kernel, CUTLASS and FlashMLA."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from pytest_kvguard.patching import returns
from pytest_kvguard.virtual_gpu.kernels import paged
from pytest_kvguard.virtual_gpu.kernels.registry import Kernels


def _attend_latents(
    query: Tensor, rows: list[slice], latents: Iterable[Tensor], out: Tensor, scale: float
) -> Tensor:
    """One shared key head, whose leading part is also the value."""
    contexts = ((latent[:, None], latent[:, None, : out.shape[-1]]) for latent in latents)
    return paged.attend_batch(query, rows, contexts, out, scale, causal=True)


def _attend_chosen(
    kernel: str, query: Tensor, cache: Tensor, slots: Tensor, out: Tensor, scale: float
) -> Tensor:
    """Each token attends to its own list of slots in a (pages, page size, size) cache; -1 is no slot."""
    page_size = cache.shape[1]
    paged.require(bool((slots < len(cache) * page_size).all()), kernel, "an index lies outside the cache")
    chosen = (row[row >= 0].long() for row in slots)
    latents = (cache[row // page_size, row % page_size] for row in chosen)
    return _attend_latents(query, paged.even_rows(len(query), 1), latents, out, scale)


def _first(slots: Tensor, counts: Tensor | None) -> Tensor:
    return slots if counts is None else slots.masked_fill(torch.arange(slots.shape[1]) >= counts[:, None], -1)


def trtllm_mla(
    query: Tensor,
    kv_cache: Tensor,
    *,
    qk_nope_head_dim: int,  # only selects a tile shape
    kv_lora_rank: int,
    qk_rope_head_dim: int,
    block_tables: Tensor,
    seq_lens: Tensor,
    max_seq_len: int,
    bmm1_scale: float,
    sparse_mla_top_k: int = 0,
    cum_seq_lens_q: Tensor | None = None,
    max_q_len: int | None = None,
    out: Tensor | None = None,
    **others: Any,
) -> Tensor:
    kernel, cache, lengths = "trtllm_batch_decode_with_kv_cache_mla", kv_cache.squeeze(1), seq_lens.tolist()
    paged.refuse_unknown(kernel, others, {"bmm2_scale": 1})
    page_size, size = cache.shape[1], kv_lora_rank + qk_rope_head_dim
    paged.require(page_size in (32, 64), kernel, f"pages hold 32 or 64 tokens, not {page_size}")
    paged.require(query.shape[-1] == cache.shape[-1] == size, kernel, f"heads must be {size} wide")
    paged.require_within(kernel, "max_seq_len", max_seq_len, lengths)
    out = query.new_zeros(*query.shape[:-1], kv_lora_rank) if out is None else out
    tokens, flat_out = query.flatten(0, -3), out.view(-1, *out.shape[-2:])
    if sparse_mla_top_k:
        shape = (*query.shape[:2], sparse_mla_top_k)
        paged.require(block_tables.shape == shape, kernel, f"the sparse table must have the shape {shape}")
        slots = _first(block_tables.flatten(0, 1), seq_lens.repeat_interleave(query.shape[1]))
        _attend_chosen(kernel, tokens, cache, slots, flat_out, bmm1_scale)
        return out
    covered = block_tables.shape[1] * page_size
    paged.require(
        covered % 128 == 0, kernel, f"a table row must cover a multiple of 128 tokens, not {covered}"
    )
    rows = paged.even_rows(*query.shape[:2]) if cum_seq_lens_q is None else paged.spans(cum_seq_lens_q)
    paged.require_within(kernel, "max_q_len", max_q_len, (row.stop - row.start for row in rows))
    _attend_latents(
        tokens, rows, paged.read_requests(kernel, cache, block_tables, lengths), flat_out, bmm1_scale
    )
    return out


def cutlass_mla(
    out: Tensor,
    lse: Tensor,
    q_nope: Tensor,
    q_pe: Tensor,
    cache: Tensor,
    seq_lens: Tensor,
    table: Tensor,
    _workspace: Tensor,
    scale: float,
    _splits: int,
) -> None:
    kernel, heads = "sm100_cutlass_mla_decode", q_nope.shape[1]
    covered = table.shape[1] * cache.shape[1]
    paged.require(
        128 % cache.shape[1] == 0, kernel, f"pages of {cache.shape[1]} do not divide its 128-token tile"
    )
    paged.require(
        covered % 128 == 0, kernel, f"a table row must cover a multiple of 128 tokens, not {covered}"
    )
    latents = paged.read_requests(kernel, cache, table, seq_lens.tolist())
    query = torch.cat([q_nope, q_pe], dim=-1)
    log_totals = _attend_latents(query, paged.even_rows(len(query), 1), latents, out[:, :heads], scale)
    if lse.numel():
        lse[:, :heads] = log_totals


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    head_dim_v: int,
    tile_scheduler_metadata: Any,
    *,
    softmax_scale: float,
    causal: bool = False,
    **others: Any,
) -> tuple[Tensor, Tensor]:
    kernel = "flash_mla_with_kvcache"
    paged.refuse_unknown(kernel, {"causal": causal, **others}, {"causal": True})
    paged.require(k_cache.shape[1] == 64, kernel, f"pages hold 64 tokens, not {k_cache.shape[1]}")
    out = q.new_zeros(*q.shape[:-1], head_dim_v)
    latents = paged.read_requests(kernel, k_cache.squeeze(2), block_table, cache_seqlens.tolist())
    rows = paged.even_rows(*q.shape[:2])
    log_totals = _attend_latents(q.flatten(0, 1), rows, latents, out.flatten(0, 1), softmax_scale)
    return out, log_totals.unflatten(0, q.shape[:2]).transpose(1, 2)


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    *,
    topk_length: Tensor | None = None,
    out: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None, Tensor]:
    kernel = "flash_mla_sparse_fwd"
    paged.refuse_unknown(kernel, others)
    paged.require(q.dtype == kv.dtype == torch.bfloat16, kernel, "it takes bfloat16 only")
    paged.require(q.shape[1] in (8, 16, 32, 64, 128), kernel, f"no kernel has {q.shape[1]} heads")
    out = q.new_zeros(*q.shape[:2], d_v) if out is None else out
    slots = _first(indices[:, 0], topk_length)
    slots = slots.masked_fill(slots >= len(kv), -1)  # documented as another way to mark no slot
    return out, None, _attend_chosen(kernel, q, kv, slots, out, sm_scale)


def register(kernels: Kernels) -> None:
    kernels.replace("flashinfer.decode:trtllm_batch_decode_with_kv_cache_mla", trtllm_mla)
    kernels.op("_C::sm100_cutlass_mla_decode", cutlass_mla)
    kernels.replace("vllm._custom_ops:sm100_cutlass_mla_get_workspace_size", returns(0))
    kernels.replace("vllm.v1.attention.ops.flashmla:flash_mla_with_kvcache", flash_mla_with_kvcache)
    kernels.replace("vllm.v1.attention.ops.flashmla:flash_mla_sparse_fwd", flash_mla_sparse_fwd)
