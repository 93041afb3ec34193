"""Kernels that models call on the way to attention. None of them touches the KV cache."""

from typing import Any

import torch
from scipy.linalg import hadamard
from torch import Tensor

from pytest_kvguard.support.patching import returns
from pytest_kvguard.virtual_gpu.kernels import fp8, rules
from pytest_kvguard.virtual_gpu.kernels.index_cache import quantise
from pytest_kvguard.virtual_gpu.kernels.registry import Kernels


def concat_mla_q(latent: Tensor, rotary: Tensor, out: Tensor) -> None:
    kernel, (tokens, heads, size) = "concat_mla_q", latent.shape
    rules.require_dtype(kernel, *rules.HALVES, ql_nope=latent)
    rules.require_dtype(kernel, latent.dtype, q_pe=rotary, q_out=out)
    rules.require_multiple(kernel, "the latent size", size, 512)
    rules.require_shape(kernel, (tokens, heads, 64), q_pe=rotary[:tokens, :heads])
    out = out[:tokens, :heads]  # the rest is padding
    rules.require_shape(kernel, (tokens, heads, size + 64), q_out=out)
    rules.require_last_contiguous(kernel, ql_nope=latent, q_pe=rotary, q_out=out)
    out.copy_(torch.cat([latent, rotary[:tokens, :heads]], dim=-1))


def concat_mla_k(k: Tensor, k_nope: Tensor, k_rope: Tensor) -> None:
    kernel = "concat_mla_k"
    rules.require_dtype(kernel, *rules.HALVES, rules.FP8, torch.float8_e5m2, k=k)
    rules.require_dtype(kernel, k.dtype, k_nope=k_nope, k_rope=k_rope)
    rules.require_shape(kernel, (len(k), 128, 192), k=k)
    rules.require_shape(kernel, (len(k), 128, 128), k_nope=k_nope)
    rules.require_shape(kernel, (len(k), 1, 64), k_rope=k_rope)
    rules.require_last_contiguous(kernel, k=k, k_nope=k_nope, k_rope=k_rope)
    k[..., :128], k[..., 128:] = k_nope, k_rope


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
    kernel = "vocab_parallel_embedding"
    rules.require_dtype(kernel, torch.int32, torch.int64, input_ids=tokens)
    rules.require_dimensions(kernel, 2, weight=weight)
    rules.output(kernel, out, (tokens.numel(), weight.shape[1]), weight.dtype)
    rules.require_contiguous(kernel, out=out, input_ids=tokens, weight=weight)
    rules.refuse_unknown(kernel, {"added tokens": added_end - added_start})
    tokens = tokens.flatten()
    is_ours = (tokens >= start) & (tokens < end)
    out.copy_(weight[(tokens - start) * is_ours] * is_ours[:, None])


@rules.in_order("x group_size eps dtype column_major_scales tma_aligned_scales out_q use_ue8m0")
def per_token_group_quant_fp8(
    *, x: Tensor, group_size: int, eps: float = 1e-10, use_ue8m0: bool | None = None, **others: Any
) -> tuple[Tensor, Tensor]:
    kernel = "per_token_group_quant_fp8"
    rules.require_multiple(kernel, "the last dimension", x.shape[-1], group_size)
    rules.require_last_contiguous(kernel, x=x)
    rules.refuse_unknown(kernel, others, {"dtype": rules.FP8})
    quantised, scales = quantise(x.unflatten(-1, (-1, group_size)), eps, bool(use_ue8m0))
    return quantised.flatten(-2), scales.squeeze(-1)


def static_scaled_fp8_quant(out: Tensor, x: Tensor, scale: Tensor, group_shape: Any = None) -> None:
    kernel = "static_scaled_fp8_quant"
    rules.require_dtype(kernel, *rules.FLOATS, input=x)
    rules.require_dtype(kernel, torch.float32, scale=scale)
    rules.output(kernel, out, x.shape, rules.FP8)
    rules.refuse_unknown(kernel, {"scale of several values": scale.numel() - 1})
    out.copy_(fp8.quantise(x, scale.reshape(())))


def hadacore_transform(x: Tensor, inplace: bool) -> Tensor:
    """The Hadamard transform of the last axis, scaled to keep its length."""
    kernel, size = "hadacore_transform", x.shape[-1]
    rules.require_dtype(kernel, *rules.HALVES, x=x)
    rules.require(size.bit_count() == 1 and size <= 1 << 15, kernel, f"no kernel has a size of {size}")
    mixed = (x.float() @ torch.from_numpy(hadamard(size)).float() * size**-0.5).to(x.dtype)
    return x.copy_(mixed) if inplace else mixed


def rms_norm(out: Tensor, values: Tensor, weight: Tensor | None, epsilon: float) -> None:
    """A weight of two dimensions has a row for each index of the first axis."""
    kernel = "rms_norm"
    rules.require_dtype(kernel, values.dtype, out=out, weight=weight)
    rules.require_contiguous(kernel, out=out, weight=weight)
    normed = torch.nn.functional.rms_norm(values.float(), values.shape[-1:], eps=epsilon).to(values.dtype)
    if weight is not None:
        normed *= weight.view(*weight.shape[:-1], *[1] * (values.dim() - weight.dim()), -1)
    out.copy_(normed)


def rotary_embedding(
    positions: Tensor, query: Tensor, key: Tensor | None, size: int, table: Tensor, is_neox: bool, *later: Any
) -> None:
    kernel = "rotary_embedding"
    rules.require_dtype(kernel, torch.int64, positions=positions)
    rules.require_within(kernel, "the table's length", len(table), (positions.flatten() + 1).tolist())
    rules.refuse_unknown(kernel, dict(zip(("rope_dim_offset", "inverse"), later, strict=False)))
    cos, sin = table[positions.flatten()].float()[:, None].chunk(2, dim=-1)
    for tensor in (query, key):
        if tensor is not None:
            turned = tensor.view(positions.numel(), -1, size)[..., : table.shape[-1]]
            first, second = turned.chunk(2, dim=-1) if is_neox else (turned[..., ::2], turned[..., 1::2])
            results = first * cos - second * sin, second * cos + first * sin
            first[:], second[:] = results


def register(kernels: Kernels) -> None:
    kernels.op("_C::rms_norm", rms_norm)
    kernels.op("_C::rotary_embedding", rotary_embedding)
    kernels.op("_C_cache_ops::concat_mla_q", concat_mla_q)
    kernels.op("_C::vocab_parallel_embedding", vocab_parallel_embedding)
    kernels.op("_C::static_scaled_fp8_quant", static_scaled_fp8_quant)
    kernels.op("_C::hadacore_transform", hadacore_transform)
    kernels.replace("flashinfer.concat_ops:concat_mla_k", concat_mla_k)
    # From Blackwell on vLLM prefers a CuTe kernel here. This has it take its own Triton one.
    kernels.replace(
        "vllm.models.deepseek_v32.nvidia.ops.fused_q_cutedsl:is_fused_q_cutedsl_supported", returns(False)
    )
    kernels.replace(
        "vllm.model_executor.layers.quantization.utils.fp8_utils:per_token_group_quant_fp8",
        per_token_group_quant_fp8,
    )
