"""FlashAttention 2, 3 and 4, under FLASH_ATTN, FLASH_ATTN_MLA and MLA prefill."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from pytest_kvguard.domain.errors import MissingKernelError
from pytest_kvguard.virtual_gpu import work
from pytest_kvguard.virtual_gpu.kernels import (
    bit_masks,
    context_shards,
    paged,
    releases,
    rules,
    schedules,
    target,
)
from pytest_kvguard.virtual_gpu.kernels.registry import Kernels

KERNEL = "flash_attn_varlen_func"
_GENERATIONS = {2: (8, 9, 10, 11, 12), 3: (9,), 4: (10, 8, 9, 11, 12)}
_MOST_SPLIT_REQUESTS = 992  # FlashAttention 3 does not split larger batches
_OTHER_LAYOUT = (
    "the schedule has another layout than the call reads. A causal mask is dropped where max_seqlen_q is 1, "
    "and a window where it holds max_seqlen_k, so both must be given the same"
)

Contexts = Iterable[tuple[Tensor, Tensor]]


def _has_fp8_on_hopper(q: Tensor, v: Tensor) -> bool:
    has_size = q.shape[-1] == v.shape[-1] and q.shape[-1] in (64, 96, 128, 192, 256)
    return has_size and not releases.is_at_most(target.VLLM, (0, 35))


def _output_dtype(
    version: int, major: int, q: Tensor, k: Tensor, v: Tensor, q_v: Tensor | None
) -> torch.dtype:
    allowed = list(rules.HALVES)
    if version == 3 or (version == 4 and major == 9 and _has_fp8_on_hopper(q, v)):
        allowed += [rules.FP8]
    elif version == 4 and major == 10:
        allowed += [rules.FP8, torch.float8_e5m2]
    rules.require_dtype(KERNEL, *allowed, q=q)
    dequantises = version == 4 and major == 9 and k.dtype == rules.FP8 and q.shape[-1] == 512
    rules.require_dtype(KERNEL, rules.FP8 if dequantises else q.dtype, k=k, v=v)
    rules.require_dtype(KERNEL, q.dtype, q_v=q_v)
    return torch.bfloat16 if rules.is_quantised(q.dtype) else q.dtype


def _has_head_sizes(version: int, major: int, size: int, value_size: int, absorbed: bool) -> bool:
    """`absorbed` is MLA's decode, in which the values double as the rest of the keys."""
    if version == 2:
        return size == value_size <= 256 and not absorbed
    if version == 3:
        if absorbed:
            return (
                size <= 64 and value_size <= 512 and (value_size >= 256 or not target.is_newer(target.VLLM))
            )
        is_deepseek = 128 < size <= 192 and 96 < value_size <= 128
        return size == value_size <= 256 or is_deepseek or (size <= 64 and value_size <= 512)
    if absorbed:
        return major in (10, 11) and (size, value_size) == (64, 512)
    if major == 9:
        return (
            max(size, value_size) <= (256 if target.is_newer(target.VLLM) else 512)
            or size == value_size == 512
        )
    if major in (10, 11):
        return max(size, value_size) <= 128 or (size, value_size) in (
            (192, 128),
            (256, 256),
            (64, 512),
            (512, 512),
        )
    return True


def _require_heads(version: int, major: int, q: Tensor, k: Tensor, v: Tensor, q_v: Tensor | None) -> None:
    size, value_size = q.shape[-1], v.shape[-1]
    rules.require_dimensions(KERNEL, 3, q=q)
    rules.require_shape(KERNEL, (*v.shape[:-1], size), k=k)
    rules.require_shape(KERNEL, (*q.shape[:-1], value_size), q_v=q_v)
    rules.require_grouped_heads(KERNEL, q.shape[1], k.shape[-2])
    for each in (size, value_size):
        rules.require_multiple(KERNEL, "a head size", each, 16 // v.element_size())
    absorbed = q_v is not None
    rules.require(
        _has_head_sizes(version, major, size, value_size, absorbed),
        KERNEL,
        f"version {version} has no kernel here for keys of {size} and values of {value_size}"
        + (", with q_v" if absorbed else ""),
    )


def _paged(version: int, k: Tensor, v: Tensor, table: Tensor, lengths: list[int]) -> Contexts:
    rules.require_dimensions(KERNEL, 4, k=k)
    rules.require_dtype(KERNEL, torch.int32, block_table=table)
    rules.require_shape(KERNEL, (len(lengths), table.shape[-1]), block_table=table)
    if version == 2:
        rules.require_multiple(KERNEL, "the page size", k.shape[1], 16)
    if version < 4:  # version 4 makes a copy
        rules.require_last_contiguous(KERNEL, block_table=table)
    keys, values = (paged.read_requests(KERNEL, cache, table, lengths) for cache in (k, v))
    return zip(keys, values, strict=True)


def _ragged(k: Tensor, v: Tensor, starts: Tensor, lengths: list[int]) -> Contexts:
    rules.require_dimensions(KERNEL, 3, k=k)
    spans = [slice(start, start + length) for start, length in zip(starts.tolist(), lengths, strict=False)]
    rules.require(all(0 <= span.start <= span.stop for span in spans), KERNEL, "cu_seqlens_k must not fall")
    rules.require_rows(KERNEL, max((span.stop for span in spans), default=0), k=k)
    return [(k[span], v[span]) for span in spans]


def _descaled(contexts: Contexts, shape: tuple[int, int], *scales: Tensor | None) -> Contexts:
    """The query's, the keys' and the values', each by request and KV head. The first goes with the keys."""
    for name, scale in zip(("q_descale", "k_descale", "v_descale"), scales, strict=True):
        rules.require_dtype(KERNEL, torch.float32, **{name: scale})
        rules.require_shape(KERNEL, shape, **{name: scale})
    query, key, value = (torch.ones(shape) if scale is None else scale for scale in scales)
    for row, (keys, values) in enumerate(contexts):
        yield keys.float() * (query * key)[row, :, None], values.float() * value[row, :, None]


def _chosen(contexts: Contexts, rows: list[slice], indices: Tensor, counts: Tensor | None) -> Contexts:
    """Sparse: each token has its own list of rows in its request's context."""
    for row, (keys, values) in zip(rows, contexts, strict=True):
        for token in range(row.start, row.stop):
            listed = indices[token] if counts is None else indices[token, : int(counts[token])]
            listed = listed[listed >= 0]
            rules.require(bool((listed < len(keys)).all()), KERNEL, "an index lies outside the cache")
            yield keys[listed], values[listed]


def _schedule_size(requests: int, is_split: bool, is_masked: bool) -> int:
    vectors = 2 if is_masked else 1
    if is_split and requests <= _MOST_SPLIT_REQUESTS:
        vectors += 1
    return vectors * max(4, math.ceil(requests / 4) * 4) + 1


def _is_masked(
    causal: bool, window: Sequence[int], longest_query: int, longest_context: int, size: int, is_paged: bool
) -> bool:
    """FlashAttention 3 drops a mask that can hide nothing, and that changes its schedule's size."""
    left, right = window
    if 0 <= left < longest_context - 1 or 0 <= right < longest_query - 1:
        return True
    return causal and (longest_query != 1 or (is_paged and 64 < size <= 128))


@rules.in_order(
    "batch_size max_seqlen_q max_seqlen_k num_heads_q num_heads_kv headdim cache_seqlens qkv_dtype headdim_v "
    "cu_seqlens_q cu_seqlens_k_new cache_leftpad page_size max_seqlen_k_new causal window_size has_softcap "
    "num_splits pack_gqa sm_margin"
)
def get_scheduler_metadata(
    *,
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    cu_seqlens_q: Tensor | None = None,
    page_size: int | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    num_splits: int = 0,
    **others: Any,
) -> Tensor:
    kernel = "get_scheduler_metadata"
    target.require_generation(kernel, *_GENERATIONS[3])
    rules.require_one_of(kernel, "qkv_dtype", qkv_dtype, (*rules.HALVES, rules.FP8))
    rules.require_grouped_heads(kernel, num_heads_q, num_heads_kv)
    rules.require_dtype(kernel, torch.int32, cache_seqlens=cache_seqlens, cu_seqlens_q=cu_seqlens_q)
    rules.require_rows(kernel, batch_size, cache_seqlens=cache_seqlens)
    for tile_hint in ("headdim_v", "has_softcap", "pack_gqa", "sm_margin"):
        others.pop(tile_hint, None)
    rules.refuse_unknown(kernel, others)
    queries = [max_seqlen_q] * batch_size
    if cu_seqlens_q is not None:
        rules.require_rows(kernel, batch_size + 1, cu_seqlens_q=cu_seqlens_q)
        queries = cu_seqlens_q[: batch_size + 1].diff().tolist()
    is_masked = _is_masked(causal, window_size, max_seqlen_q, max_seqlen_k, headdim, page_size is not None)
    size = _schedule_size(batch_size, num_splits > 1, is_masked)
    return schedules.make([size], cache_seqlens[:batch_size].tolist(), (queries, is_masked))


def _follows_schedule(
    schedule: Tensor,
    rows: list[slice],
    lengths: list[int],
    num_splits: int,
    is_masked: bool,
    may_be_stale: bool,
) -> bool:
    """With a stale one the kernel may skip any row, which does no harm where the results are thrown away."""
    queries = paged.sizes(rows), is_masked
    if not may_be_stale:
        # A graph keeps its capture's longest lengths, and so its layout, whatever the schedule is made for.
        has_other_layout = schedules.is_fresh(schedule, lengths, (paged.sizes(rows), not is_masked))
        rules.require(not has_other_layout, KERNEL, _OTHER_LAYOUT)
        schedules.require_fresh(KERNEL, schedule, lengths, queries)
    choices = [num_splits > 1] if num_splits else [False, True]  # 0 leaves it to a heuristic
    shapes = [(_schedule_size(len(rows), is_split, is_masked),) for is_split in choices]
    rules.require_one_of(KERNEL, "the shape of scheduler_metadata", tuple(schedule.shape), shapes)
    if not may_be_stale:
        schedules.require_whole(KERNEL, schedule)
    return schedules.is_fresh(schedule, lengths, queries)


@rules.in_order(
    "q k v max_seqlen_q cu_seqlens_q max_seqlen_k cu_seqlens_k seqused_k q_v dropout_p softmax_scale causal "
    "window_size softcap alibi_slopes deterministic return_attn_probs block_table return_softmax_lse out "
    "scheduler_metadata q_descale k_descale v_descale num_splits output_scale fa_version s_aux cp_world_size "
    "cp_rank cp_tot_seqused_k mask_mod"
)
def flash_attn_varlen_func(
    *,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    max_seqlen_q: int,
    cu_seqlens_q: Tensor,
    max_seqlen_k: int,
    cu_seqlens_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    q_v: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | None = None,
    block_table: Tensor | None = None,
    return_softmax_lse: bool = False,
    out: Tensor | None = None,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    fa_version: int = 2,
    softcap: float = 0,
    s_aux: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    cp_tot_seqused_k: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    gather_kv_valid_length: Tensor | None = None,
    mask_mod: Any = None,
    aux_tensors: Sequence[Tensor] | None = None,
    aux_tensor_leading_dims: Sequence[int] | None = None,  # only how those are handed to the compiler
    **others: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    rules.require_one_of(KERNEL, "fa_version", fa_version, _GENERATIONS)
    major = target.require_generation(f"{KERNEL}, version {fa_version}", *_GENERATIONS[fa_version])
    out_dtype = _output_dtype(fa_version, major, q, k, v, q_v)
    _require_heads(fa_version, major, q, k, v, q_v)
    if others.get("output_scale") is not None:
        rules.require(fa_version == 4, KERNEL, "output_scale needs version 4")
        out_dtype = rules.FP8
    elif (fa_version, major, q.dtype) == (4, 9, rules.FP8) and out is not None and out.dtype in rules.HALVES:
        out_dtype = out.dtype
    out = rules.output(KERNEL, out, (*q.shape[:2], v.shape[-1]), out_dtype)
    rules.require(fa_version > 2 or num_splits <= 1, KERNEL, "version 2 takes no num_splits above 1")

    rules.require_indices(KERNEL, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, seqused_k=seqused_k)
    rows = paged.spans_within(KERNEL, "cu_seqlens_q", cu_seqlens_q, q=q)
    rules.require_shape(KERNEL, [len(rows) + 1], cu_seqlens_k=cu_seqlens_k)
    rules.require_shape(KERNEL, [len(rows)], seqused_k=seqused_k)
    lengths = _context_lengths(fa_version, cu_seqlens_k, seqused_k, is_paged=block_table is not None)
    rules.require_within(KERNEL, "max_seqlen_q", max_seqlen_q, paged.sizes(rows))
    rules.require_within(KERNEL, "max_seqlen_k", max_seqlen_k, lengths)
    left, right = window = window_size or (-1, -1)
    if fa_version == 3:
        rules.require(cp_world_size == 1 or max(window) < 0, KERNEL, "context parallelism takes no window")
        context_shards.require_shards(
            KERNEL, cp_world_size, cp_rank, len(rows), cp_tot_seqused_k=cp_tot_seqused_k
        )
    else:  # vLLM's wrapper drops the argument
        rules.require(cp_world_size <= 1, KERNEL, "only version 3 takes cp_world_size")
    is_masked = _is_masked(causal, window, max_seqlen_q, max_seqlen_k, q.shape[-1], block_table is not None)
    if fa_version == 3 and scheduler_metadata is not None:  # the other versions do not read it
        # Its heuristic would choose anew at each step, and the graph keeps the layout of its capture.
        rules.require(num_splits or not work.is_capturing(), KERNEL, "a captured schedule needs num_splits")
        # vLLM's dummy steps replay such a call under context parallelism.
        is_idle = return_softmax_lse and not causal and not any(lengths)
        may_be_stale = is_idle or work.STATE.is_rehearsing
        if not _follows_schedule(scheduler_metadata, rows, lengths, num_splits, is_masked, may_be_stale):
            out.fill_(rules.POISON)
            totals = torch.full((q.shape[1], len(q)), rules.POISON, dtype=torch.float32)
            return (out, totals) if return_softmax_lse else out

    if block_table is not None:
        contexts = _paged(fa_version, k, v, block_table, lengths)
    elif cu_seqlens_k is not None:
        contexts = _ragged(k, v, cu_seqlens_k, lengths)
    else:
        raise MissingKernelError(f"{KERNEL} with neither block_table nor cu_seqlens_k")
    if rules.is_quantised(k.dtype):  # the kernels for 16 bits read no scale
        query_scales = q_descale if rules.is_quantised(q.dtype) else None
        contexts = _descaled(contexts, (len(rows), k.shape[-2]), query_scales, k_descale, v_descale)
    if gather_kv_indices is not None:
        takes_indices = fa_version == 4 and q_v is not None and block_table is None
        rules.require(takes_indices, KERNEL, "gather_kv_indices needs version 4, q_v and no block_table")
        rules.require_dtype(KERNEL, torch.int32, indices=gather_kv_indices, counts=gather_kv_valid_length)
        rules.require_shape(
            KERNEL, (len(q), gather_kv_indices.shape[-1]), gather_kv_indices=gather_kv_indices
        )
        rules.require_shape(KERNEL, [len(q)], gather_kv_valid_length=gather_kv_valid_length)
        rules.require_multiple(KERNEL, "the top-k", gather_kv_indices.shape[-1], 128)
        rules.refuse_unknown(f"sparse {KERNEL}", {"causal": causal})
        contexts = _chosen(contexts, rows, gather_kv_indices, gather_kv_valid_length)
        rows = [slice(token, token + 1) for row in rows for token in range(row.start, row.stop)]
    rules.require(s_aux is None or fa_version > 2, KERNEL, "version 2 takes no s_aux")
    rules.require_shape(KERNEL, [q.shape[1]], s_aux=s_aux)
    rules.require(mask_mod is None or fa_version == 4, KERNEL, "mask_mod needs version 4")
    rules.refuse_unknown(KERNEL, others)

    scale = q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
    if q_v is not None:
        q = torch.cat([q.float(), q_v.float()], dim=-1)
        contexts = ((torch.cat([keys, values], dim=-1), values) for keys, values in contexts)
    variant, has_right_edge = paged.Variant(softcap, s_aux), right >= 0 and not causal
    if cp_world_size > 1 and causal and is_masked:
        assert cp_tot_seqused_k is not None
        shards = context_shards.Shards(cp_world_size, cp_rank, cp_tot_seqused_k.tolist())
        log_totals = shards.attend(q, rows, contexts, out, scale, variant)
    elif mask_mod is not None:
        rules.refuse_unknown(f"{KERNEL} with a mask_mod", {"window_size": left >= 0 or has_right_edge})
        sight = bit_masks.sight(KERNEL, mask_mod, aux_tensors or (), causal)
        log_totals = paged.attend_in_sight(q, rows, contexts, out, scale, sight, variant)
    elif has_right_edge:
        log_totals = paged.attend_in_sight(q, rows, contexts, out, scale, paged.around(left, right), variant)
    else:
        log_totals = paged.attend_batch(q, rows, contexts, out, scale, causal, left, variant=variant)
    if not return_softmax_lse:
        return out
    return out, log_totals if fa_version == 4 and q_v is not None else log_totals.T.contiguous()


def _context_lengths(
    version: int, cumulative: Tensor | None, used: Tensor | None, is_paged: bool
) -> list[int]:
    if used is None:
        rules.require(not is_paged, KERNEL, "block_table needs seqused_k")
        rules.require(cumulative is not None, KERNEL, "it needs cu_seqlens_k or seqused_k")
        assert cumulative is not None
        return cumulative.diff().tolist()
    takes_both = version == 4 and not is_paged and not target.is_older(target.VLLM)
    rules.require(cumulative is None or takes_both, KERNEL, "it takes cu_seqlens_k or seqused_k, not both")
    return used.tolist()


def register(kernels: Kernels) -> None:
    interface = "vllm.vllm_flash_attn.flash_attn_interface"
    kernels.replace(f"{interface}:flash_attn_varlen_func", flash_attn_varlen_func)
    kernels.replace(f"{interface}:get_scheduler_metadata", get_scheduler_metadata)
