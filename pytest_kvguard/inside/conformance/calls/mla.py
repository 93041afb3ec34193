"""MLA decode, dense and sparse."""

from typing import Any

import torch

from pytest_kvguard.inside.conformance.lab import (
    FP8,
    LENGTHS,
    Lab,
    Lengths,
    Outputs,
    attended,
    close,
    ints,
    softmax_scale,
    starts,
    totals,
    unwritten,
)
from pytest_kvguard.virtual_gpu.kernels.releases import is_current_release

_LATENT, _ROTARY, _SIZE = 512, 64, 576
_SCALE = softmax_scale(_SIZE)
_REQUESTS = len(LENGTHS)
_FLASHMLA = "vllm.v1.attention.ops.flashmla"


def trtllm(
    lab: Lab,
    dtype: str = "bfloat16",
    page: int = 32,
    heads: int = 16,
    each: int = 1,
    queries: Lengths | None = None,
    top_k: int = 0,
    columns: int | None = None,
    extra_rows: int = 0,
    backend: str = "auto",
    out_dtype: str | None = None,
) -> Outputs:
    pages = lab.pages(page)
    rows = (sum(queries),) if queries else (_REQUESTS, each)
    arguments: dict[str, Any] = {
        "block_tables": pages.table(extra_rows=extra_rows, columns=columns),
        "max_seq_len": max(LENGTHS),
    }
    if queries:
        arguments |= {"cum_seq_lens_q": starts(queries), "max_q_len": max(queries)}
    if top_k:
        chosen = pages.slot_lists(columns or top_k)[:, None]
        arguments = {"block_tables": chosen, "max_seq_len": top_k, "sparse_mla_top_k": top_k}
    if out_dtype:
        arguments["out"] = unwritten(*rows, heads, _LATENT, dtype=out_dtype)
    out = lab.call(
        "flashinfer.decode:trtllm_batch_decode_with_kv_cache_mla",
        query=lab.normal(*rows, heads, _SIZE, dtype=dtype),
        kv_cache=pages.cache(_SIZE, dtype=dtype)[:, None],
        workspace_buffer=lab.workspace(torch.int8 if is_current_release() else torch.uint8),
        qk_nope_head_dim=128,
        kv_lora_rank=_LATENT,
        qk_rope_head_dim=_ROTARY,
        seq_lens=ints(LENGTHS),
        bmm1_scale=_SCALE,
        bmm2_scale=0.25 if dtype == FP8 else 1.0,
        backend=backend,
        **arguments,
    )
    return {"out": attended(out, dtype)}


def trtllm_share(lab: Lab, rank: int, return_lse: bool = True) -> Outputs:
    """One of two context-parallel ranks, with drafts."""
    pages, dtype = lab.pages(32), "bfloat16"
    out, lse = lab.call(
        "flashinfer.decode:trtllm_batch_decode_with_kv_cache_mla",
        query=lab.normal(_REQUESTS, 3, 32, _SIZE, dtype=dtype),
        kv_cache=pages.cache(_SIZE, dtype=dtype)[:, None],
        workspace_buffer=lab.workspace(torch.int8),
        qk_nope_head_dim=128,
        kv_lora_rank=_LATENT,
        qk_rope_head_dim=_ROTARY,
        block_tables=pages.table(),
        seq_lens=ints(LENGTHS),
        max_seq_len=max(LENGTHS),
        bmm1_scale=_SCALE,
        backend="cute-dsl",
        return_lse=return_lse,
        enable_dcp=True,
        cp_world=2,
        cp_rank=rank,
        causal_seqlens_kv_global=totals(rank),
    )
    return {"out": close(out), "lse": close(lse.view(-1, lse.shape[-1]))}


def cutlass(lab: Lab, dtype: str = "bfloat16", page: int = 128) -> Outputs:
    pages, heads, padded_heads = lab.pages(page), 16, 128
    out = unwritten(_REQUESTS, padded_heads, _LATENT, dtype="bfloat16" if dtype == FP8 else dtype)
    lse = unwritten(_REQUESTS, padded_heads, dtype="float32")
    processors = torch.cuda.get_device_properties(0).multi_processor_count
    needed = lab.call("vllm._custom_ops:sm100_cutlass_mla_get_workspace_size", 512, _REQUESTS, processors, -1)
    lab.call(
        "vllm._custom_ops:sm100_cutlass_mla_decode",
        out,
        lse,
        # The kernel reads 128 heads, however many the query has.
        lab.normal(_REQUESTS, padded_heads, _LATENT, dtype=dtype)[:, :heads],
        lab.normal(_REQUESTS, padded_heads, _ROTARY, dtype=dtype)[:, :heads],
        pages.cache(_SIZE, dtype=dtype),
        ints(LENGTHS),
        pages.table(),
        torch.empty(max(needed, 128 << 20), dtype=torch.uint8, device="cuda"),
        _SCALE,
        -1,  # it chooses the number of splits
    )
    return {"out": attended(out[:, :heads], dtype), "lse": close(lse[:, :heads])}


def flash_mla(
    lab: Lab,
    dtype: str = "bfloat16",
    page: int = 64,
    each: int = 1,
    scheduled_for: Lengths | None = None,
    table_dtype: str = "int32",
    extra_rows: int = 0,
) -> Outputs:
    """The schedule is filled in by the first call that it is passed to."""
    pages, heads = lab.pages(page), 16
    query, cache = lab.normal(_REQUESTS, each, heads, _SIZE, dtype=dtype), pages.cache(1, _SIZE, dtype=dtype)
    schedule, _ = lab.call(f"{_FLASHMLA}:get_mla_metadata", ints(scheduled_for or LENGTHS), each * heads, 1)

    def attend(lengths: Lengths, query: torch.Tensor) -> Any:
        return lab.call(
            f"{_FLASHMLA}:flash_mla_with_kvcache",
            q=query,
            k_cache=cache,
            block_table=pages.table(table_dtype, extra_rows),
            cache_seqlens=ints(lengths),
            head_dim_v=_LATENT,
            tile_scheduler_metadata=schedule,
            softmax_scale=_SCALE,
            causal=True,
            is_fp8_kvcache=False,
        )

    if scheduled_for:
        attend(scheduled_for, -query)
    out, lse = attend(LENGTHS, query)
    return {"out": close(out), "lse": close(lse)}


def flash_mla_fp8(lab: Lab, dtype: str = FP8, page: int = 64) -> Outputs:
    pages, heads = lab.pages(page), 16
    schedule, splits = lab.call(f"{_FLASHMLA}:get_mla_metadata_dense_fp8", ints(LENGTHS), heads, 1)
    out, _ = lab.call(
        f"{_FLASHMLA}:flash_mla_with_kvcache_fp8",
        q=lab.normal(_REQUESTS, 1, heads, _SIZE, dtype=dtype),
        k_cache=pages.cache(1, _SIZE, dtype=FP8),
        block_table=pages.table(),
        cache_seqlens=ints(LENGTHS),
        head_dim_v=_LATENT,
        tile_scheduler_metadata=schedule,
        num_splits=splits,
        softmax_scale=_SCALE,
        causal=True,
        descale_q=ints([0.5], "float32"),
        descale_k=ints([1.5], "float32"),
    )
    return {"out": attended(out, FP8)}


def flash_mla_packed(lab: Lab, heads: int = 64) -> Outputs:
    """Sparse decode over DeepSeek's fp8 layout. Its table and lengths are only placeholders."""
    pages = lab.pages(64)
    out, _ = lab.call(
        f"{_FLASHMLA}:flash_mla_with_kvcache",
        q=lab.normal(_REQUESTS, 1, heads, _SIZE, dtype="bfloat16"),
        k_cache=pages.packed_latents()[:, :, None],
        block_table=ints([[0]] * _REQUESTS),
        head_dim_v=_LATENT,
        cache_seqlens=ints([256] * _REQUESTS),
        tile_scheduler_metadata=lab.call(f"{_FLASHMLA}:get_mla_metadata")[0],
        is_fp8_kvcache=True,
        indices=pages.slot_lists(256)[:, None],
        softmax_scale=_SCALE,
    )
    return {"out": close(out)}


def flash_mla_sparse(
    lab: Lab, dtype: str = "bfloat16", heads: int = 64, top_k: int = 256, has_lengths: bool = False
) -> Outputs:
    pages = lab.pages(64)
    chosen, lengths = pages.slot_lists(top_k), {}
    if has_lengths:  # past its length, a list may name any slot
        chosen, lengths = chosen.clamp(min=0), {"topk_length": ints(LENGTHS)}
    out, _, lse = lab.call(
        f"{_FLASHMLA}:flash_mla_sparse_fwd",
        lab.normal(_REQUESTS, heads, _SIZE, dtype=dtype),
        pages.cache(1, _SIZE, dtype=dtype).flatten(0, 1),
        chosen[:, None],
        _SCALE,
        **lengths,
    )
    if not is_current_release():  # older releases never read the log-sum-exp
        return {"out": close(out)}
    return {"out": close(out), "lse": close(lse)}
