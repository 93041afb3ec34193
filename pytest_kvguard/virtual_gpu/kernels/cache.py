"""vLLM's own kernels that write the KV cache, gather from it, and merge partial attention."""

from typing import Any

import torch
from torch import Tensor

from pytest_kvguard.virtual_gpu.kernels import paged
from pytest_kvguard.virtual_gpu.kernels.registry import Kernels


def reshape_and_cache_flash(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    dtype: str,
    *_scales: Any,
) -> None:
    paged.refuse_quantised("reshape_and_cache_flash", dtype)
    paged.write_slots("reshape_and_cache_flash", key_cache, slots, key)
    paged.write_slots("reshape_and_cache_flash", value_cache, slots, value)


def concat_and_cache_mla(
    latent: Tensor, rotary: Tensor, cache: Tensor, slots: Tensor, dtype: str, *_scales: Any
) -> None:
    paged.refuse_quantised("concat_and_cache_mla", dtype)
    paged.write_slots("concat_and_cache_mla", cache, slots, torch.cat([latent, rotary], dim=-1))


def gather_cache(
    cache: Tensor,
    out: Tensor,
    table: Tensor,
    cumulative: Tensor,
    _requests: int,
    starts: Tensor | None = None,
) -> None:
    rows = paged.spans(cumulative)
    paged.require_within("gather_cache", "the workspace", len(out), (row.stop for row in rows))
    for index, row in enumerate(rows):
        start, count = 0 if starts is None else int(starts[index]), row.stop - row.start
        if count:
            out[row] = paged.read_pages("gather_cache", cache, table[index], start + count)[start:]


def gather_and_maybe_dequant_cache(
    cache: Tensor,
    out: Tensor,
    table: Tensor,
    cumulative: Tensor,
    token_to_request: Tensor,
    tokens: int,
    dtype: str,
    _scale: Tensor,
    starts: Tensor | None = None,
) -> None:
    kernel = "gather_and_maybe_dequant_cache"
    paged.refuse_quantised(kernel, dtype)
    owners = torch.repeat_interleave(cumulative.diff())
    paged.require(
        token_to_request[:tokens].tolist() == owners.tolist(),
        kernel,
        "token_to_seq disagrees with cu_seq_lens",
    )
    gather_cache(cache, out, table, cumulative, len(cumulative) - 1, starts)


def merge_attn_states(
    out: Tensor,
    out_lse: Tensor | None,
    prefix: Tensor,
    prefix_lse: Tensor,
    suffix: Tensor,
    suffix_lse: Tensor,
    tokens_with_context: int | None = None,
    output_scale: Tensor | None = None,
) -> None:
    paged.refuse_unknown("merge_attn_states", {"output_scale": output_scale})
    # FlashAttention 2 marks an empty context with +inf.
    lses = torch.stack([prefix_lse, suffix_lse]).nan_to_num(torch.nan, -torch.inf, -torch.inf)
    if tokens_with_context is not None:
        lses[0, :, tokens_with_context:] = -torch.inf
    shares = lses.softmax(0).transpose(1, 2)[..., None]
    empty = lses.isneginf().transpose(1, 2)[..., None]
    out.copy_((shares * torch.stack([prefix, suffix])).masked_fill(empty, 0).sum(0))
    if out_lse is not None:
        out_lse.copy_(lses.logsumexp(0))


def register(kernels: Kernels) -> None:
    kernels.op("_C_cache_ops::reshape_and_cache_flash", reshape_and_cache_flash)
    kernels.op("_C_cache_ops::concat_and_cache_mla", concat_and_cache_mla)
    kernels.op("_C_cache_ops::cp_gather_cache", gather_cache)
    kernels.op("_C_cache_ops::gather_and_maybe_dequant_cache", gather_and_maybe_dequant_cache)
    kernels.op("_C::merge_attn_states", merge_attn_states)
