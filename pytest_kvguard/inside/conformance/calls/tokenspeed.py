"""TokenSpeed's MLA kernels."""

from typing import Any

import torch

from pytest_kvguard.inside.conformance.lab import (
    FP8,
    LENGTHS,
    PREFILLS,
    Lab,
    Outputs,
    attended,
    close,
    ints,
    softmax_scale,
    starts,
    totals,
)

_HEADS = 16


def decode(
    lab: Lab,
    dtype: str = FP8,
    page: int = 32,
    each: int = 1,
    rank: int | None = None,
    has_totals: bool = True,
) -> Outputs:
    """With a `rank`, the cache is that one's share of two."""
    pages = lab.pages(page)
    shares: dict[str, Any] = {}
    if rank is not None:
        shares = {"cp_world": 2, "cp_rank": rank, "causal_seqs": totals(rank) if has_totals else None}
    out, lse = lab.call(
        "tokenspeed_mla:tokenspeed_mla_decode",
        query=lab.normal(len(LENGTHS), each, _HEADS, 576, dtype=dtype),
        kv_cache=pages.cache(576, dtype=dtype),
        workspace_buffer=lab.workspace(torch.int8),
        kv_lora_rank=512,
        qk_rope_head_dim=64,
        block_tables=pages.table(),
        seq_lens=ints(LENGTHS),
        max_seq_len=max(LENGTHS),
        softmax_scale=softmax_scale(576),
        output_scale=0.25,
        return_lse=True,
        **shares,
    )
    return {"out": attended(out, dtype), "lse": close(lse)}


def prefill(lab: Lab, causal: bool) -> Outputs:
    pages, dtype, queries = lab.pages(16), "bfloat16", LENGTHS if causal else PREFILLS
    out, lse = lab.call(
        "tokenspeed_mla:tokenspeed_mla_prefill",
        query=lab.normal(sum(queries), _HEADS, 192, dtype=dtype),
        key=pages.ragged(_HEADS, 192, dtype=dtype),
        value=pages.ragged(_HEADS, 128, dtype=dtype),
        seq_lens=ints(LENGTHS),
        cum_seq_lens=starts(LENGTHS),
        max_seq_len=max(LENGTHS),
        batch_size=len(LENGTHS),
        softmax_scale=softmax_scale(192),
        is_causal=causal,
        return_lse=True,
        cum_seq_lens_q=starts(queries),
        max_seq_len_q=max(queries),
    )
    return {"out": close(out), "lse": close(lse)}
