"""Kernels that models call on the way to attention. None of them touches the KV cache."""

from typing import Any

import torch
from torch import Tensor

from pytest_kvguard.virtual_gpu.kernels import paged
from pytest_kvguard.virtual_gpu.kernels.indexer import quantise
from pytest_kvguard.virtual_gpu.kernels.registry import Kernels


def concat_mla_q(latent: Tensor, rotary: Tensor, out: Tensor) -> None:
    out[:, : latent.shape[1]] = torch.cat([latent, rotary], dim=-1)  # further heads are padding


def concat_mla_k(out: Tensor, latent: Tensor, rotary: Tensor) -> None:
    concat_mla_q(latent, rotary.expand(-1, latent.shape[1], -1), out)


def vocab_parallel_embedding(
    out: Tensor,
    tokens: Tensor,
    weight: Tensor,
    start: int,
    end: int,
    _padding: int,
    added_start: int,
    added_end: int,
) -> None:
    """This rank's rows. Other tokens give zeros, so that the ranks' sum is the embedding."""
    paged.refuse_unknown("vocab_parallel_embedding", {"added tokens": added_end - added_start})
    is_ours = (tokens >= start) & (tokens < end)
    out.copy_(weight[(tokens - start) * is_ours] * is_ours[:, None])


def per_token_group_quant_fp8(
    values: Tensor, group_size: int, eps: float = 1e-10, *, use_ue8m0: bool | None = None, **others: Any
) -> tuple[Tensor, Tensor]:
    paged.refuse_unknown("per_token_group_quant_fp8", others)
    quantised, scales = quantise(values.unflatten(-1, (-1, group_size)), eps, bool(use_ue8m0))
    return quantised.flatten(-2), scales.squeeze(-1)


def _rotate(values: Tensor, angles: Tensor, interleaved: bool) -> Tensor:
    """Rotary embedding of the leading part of each head, from rows of cosines and then sines."""
    cos, sin = angles.float()[:, None].chunk(2, dim=-1)
    half, out = cos.shape[-1], values.float().clone()
    first, second = (slice(0, 2 * half, 2), slice(1, 2 * half, 2))
    if not interleaved:
        first, second = slice(0, half), slice(half, 2 * half)
    x, y = out[..., first], out[..., second]
    out[..., first], out[..., second] = x * cos - y * sin, y * cos + x * sin
    return out


def fused_q(
    positions: Tensor,
    q_pe: Tensor,
    angles: Tensor,
    index_q: Tensor | None,
    index_angles: Tensor,
    _latent_q: Tensor,
    _q_scale: Tensor,
    index_weights: Tensor,
    softmax_scale: float,
    head_scale: float,
    has_indexer: bool = True,
    index_rope_interleave: bool = False,
    quantize_mqa: bool = True,
) -> tuple[Tensor | None, Tensor | None, Tensor]:
    """DeepSeek-V3.2's query preparation. Interpreted, it takes about a hundred programs a token."""
    paged.refuse_unknown("fused_q", {"quantize_mqa": quantize_mqa})
    rotated = _rotate(q_pe, angles[positions], interleaved=True).to(q_pe.dtype)
    if not has_indexer or index_q is None:
        return None, None, rotated
    quantised, scales = quantise(_rotate(index_q, index_angles[positions], index_rope_interleave))
    return quantised, index_weights.float() * scales[..., 0] * softmax_scale * head_scale, rotated


def register(kernels: Kernels) -> None:
    kernels.op("_C_cache_ops::concat_mla_q", concat_mla_q)
    kernels.op("_C::vocab_parallel_embedding", vocab_parallel_embedding)
    kernels.replace("flashinfer.concat_ops:concat_mla_k", concat_mla_k)
    kernels.replace("vllm.models.deepseek_v32.common.kernels:fused_q", fused_q)
    kernels.replace(
        "vllm.model_executor.layers.quantization.utils.fp8_utils:per_token_group_quant_fp8",
        per_token_group_quant_fp8,
    )
