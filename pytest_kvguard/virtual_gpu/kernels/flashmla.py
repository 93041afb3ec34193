"""FlashMLA: dense decode with its tile schedule, and sparse attention."""

import math
from typing import Any

import torch
from torch import Tensor

from pytest_kvguard.domain.errors import MissingKernelError
from pytest_kvguard.virtual_gpu import launches
from pytest_kvguard.virtual_gpu.kernels import fp8, paged, rules, schedules, target

_HEAD_SIZES = (512, 576)


def _schedule_shape(heads_per_kv_head: int, kv_heads: int) -> tuple[int, int]:
    """`heads_per_kv_head` counts each query token's heads. There is a row for each group of processors."""
    return max(target.PROCESSORS // kv_heads // math.ceil(heads_per_kv_head / 64), 1), 8


def dense_schedule(
    cache_seqlens: Tensor, num_q_tokens_per_head_k: int, num_heads_k: int
) -> tuple[Tensor, Tensor]:
    """The tile schedule, and the running total of splits. No request is split here."""
    rules.require_indices("FlashMLA's schedule", cache_seqlens=cache_seqlens)
    lengths = cache_seqlens.tolist()
    shape = _schedule_shape(num_q_tokens_per_head_k, num_heads_k)
    return schedules.make(shape, lengths), torch.arange(len(lengths) + 1, dtype=torch.int32)


def _require_dense(
    kernel: str, q: Tensor, cache: Tensor, table: Tensor, lengths: Tensor, value_size: int
) -> None:
    target.require_generation(kernel, 9)
    rules.require_dtype(kernel, q.dtype, k_cache=cache)
    rules.require_dimensions(kernel, 4, q=q, k_cache=cache)
    rules.require_one_of(kernel, "the page size", cache.shape[1], [64])
    rules.require_one_of(kernel, "the head size", q.shape[-1], _HEAD_SIZES)
    rules.require_one_of(kernel, "the cache's head size", cache.shape[-1], [q.shape[-1]])
    rules.require_one_of(kernel, "head_dim_v", value_size, [fp8.LATENT])
    rules.require_grouped_heads(kernel, q.shape[2], cache.shape[2])
    rules.require(len(q) > 0, kernel, "the batch is empty")
    rules.require_indices(kernel, cache_seqlens=lengths)
    rules.require_shape(kernel, [len(q)], cache_seqlens=lengths)
    rules.require_dtype(kernel, torch.int32, block_table=table)
    rules.require_shape(kernel, (len(q), table.shape[-1]), block_table=table)
    rules.require_last_contiguous(kernel, q=q, k_cache=cache, block_table=table)


def _heads(q: Tensor, cache: Tensor) -> tuple[int, int]:
    return q.shape[1] * q.shape[2] // cache.shape[2], cache.shape[2]


def _require_schedule(
    kernel: str, tiles: Tensor, splits: Tensor, heads: tuple[int, int], lengths: Tensor
) -> None:
    schedules.require_fresh(kernel, tiles, lengths.tolist())
    rules.require_shape(kernel, _schedule_shape(*heads), tile_scheduler_metadata=tiles)
    schedules.require_whole(kernel, tiles)
    rules.require_indices(kernel, num_splits=splits)
    rules.require_shape(kernel, [len(lengths) + 1], num_splits=splits)
    is_as_made = splits.tolist() == list(range(len(splits)))
    rules.require(is_as_made, kernel, "num_splits is not the one that was made with the schedule")


@launches.on_host
@rules.in_order(
    "q k_cache block_table cache_seqlens head_dim_v tile_scheduler_metadata num_splits softmax_scale causal "
    "is_fp8_kvcache indices attn_sink extra_k_cache extra_indices_in_kvcache topk_length "
    "extra_topk_length out"
)
def flash_mla_with_kvcache(
    *,
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    head_dim_v: int,
    tile_scheduler_metadata: Any,
    num_splits: None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    indices: Tensor | None = None,
    out: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, Tensor]:
    """`tile_scheduler_metadata` is a holder. Its first call fills it, and later calls must match that one."""
    kernel, holder = "flash_mla_with_kvcache", tile_scheduler_metadata
    is_holder = hasattr(holder, "tile_scheduler_metadata")
    rules.require(is_holder and num_splits is None, kernel, "it takes a FlashMLASchedMeta, and no num_splits")
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
    if indices is not None:
        rules.require(not causal, kernel, "a sparse call cannot be causal")
        _require_same_calls(kernel, holder, {"queries": tuple(q.shape[:3]), "top-k": indices.shape[-1]})
        return launches.launch(_sparse_decode, q, k_cache, indices, head_dim_v, out, scale, **others)
    rules.require_dtype(kernel, *rules.HALVES, q=q)
    _require_dense(kernel, q, k_cache, block_table, cache_seqlens, head_dim_v)
    if out is not None:
        rules.output(kernel, out, (*q.shape[:-1], head_dim_v), q.dtype)
        rules.require_contiguous(kernel, out=out)

    heads = _heads(q, k_cache)
    if holder.tile_scheduler_metadata is None:
        holder.tile_scheduler_metadata, holder.num_splits = launches.launch(
            dense_schedule, cache_seqlens, *heads
        )
    settings = {"queries": tuple(q.shape[:3]), "KV heads": k_cache.shape[2], "causal": causal}
    _require_same_calls(kernel, holder, settings)
    schedule = (holder.tile_scheduler_metadata, holder.num_splits)
    return launches.launch(
        _dense_decode, q, k_cache, block_table, cache_seqlens, schedule, out, scale, causal, **others
    )


def _require_same_calls(kernel: str, holder: Any, settings: dict[str, Any]) -> None:
    if not holder.have_initialized:
        holder.have_initialized, holder.config = True, settings
    rules.require(
        holder.config == settings, kernel, f"stale schedule: it was made for {holder.config}, not {settings}"
    )


def _sparse_decode(
    q: Tensor,
    k_cache: Tensor,
    indices: Tensor,
    value_size: int,
    out: Tensor | None,
    scale: float,
    is_fp8_kvcache: bool = False,
    topk_length: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, Tensor]:
    """Over DeepSeek's fp8 layout. It goes by `indices` alone, and reads no table."""
    kernel = "sparse flash_mla_with_kvcache"
    target.require_generation(kernel, 9, 10)
    rules.require(is_fp8_kvcache, kernel, "it needs is_fp8_kvcache")
    rules.require_dtype(kernel, torch.bfloat16, q=q)
    rules.require_dtype(kernel, rules.FP8, torch.int8, torch.uint8, k_cache=k_cache)
    rules.require_dtype(kernel, torch.int32, indices=indices, topk_length=topk_length)
    rules.require_one_of(kernel, "the number of heads", q.shape[2], (64, 128))
    rules.require_shape(kernel, (*q.shape[:2], indices.shape[-1]), indices=indices)
    rules.require_shape(kernel, [len(q)], topk_length=topk_length)
    if k_cache.shape[2:] != (1, fp8.DEEPSEEK_BYTES):
        raise MissingKernelError(f"{kernel} with entries of {k_cache.shape[-1]} bytes")
    rules.refuse_unknown(kernel, others)
    out = rules.output(kernel, out, (*q.shape[:-1], value_size), q.dtype)
    counts = None if topk_length is None else topk_length.repeat_interleave(q.shape[1])
    tokens, slots, flat_out = q.flatten(0, 1), indices.flatten(0, 1), out.flatten(0, 1)
    log_totals = paged.attend_chosen(
        kernel, tokens, k_cache[:, :, 0], slots, counts, flat_out, scale, decode=fp8.unpack_latents
    )
    is_empty = log_totals == -torch.inf  # what a query with no slot gets is not defined
    flat_out.masked_fill_(is_empty[..., None], rules.POISON)
    log_totals.masked_fill_(is_empty, rules.POISON)
    return out, log_totals.unflatten(0, q.shape[:2]).transpose(1, 2)


def _dense_decode(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    schedule: tuple[Tensor, Tensor],
    out: Tensor | None,
    scale: float,
    causal: bool,
    **others: Any,
) -> tuple[Tensor, Tensor]:
    kernel = "flash_mla_with_kvcache"
    _require_schedule(kernel, *schedule, _heads(q, k_cache), cache_seqlens)
    rules.refuse_unknown(kernel, {"num_heads_k": k_cache.shape[2], **others}, {"num_heads_k": 1})
    out = rules.output(kernel, out, (*q.shape[:-1], fp8.LATENT), q.dtype)
    latents = paged.read_requests(kernel, k_cache.squeeze(2), block_table, cache_seqlens.tolist())
    rows = paged.even_rows(*q.shape[:2])
    log_totals = paged.attend_latents(q.flatten(0, 1), rows, latents, out.flatten(0, 1), scale, causal)
    return out, log_totals.unflatten(0, q.shape[:2]).transpose(1, 2)


def flash_mla_with_kvcache_fp8(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    head_dim_v: int,
    tile_scheduler_metadata: Tensor,
    num_splits: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    descale_q: Tensor | None = None,
    descale_k: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Here the schedule is a pair of tensors that the caller made."""
    kernel = "flash_mla_with_kvcache_fp8"
    rules.require_dtype(kernel, rules.FP8, q=q)
    _require_dense(kernel, q, k_cache, block_table, cache_seqlens, head_dim_v)
    _require_schedule(kernel, tile_scheduler_metadata, num_splits, _heads(q, k_cache), cache_seqlens)
    rules.require_dtype(kernel, torch.float32, descale_q=descale_q, descale_k=descale_k)
    query_scale, cache_scale = (1.0 if each is None else float(each) for each in (descale_q, descale_k))
    scale = (softmax_scale or q.shape[-1] ** -0.5) * query_scale * cache_scale
    out = rules.output(kernel, None, (*q.shape[:-1], head_dim_v), torch.bfloat16)
    latents = paged.read_requests(kernel, k_cache.squeeze(2), block_table, cache_seqlens.tolist())
    rows, variant = paged.even_rows(*q.shape[:2]), paged.Variant(value_scale=cache_scale)
    log_totals = paged.attend_latents(
        q.flatten(0, 1), rows, latents, out.flatten(0, 1), scale, causal, variant
    )
    return out, log_totals.unflatten(0, q.shape[:2]).transpose(1, 2)


def _require_sparse_sizes(kernel: str, heads: int, size: int, top_k: int) -> None:
    is_hopper = target.require_generation(kernel, 9, 10) == 9
    has_small_heads = is_hopper and not target.is_older(target.VLLM)
    rules.require_one_of(
        kernel, "the number of heads", heads, (8, 16, 32, 64, 128) if has_small_heads else (64, 128)
    )
    rules.require_one_of(kernel, "the head size", size, _HEAD_SIZES)
    if heads < 64:
        return
    rules.require_multiple(
        kernel, "the top-k", top_k, 128 if is_hopper or (heads, size) == (128, 576) else 64
    )
    if heads == 64 and target.is_newer(target.VLLM):
        rules.require(top_k >= 128, kernel, f"the top-k must be at least 128, not {top_k}")


@rules.in_order("q kv indices sm_scale d_v attn_sink topk_length out")
def flash_mla_sparse_fwd(
    *,
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = fp8.LATENT,
    topk_length: Tensor | None = None,
    out: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None, Tensor]:
    kernel = "flash_mla_sparse_fwd"
    rules.require_dtype(kernel, torch.bfloat16, q=q, kv=kv)
    rules.require_dtype(kernel, torch.int32, indices=indices, topk_length=topk_length)
    rules.require_dimensions(kernel, 3, q=q)
    (tokens, heads, size), top_k = q.shape, indices.shape[-1]
    _require_sparse_sizes(kernel, heads, size, top_k)
    rules.require_one_of(kernel, "d_v", d_v, [fp8.LATENT])
    rules.require_shape(kernel, (len(kv), 1, size), kv=kv)
    rules.require_shape(kernel, (tokens, 1, top_k), indices=indices)
    rules.require_shape(kernel, [tokens], topk_length=topk_length)
    rules.require_last_contiguous(kernel, q=q, kv=kv, indices=indices, topk_length=topk_length)
    out = rules.output(kernel, out, (tokens, heads, d_v), torch.bfloat16)
    if heads >= 64:
        rules.require_contiguous(kernel, out=out)
    rules.refuse_unknown(kernel, others)
    slots = indices[:, 0].masked_fill(indices[:, 0] >= len(kv), -1)  # another way to mark no slot
    return out, None, paged.attend_chosen(kernel, q, kv, slots, topk_length, out, sm_scale)
