"""FlashAttention 2, 3 and 4, under FLASH_ATTN, FLASH_ATTN_MLA and MLA prefill."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from pytest_kvguard.errors import MissingKernelError
from pytest_kvguard.patching import returns
from pytest_kvguard.virtual_gpu.kernels import paged
from pytest_kvguard.virtual_gpu.kernels.registry import Kernels

KERNEL = "flash_attn_varlen_func"
_NEUTRAL = {"q_descale": 1, "k_descale": 1, "v_descale": 1, "cp_world_size": 1}


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    max_seqlen_q: int,
    cu_seqlens_q: Tensor,
    max_seqlen_k: int,
    cu_seqlens_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    *,
    q_v: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: list[int] | None = None,
    block_table: Tensor | None = None,
    return_softmax_lse: bool = False,
    out: Tensor | None = None,
    fa_version: int = 2,
    gather_kv_indices: Tensor | None = None,
    gather_kv_valid_length: Tensor | None = None,
    **others: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    paged.refuse_unknown(KERNEL, others, _NEUTRAL)
    left, right = window_size or (-1, -1)
    if right >= 0 and not causal:
        raise MissingKernelError(f"{KERNEL} with a window to the right")
    rows = paged.spans(cu_seqlens_q)
    paged.require_within(KERNEL, "max_seqlen_q", max_seqlen_q, (row.stop - row.start for row in rows))

    contexts: Iterable[tuple[Tensor, Tensor]]
    if (
        gather_kv_indices is not None and gather_kv_valid_length is not None
    ):  # sparse: a list of rows per token
        lengths = gather_kv_valid_length.tolist()
        chosen = [listed[:count] for listed, count in zip(gather_kv_indices, lengths, strict=True)]
        contexts = [(k[listed[listed >= 0]], v[listed[listed >= 0]]) for listed in chosen]
    elif block_table is not None and seqused_k is not None:
        lengths = seqused_k.tolist()
        paged.require(fa_version > 2 or k.shape[1] % 16 == 0, KERNEL, "pages must be a multiple of 16 tokens")
        keys, values = (paged.read_requests(KERNEL, cache, block_table, lengths) for cache in (k, v))
        contexts = zip(keys, values, strict=True)
    else:
        paged.require(cu_seqlens_k is not None, KERNEL, "it needs cu_seqlens_k, or a table and seqused_k")
        assert cu_seqlens_k is not None
        contexts = [(k[span], v[span]) for span in paged.spans(cu_seqlens_k)]
        lengths = cu_seqlens_k.diff().tolist()
    paged.require_within(KERNEL, "max_seqlen_k", max_seqlen_k, lengths)

    if q_v is not None:  # MLA: the values double as the rest of the keys
        q = torch.cat([q, q_v], dim=-1)
        contexts = ((torch.cat([keys, values], dim=-1), values) for keys, values in contexts)
    out = q.new_zeros(*q.shape[:2], v.shape[-1]) if out is None else out
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
    log_totals = paged.attend_batch(q, rows, contexts, out, scale, causal, left)
    return (out, log_totals.T.contiguous()) if return_softmax_lse else out


def register(kernels: Kernels) -> None:
    interface = "vllm.vllm_flash_attn.flash_attn_interface"
    kernels.replace(f"{interface}:flash_attn_varlen_func", flash_attn_varlen_func)
    kernels.replace(f"{interface}:get_scheduler_metadata", returns())
