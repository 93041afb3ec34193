"""Kimi K3's MLA, which joins its keys or queries and writes its cache in one kernel."""

import torch
from torch import Tensor

from pytest_kvguard.virtual_gpu.kernels import cache, fp8, rules
from pytest_kvguard.virtual_gpu.kernels.registry import Kernels

_PREFIX = "fused_kimi_k3_mla"


def _join(kernel: str, out: Tensor, plain: Tensor, rotary: Tensor, factor: Tensor | float = 1.0) -> None:
    """`rotary` may be one for all heads."""
    rules.require_shape(kernel, (*plain.shape[:2], plain.shape[2] + fp8.ROTARY), out=out)
    rules.require_contiguous(kernel, out=out)
    rotary = rotary if rotary.dim() == 3 else rotary[:, None].expand(-1, plain.shape[1], -1)
    _store(out, torch.cat([plain.float(), rotary.float()], dim=-1), factor)


def _store(out: Tensor, values: Tensor, factor: Tensor | float = 1.0) -> None:
    out.copy_(fp8.quantise(values, 1 / factor) if out.dtype == rules.FP8 else values)


def _insert(
    kernel: str,
    latent: Tensor,
    rotary: Tensor,
    pool: Tensor,
    slots: Tensor,
    page_size: int,
    rope: tuple[Tensor | None, ...],
    layout: str,
    factor: Tensor | None = None,
) -> None:
    rules.require_one_of(kernel, "cache_block_size", page_size, [pool.shape[1]])
    rules.require_contiguous(kernel, kv_c_normed=latent)
    rules.refuse_unknown(kernel, {"position_ids": any(each is not None for each in rope)})
    cache.concat_and_cache_mla(latent, rotary, pool, slots, layout, None if factor is None else 1 / factor)


def prefill_insert(
    _q: Tensor,
    k_nope: Tensor,
    k_pe: Tensor,
    latent: Tensor,
    k_out: Tensor,
    pool: Tensor,
    slots: Tensor,
    page_size: int,
    *rope: Tensor | None,
) -> None:
    kernel = f"{_PREFIX}_key_concat_kv_cache_insert"
    _insert(kernel, latent, k_pe, pool, slots, page_size, rope, "auto")
    _join(kernel, k_out, k_nope, k_pe)


def prefill_insert_fp8(
    q: Tensor,
    k_nope: Tensor,
    k_pe: Tensor,
    latent: Tensor,
    v: Tensor,
    q_out: Tensor,
    k_out: Tensor,
    v_out: Tensor,
    pool: Tensor,
    slots: Tensor,
    q_factor: Tensor,
    k_factor: Tensor,
    v_factor: Tensor,
    cache_factor: Tensor,
    page_size: int,
    *rope: Tensor | None,
) -> None:
    kernel = f"{_PREFIX}_qkv_quant_kv_cache_fp8_insert"
    _insert(kernel, latent, k_pe, pool, slots, page_size, rope, "fp8", cache_factor)
    _join(kernel, k_out, k_nope, k_pe, k_factor)
    _store(q_out, q, q_factor)
    _store(v_out, v, v_factor)


def decode_insert(
    q_latent: Tensor,
    q_pe: Tensor,
    latent: Tensor,
    k_pe: Tensor,
    q_out: Tensor,
    pool: Tensor,
    slots: Tensor,
    page_size: int,
    *rope: Tensor | None,
) -> None:
    kernel = f"{_PREFIX}_decode_q_concat_kv_cache_insert"
    _insert(kernel, latent, k_pe, pool, slots, page_size, rope, "auto")
    _join(kernel, q_out, q_latent, q_pe)


def decode_insert_fp8(
    q_latent: Tensor,
    q_pe: Tensor,
    latent: Tensor,
    k_pe: Tensor,
    q_out: Tensor,
    pool: Tensor,
    slots: Tensor,
    q_factor: Tensor,
    cache_factor: Tensor,
    page_size: int,
    *rope: Tensor | None,
) -> None:
    kernel = f"{_PREFIX}_decode_q_concat_kv_cache_fp8_insert"
    _insert(kernel, latent, k_pe, pool, slots, page_size, rope, "fp8", cache_factor)
    _join(kernel, q_out, q_latent, q_pe, q_factor)


def context_keys(k_nope: Tensor, k_pe: Tensor, k_out: Tensor) -> None:
    _join(f"{_PREFIX}_kv_concat", k_out, k_nope, k_pe)


def context_keys_fp8(k_nope: Tensor, k_pe: Tensor, v: Tensor, k_out: Tensor, v_out: Tensor) -> None:
    _join(f"{_PREFIX}_kv_concat_quant_fp8", k_out, k_nope, k_pe)
    _store(v_out, v)


def register(kernels: Kernels) -> None:
    kernels.op(f"_C::{_PREFIX}_key_concat_kv_cache_insert", prefill_insert)
    kernels.op(f"_C::{_PREFIX}_decode_q_concat_kv_cache_insert", decode_insert)
    kernels.op(f"_C::{_PREFIX}_qkv_quant_kv_cache_fp8_insert", prefill_insert_fp8)
    kernels.op(f"_C::{_PREFIX}_decode_q_concat_kv_cache_fp8_insert", decode_insert_fp8)
    kernels.op(f"_C::{_PREFIX}_kv_concat", context_keys)
    kernels.op(f"_C::{_PREFIX}_kv_concat_quant_fp8", context_keys_fp8)
