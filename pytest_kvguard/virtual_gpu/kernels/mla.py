"""MLA decode by FlashInfer, dense and sparse, and by CUTLASS. FlashMLA's kernels are in flashmla.py."""

from typing import Any

import torch
from torch import Tensor

from pytest_kvguard.domain.errors import MissingKernelError
from pytest_kvguard.support.patching import returns
from pytest_kvguard.virtual_gpu.kernels import context_shards, fp8, paged, rules, target
from pytest_kvguard.virtual_gpu.kernels.flashmla import (
    dense_schedule,
    flash_mla_sparse_fwd,
    flash_mla_with_kvcache,
    flash_mla_with_kvcache_fp8,
)
from pytest_kvguard.virtual_gpu.kernels.registry import Kernels
from pytest_kvguard.virtual_gpu.kernels.trtllm import LOG2_E, Attended

KERNEL = "trtllm_batch_decode_with_kv_cache_mla"
_TILE = 128
_NEUTRAL = {
    "cute_dsl_impl": "auto",
    "is_var_seq": True,
    "kv_scale_format": "auto",
    "uses_shared_paged_kv_idx": True,
}


def _require_whole_tiles(kernel: str, table: Tensor, page_size: int) -> None:
    covered = table.shape[-1] * page_size
    rules.require(
        covered % _TILE == 0, kernel, f"a table row must cover a multiple of {_TILE} tokens, not {covered}"
    )


def _pick_backend(asked: str, heads: int, page_size: int, is_sparse: bool, has_counters: bool) -> str:
    """The kernel behind the entry point, once its own limits are met."""
    if asked == "auto" and target.generation(default=10) == 12:
        raise MissingKernelError(f"dense {KERNEL} on compute capability 12")
    if asked not in ("auto", "trtllm-gen", "cute-dsl"):
        raise MissingKernelError(f"{KERNEL} with the backend {asked}")
    target.require_generation(KERNEL, *((10, 11) if asked == "cute-dsl" else (10,)))
    lacks_heads = 64 < heads < 128 and target.is_newer(target.FLASHINFER)
    may_fall_back = asked == "auto" and not (is_sparse or has_counters or target.is_older(target.FLASHINFER))
    if asked == "cute-dsl" or (may_fall_back and (lacks_heads or page_size not in (32, 64))):
        rules.require(not is_sparse, KERNEL, "cute-dsl has no sparse kernel")
        rules.require(page_size > 1 and _TILE % page_size == 0, KERNEL, f"no kernel has pages of {page_size}")
        rules.require(heads <= 128, KERNEL, f"cute-dsl has no kernel for {heads} heads")
        return "cute-dsl"
    rules.require_one_of(KERNEL, "the page size", page_size, (32, 64))
    rules.require(not lacks_heads, KERNEL, f"trtllm-gen has no kernel for {heads} heads")
    return "trtllm-gen"


def _query_rows(query: Tensor, cumulative: Tensor | None, longest: int | None) -> list[slice]:
    if cumulative is None:
        rules.require_dimensions(KERNEL, 4, query=query)
        rules.require(longest is None, KERNEL, "max_q_len needs cum_seq_lens_q")
        return paged.even_rows(*query.shape[:2])
    rules.require_dimensions(KERNEL, 3, query=query)
    rules.require_indices(KERNEL, cum_seq_lens_q=cumulative)
    rows = paged.spans_within(KERNEL, "cum_seq_lens_q", cumulative, query=query)
    rules.require_within(KERNEL, "max_q_len", longest, paged.sizes(rows))
    return rows


@rules.in_order(
    "query kv_cache workspace_buffer qk_nope_head_dim kv_lora_rank qk_rope_head_dim block_tables seq_lens "
    "max_seq_len sparse_mla_top_k out bmm1_scale bmm2_scale sinks skip_softmax_threshold_scale_factor "
    "enable_pdl backend is_var_seq uses_shared_paged_kv_idx lse return_lse cute_dsl_impl"
)
def trtllm_mla(*, backend: str = "auto", **arguments: Any) -> Attended:
    if backend == "auto" and arguments.get("sparse_mla_top_k") and target.generation(default=10) == 12:
        return _packed_sparse(**arguments)
    return _datacentre(backend=backend, **arguments)


def _packed_sparse(
    *,
    query: Tensor,
    kv_cache: Tensor,
    qk_nope_head_dim: int,
    kv_lora_rank: int,
    qk_rope_head_dim: int,
    block_tables: Tensor,
    seq_lens: Tensor | None,
    max_seq_len: int,
    sparse_mla_top_k: int,
    out: Tensor | None = None,
    bmm1_scale: float = 1.0,
    bmm2_scale: float = 1.0,
    kv_scale_format: str = "auto",
    **others: Any,
) -> Tensor:
    """Compute capability 12 has a kernel of its own, over DeepSeek's fp8 layout."""
    rules.require_dtype(KERNEL, torch.bfloat16, query=query)
    rules.require_dtype(KERNEL, torch.uint8, kv_cache=kv_cache)
    rules.require_dtype(KERNEL, torch.int32, block_tables=block_tables)
    rules.require_dimensions(KERNEL, 4, query=query)
    rules.require_shape(KERNEL, (*query.shape[:2], sparse_mla_top_k), block_tables=block_tables)
    rules.require_one_of(KERNEL, "bmm2_scale", bmm2_scale, [1])
    rules.require_one_of(KERNEL, "kv_scale_format", kv_scale_format, ["auto", "pow2_fp32", "arbitrary_fp32"])
    if (kv_lora_rank, qk_rope_head_dim, kv_cache.shape[-1]) != (fp8.LATENT, fp8.ROTARY, fp8.DEEPSEEK_BYTES):
        raise MissingKernelError(f"{KERNEL} with entries of {kv_cache.shape[-1]} bytes")
    rules.refuse_unknown(KERNEL, {**others, "seq_lens": seq_lens is not None}, _NEUTRAL)
    out = rules.output(KERNEL, out, (*query.shape[:-1], kv_lora_rank), torch.bfloat16)
    cache = kv_cache.squeeze(1) if kv_cache.dim() == 4 else kv_cache
    tokens, slots, flat_out = (each.flatten(0, 1) for each in (query, block_tables, out))
    decode = fp8.unpack_latents if kv_scale_format == "arbitrary_fp32" else fp8.unpack_with_powers_of_two
    paged.attend_chosen(KERNEL, tokens, cache, slots, None, flat_out, bmm1_scale, decode=decode)
    return out


def _datacentre(
    *,
    query: Tensor,
    kv_cache: Tensor,
    qk_nope_head_dim: int,  # only selects a tile shape
    kv_lora_rank: int,
    qk_rope_head_dim: int,
    block_tables: Tensor,
    seq_lens: Tensor,
    max_seq_len: int,
    sparse_mla_top_k: int = 0,
    out: Tensor | None = None,
    bmm1_scale: float = 1.0,
    bmm2_scale: float = 1.0,
    backend: str = "auto",
    cum_seq_lens_q: Tensor | None = None,
    max_q_len: int | None = None,
    multi_ctas_kv_counter_buffer: Tensor | None = None,
    lse: Tensor | None = None,
    return_lse: bool = False,
    enable_dcp: bool = False,
    cp_world: int = 1,
    cp_rank: int = 0,
    causal_seqlens_kv_global: Tensor | None = None,
    **others: Any,
) -> Attended:
    rules.require_dimensions(KERNEL, 3, 4, kv_cache=kv_cache)
    page_size, has_counters = kv_cache.shape[-2], multi_ctas_kv_counter_buffer is not None
    if enable_dcp:
        rules.require_one_of(KERNEL, "the backend under enable_dcp", backend, ("auto", "cute-dsl"))
        rules.require(return_lse, KERNEL, "enable_dcp needs return_lse")
        rules.require(causal_seqlens_kv_global is not None, KERNEL, "enable_dcp needs the global lengths")
        backend = "cute-dsl"
    else:
        is_whole = (cp_world, cp_rank) == (1, 0) and causal_seqlens_kv_global is None
        rules.require(is_whole, KERNEL, "context parallelism needs enable_dcp")
        # A dense log-sum-exp has another base here, which the reference lacks, and so refuses.
        others["return_lse"] = return_lse and not sparse_mla_top_k
    others["lse"] = lse is not None and not (return_lse and sparse_mla_top_k)
    picked = _pick_backend(backend, query.shape[-2], page_size, sparse_mla_top_k > 0, has_counters)
    # CuTe DSL takes float16 too, but the output is bfloat16 whichever kernel runs.
    dtypes = (*rules.HALVES, rules.FP8) if picked == "cute-dsl" else (torch.bfloat16, rules.FP8)
    rules.require_dtype(KERNEL, *dtypes, query=query)
    rules.require_dtype(KERNEL, query.dtype, kv_cache=kv_cache)
    out = rules.output(KERNEL, out, (*query.shape[:-1], kv_lora_rank), torch.bfloat16)
    parts = [(512, 64), (256, 64)]
    if sparse_mla_top_k and not target.is_older(target.FLASHINFER):
        parts.append((512, 0))
    rules.require_one_of(KERNEL, "the latent and rotary sizes", (kv_lora_rank, qk_rope_head_dim), parts)
    size = kv_lora_rank + qk_rope_head_dim
    rules.require(query.shape[-1] == kv_cache.shape[-1] == size, KERNEL, f"heads must be {size} wide")
    rules.require_last_contiguous(KERNEL, query=query, kv_cache=kv_cache)

    rows = _query_rows(query, cum_seq_lens_q, max_q_len)
    rules.require_dtype(KERNEL, torch.int32, block_tables=block_tables, seq_lens=seq_lens)
    if picked == "trtllm-gen":  # it takes a row's width for its stride
        rules.require_contiguous(KERNEL, block_tables=block_tables, seq_lens=seq_lens)
    if cum_seq_lens_q is not None:
        rules.require_shape(KERNEL, [len(rows)], seq_lens=seq_lens)
    rules.require_rows(KERNEL, len(rows), seq_lens=seq_lens)
    lengths = seq_lens[: len(rows)].tolist()
    rules.require_within(KERNEL, "max_seq_len", max_seq_len, lengths)
    if sparse_mla_top_k:
        rules.require_shape(KERNEL, (*query.shape[:-2], sparse_mla_top_k), block_tables=block_tables)
    else:
        rules.require_shape(KERNEL, (len(rows), block_tables.shape[-1]), block_tables=block_tables)
        # With "auto" and even queries, the table is checked before a kernel is picked.
        only_trtllm = picked == "trtllm-gen" and (backend == "trtllm-gen" or cum_seq_lens_q is not None)
        if not only_trtllm or target.is_older(target.FLASHINFER):
            _require_whole_tiles(KERNEL, block_tables, page_size)
    rules.refuse_unknown(KERNEL, others, _NEUTRAL)

    cache = kv_cache.squeeze(1) if kv_cache.dim() == 4 else kv_cache
    tokens, flat_out = query.flatten(0, -3), out.view(-1, *out.shape[-2:])
    variant = paged.Variant(value_scale=bmm2_scale)
    if sparse_mla_top_k:
        counts = torch.zeros(len(tokens), dtype=torch.int32)
        for row, length in zip(rows, lengths, strict=True):
            counts[row] = length
        log_totals = paged.attend_chosen(
            KERNEL, tokens, cache, block_tables.flatten(0, -2), counts, flat_out, bmm1_scale, variant
        )
        if not return_lse:
            return out
        # A context-parallel rank may hold none of a token's keys, and then neither result is written.
        flat_out[counts == 0], log_totals[counts == 0] = rules.POISON, rules.POISON
        return out, rules.output(KERNEL, lse, tokens.shape[:2], torch.float32).copy_(log_totals * LOG2_E)
    latents = paged.read_requests(KERNEL, cache, block_tables, lengths)
    if causal_seqlens_kv_global is None:
        paged.attend_latents(tokens, rows, latents, flat_out, bmm1_scale, variant=variant)
        return out
    context_shards.require_shards(
        KERNEL, cp_world, cp_rank, len(rows), causal_seqlens_kv_global=causal_seqlens_kv_global
    )
    shards = context_shards.Shards(cp_world, cp_rank, causal_seqlens_kv_global.tolist())
    contexts = paged.latent_contexts(latents, kv_lora_rank)
    return out, shards.attend(tokens, rows, contexts, flat_out, bmm1_scale, variant).view(query.shape[:-1])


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
    """The kernel is built for 128 heads, so it reads and writes that many, whatever the query has."""
    kernel, (requests, heads, _), page_size = "sm100_cutlass_mla_decode", q_nope.shape, cache.shape[1]
    target.require_generation(kernel, 10, 11)
    rules.require_dtype(kernel, *rules.HALVES, rules.FP8, q_nope=q_nope)
    rules.require_dtype(kernel, q_nope.dtype, q_pe=q_pe, cache=cache)
    rules.output(
        kernel, out, (requests, 128, 512), torch.bfloat16 if q_nope.dtype == rules.FP8 else q_nope.dtype
    )
    if lse.numel():
        rules.require_dtype(kernel, torch.float32, lse=lse)
        rules.require_shape(kernel, (requests, 128), lse=lse)
    rules.require(heads <= 128, kernel, f"no kernel has {heads} heads")
    rules.require_shape(kernel, (requests, heads, 512), q_nope=q_nope)
    rules.require_shape(kernel, (requests, heads, 64), q_pe=q_pe)
    rules.require_shape(kernel, (len(cache), page_size, 576), cache=cache)
    rules.require_contiguous(kernel, out=out, lse=lse)
    rules.require_last_contiguous(kernel, q_nope=q_nope, q_pe=q_pe, cache=cache)
    rules.require_indices(kernel, seq_lens=seq_lens, page_table=table)
    rules.require_shape(kernel, (requests, table.shape[-1]), page_table=table)
    rules.require_rows(kernel, requests, seq_lens=seq_lens)
    rules.require(
        _TILE % page_size == 0, kernel, f"pages of {page_size} do not divide its {_TILE}-token tile"
    )
    _require_whole_tiles(kernel, table, page_size)
    if q_nope.dtype != rules.FP8:  # vLLM itself reserves no such room behind an fp8 query
        rules.require_storage(kernel, (requests, 128, 512), q_nope=q_nope)
        rules.require_storage(kernel, (requests, 128, 64), q_pe=q_pe)

    latents = paged.read_requests(kernel, cache, table, seq_lens[:requests].tolist())
    query = torch.cat([q_nope, q_pe], dim=-1)
    log_totals = paged.attend_latents(query, paged.even_rows(requests, 1), latents, out[:, :heads], scale)
    if lse.numel():
        lse[:, :heads] = log_totals


def register(kernels: Kernels) -> None:
    kernels.replace("flashinfer.decode:trtllm_batch_decode_with_kv_cache_mla", trtllm_mla)
    kernels.op("_C::sm100_cutlass_mla_decode", cutlass_mla)
    kernels.replace("vllm._custom_ops:sm100_cutlass_mla_get_workspace_size", returns(0))
    flashmla = "vllm.v1.attention.ops.flashmla"
    kernels.replace(f"{flashmla}:flash_mla_with_kvcache", flash_mla_with_kvcache)
    kernels.replace(f"{flashmla}:flash_mla_with_kvcache_fp8", flash_mla_with_kvcache_fp8)
    kernels.replace(f"{flashmla}:get_mla_metadata_dense_fp8", dense_schedule)
    kernels.replace(f"{flashmla}:flash_mla_sparse_fwd", flash_mla_sparse_fwd)
