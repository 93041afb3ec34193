"""FlashAttention 2, 3 and 4."""

import pkgutil
from typing import Any

from pytest_kvguard.inside.conformance.lab import (
    DECODES,
    FP8,
    LENGTHS,
    PREFILLS,
    Lab,
    Lengths,
    Outputs,
    Pages,
    attended,
    close,
    ints,
    softmax_scale,
    starts,
    torch_dtype,
    totals,
    unwritten,
)

_INTERFACE = "vllm.vllm_flash_attn.flash_attn_interface"
_KERNEL = f"{_INTERFACE}:flash_attn_varlen_func"


def _schedule(lab: Lab, pages: Pages, queries: Lengths, max_query: int, **sizes: Any) -> Any:
    return lab.call(
        f"{_INTERFACE}:get_scheduler_metadata",
        batch_size=len(queries),
        max_seqlen_q=max_query,
        max_seqlen_k=max(pages.lengths),
        cache_seqlens=ints(pages.lengths),
        cu_seqlens_q=starts(queries),
        page_size=pages.size,
        causal=True,
        num_splits=0,
        **sizes,
    )


def paged(
    lab: Lab,
    version: int,
    dtype: str = "bfloat16",
    cache_dtype: str | None = None,
    out_dtype: str | None = None,
    page: int = 16,
    kv_heads: int = 2,
    queries: Lengths = PREFILLS,
    lengths: Lengths = LENGTHS,
    window: tuple[int, int] = (-1, -1),
    causal: bool = True,
    scheduled_for: Lengths | None = None,
    rescheduled_longest: int | None = None,
    max_query: int | None = None,
    table_dtype: str = "int32",
    extra_rows: int = 0,
    cap: float = 0,
    has_sinks: bool = False,
) -> Outputs:
    pages, heads, size = lab.pages(page, lengths), 8, 64
    keys, values = pages.cache(kv_heads, 2 * size, dtype=cache_dtype or dtype).chunk(2, dim=-1)
    schedule = None
    if scheduled_for:
        sizes = {"num_heads_q": heads, "num_heads_kv": kv_heads, "headdim": size}
        settings: dict[str, Any] = {**sizes, "qkv_dtype": torch_dtype(dtype), "window_size": window}
        schedule = _schedule(lab, pages, scheduled_for, max_query or max(queries), **settings)
        if rescheduled_longest:  # as vLLM refills the buffer that a graph reads
            later = _schedule(lab, pages, scheduled_for, rescheduled_longest, **settings)
            schedule.zero_()[: len(later)] = later
    out = unwritten(sum(queries), heads, size, dtype=out_dtype or dtype)
    more = {"s_aux": lab.normal(heads, dtype=dtype) + 3} if has_sinks else {}
    if dtype == FP8:
        scales = {"q_descale": 0.5, "k_descale": 1.5, "v_descale": 0.25}
        more |= {name: ints([[each] * kv_heads] * len(lengths), "float32") for name, each in scales.items()}
    lab.call(
        _KERNEL,
        q=lab.normal(sum(queries), heads, size, dtype=dtype),
        k=keys,
        v=values,
        out=out,
        cu_seqlens_q=starts(queries),
        max_seqlen_q=max_query or max(queries),
        seqused_k=ints(lengths),
        max_seqlen_k=max(lengths),
        softmax_scale=softmax_scale(size),
        causal=causal,
        window_size=list(window),
        block_table=pages.table(table_dtype, extra_rows),
        scheduler_metadata=schedule,
        fa_version=version,
        softcap=cap,
        **more,
    )
    return {"out": attended(out, dtype)}


def ragged(lab: Lab, version: int, causal: bool) -> Outputs:
    """MLA's prefill: new tokens among themselves, or against a chunk of their context."""
    pages, heads, dtype = lab.pages(16), 16, "bfloat16"
    queries = LENGTHS if causal else PREFILLS
    value_size = 192 if version == 2 else 128  # vLLM pads the values for version 2
    out, lse = lab.call(
        _KERNEL,
        q=lab.normal(sum(queries), heads, 192, dtype=dtype),
        k=pages.ragged(heads, 192, dtype=dtype),
        v=pages.ragged(heads, value_size, dtype=dtype),
        cu_seqlens_q=starts(queries),
        cu_seqlens_k=starts(LENGTHS),
        max_seqlen_q=max(queries),
        max_seqlen_k=max(LENGTHS),
        softmax_scale=softmax_scale(192),
        causal=causal,
        return_softmax_lse=True,
        fa_version=version,
    )
    return {"out": close(out), "lse": close(lse)}


def masked(lab: Lab, first_key: int | None = None) -> Outputs:
    """A sparse prefill. With `first_key`, the keys are a later chunk of those that the mask is for."""
    pages, heads, dtype, words = lab.pages(16), 16, "bfloat16", 12
    rows = [[-1 - (1 << (row + word) % 31) for word in range(words)] for row in range(256)]
    rows[0][-1] = first_key or 0
    name = "dense_mask_mod" if first_key is None else "offset_dense_mask_mod"
    out = lab.call(
        _KERNEL,
        q=lab.normal(sum(PREFILLS), heads, 192, dtype=dtype),
        k=pages.ragged(heads, 192, dtype=dtype),
        v=pages.ragged(heads, 128, dtype=dtype),
        cu_seqlens_q=starts(PREFILLS),
        cu_seqlens_k=starts(LENGTHS),
        max_seqlen_q=max(PREFILLS),
        max_seqlen_k=max(LENGTHS),
        softmax_scale=softmax_scale(192),
        fa_version=4,
        mask_mod=pkgutil.resolve_name(f"vllm.model_executor.layers.attention.sparse_mla_mask:{name}"),
        aux_tensors=[ints([rows] * len(LENGTHS))],
        aux_tensor_leading_dims=[2],
    )
    return {"out": close(out)}


def mla(
    lab: Lab,
    dtype: str = "bfloat16",
    queries: Lengths = DECODES,
    rank: int | None = None,
    has_totals: bool = True,
) -> Outputs:
    """With a `rank`, the cache is that one's share of two."""
    shares: dict[str, Any] = {}
    if rank is not None:
        shares = {
            "cp_world_size": 2,
            "cp_rank": rank,
            "cp_tot_seqused_k": totals(rank) if has_totals else None,
        }
    pages, heads = lab.pages(16), 16
    cache = pages.cache(1, 576, dtype=dtype)
    sizes = {"num_heads_q": heads, "num_heads_kv": 1, "headdim": 64, "headdim_v": 512}
    out, lse = lab.call(
        _KERNEL,
        q=lab.normal(sum(queries), heads, 64, dtype=dtype),
        k=cache[..., 512:],
        v=cache[..., :512],
        q_v=lab.normal(sum(queries), heads, 512, dtype=dtype),
        max_seqlen_q=max(queries),
        cu_seqlens_q=starts(queries),
        max_seqlen_k=max(LENGTHS),
        seqused_k=ints(LENGTHS),
        block_table=pages.table(),
        softmax_scale=softmax_scale(576),
        causal=True,
        fa_version=3,
        scheduler_metadata=_schedule(lab, pages, queries, max(queries), qkv_dtype=cache.dtype, **sizes),
        return_softmax_lse=True,
        **shares,
    )
    return {"out": close(out), "lse": close(lse)}


def sparse_mla(lab: Lab, version: int) -> Outputs:
    """Version 3 takes each token's chosen slots as a table of one-token pages; version 4 as a list."""
    pages, heads, dtype, tokens = lab.pages(64), 16, "bfloat16", len(LENGTHS)
    rows, chosen = pages.cache(1, 576, dtype=dtype).flatten(0, 1), pages.slot_lists(256)
    addressing: dict[str, Any]
    if version == 3:
        rows = rows[:, None]
        addressing = {"max_seqlen_k": 256, "seqused_k": ints(LENGTHS), "block_table": chosen, "causal": True}
    else:
        addressing = {
            "max_seqlen_k": len(rows),
            "cu_seqlens_k": ints([0] * (tokens + 1)),
            "seqused_k": ints([len(rows)] * tokens),
            "gather_kv_indices": chosen,
            "gather_kv_valid_length": ints(LENGTHS),
            "causal": False,
        }
    out = lab.call(
        _KERNEL,
        q=lab.normal(tokens, heads, 64, dtype=dtype),
        k=rows[..., 512:],
        v=rows[..., :512],
        q_v=lab.normal(tokens, heads, 512, dtype=dtype),
        max_seqlen_q=1,
        cu_seqlens_q=starts(DECODES),
        softmax_scale=softmax_scale(576),
        fa_version=version,
        **addressing,
    )
    return {"out": close(out)}
