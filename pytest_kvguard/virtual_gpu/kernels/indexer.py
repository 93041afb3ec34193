"""The sparse indexer: its fp8 key cache, DeepGEMM's scores and the top-k selection.

A page of the cache holds all its keys first, then four bytes of scale for each.
"""

from typing import Any

import torch
from torch import Tensor

from pytest_kvguard.patching import returns
from pytest_kvguard.virtual_gpu.kernels import paged
from pytest_kvguard.virtual_gpu.kernels.registry import Kernels

FP8 = torch.float8_e4m3fn
_SCALE_BYTES = 4
_EXPONENT_BIAS = 127


def quantise(values: Tensor, floor: float = 1e-4, power_of_two: bool = True) -> tuple[Tensor, Tensor]:
    """fp8 values, and one scale for each vector along the last axis."""
    scales = values.float().abs().amax(-1, keepdim=True).clamp(min=floor) / torch.finfo(FP8).max
    if power_of_two:
        scales = scales.log2().ceil().exp2()
    return (values.float() / scales).to(FP8), scales


def _as_scales(stored: Tensor, packed: bool) -> Tensor:
    """Blackwell packs four equal exponents where Hopper has one fp32."""
    if packed:
        return ((stored.view(torch.int32) & 0xFF) - _EXPONENT_BIAS).float().exp2()
    return stored.view(torch.float32)


def _sections(cache: Tensor) -> tuple[Tensor, Tensor]:
    pages, page_size = cache.flatten(1), cache.shape[1]
    keys, scales = pages.tensor_split([pages.shape[1] - page_size * _SCALE_BYTES], dim=1)
    return keys.unflatten(1, (page_size, -1)), scales.unflatten(1, (page_size, _SCALE_BYTES))


def quantise_and_cache(
    keys: Tensor, cache: Tensor, slots: Tensor, group_size: int, scale_format: str
) -> None:
    kernel = "indexer_k_quant_and_cache"
    paged.refuse_unknown(kernel, {"quant_block_size": group_size}, {"quant_block_size": keys.shape[-1]})
    values, scales = quantise(keys, power_of_two=scale_format in ("ue8m0", "mxfp8"))
    if scale_format == "mxfp8":
        scales = (scales.log2() + _EXPONENT_BIAS).to(torch.uint8).expand(-1, _SCALE_BYTES)
    for section, part in zip(_sections(cache), (values, scales), strict=True):
        paged.write_slots(kernel, section, slots, part.view(torch.uint8))


def gather_keys(cache: Tensor, keys: Tensor, scales: Tensor, table: Tensor, cumulative: Tensor) -> None:
    kernel, rows = "cp_gather_indexer_k_quant_cache", paged.spans(cumulative)
    for section, out in zip(_sections(cache), (keys, scales), strict=True):
        contexts = paged.read_requests(kernel, section, table, cumulative.diff().tolist())
        for row, context in zip(rows, contexts, strict=True):
            out.view(torch.uint8)[row] = context


def _scores(query: Tensor, weights: Tensor, keys: Tensor, scales: Tensor) -> Tensor:
    return (weights.float()[:, None] @ (query @ keys.float().T).relu())[:, 0] * scales


def _dequantised(query: tuple[Tensor, Tensor | None]) -> Tensor:
    values, scales = query
    return values.float() if scales is None else values.float() * _as_scales(scales, packed=True)[..., None]


def mqa_logits(
    q: tuple[Tensor, Tensor | None],
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    starts: Tensor,
    ends: Tensor,
    max_seqlen_k: int = 0,
    *,
    logits_dtype: torch.dtype = torch.float32,
    clean_logits: bool = False,  # columns outside a row are NaN here, so that reading them shows
) -> Tensor:
    scores = _scores(_dequantised(q), weights, kv[0], _as_scales(kv[1], packed=q[1] is not None))
    paged.require_within("fp8_fp4_mqa_logits", "max_seqlen_k", max_seqlen_k or None, (ends - starts).tolist())
    out = torch.full((len(scores), max_seqlen_k or scores.shape[1]), torch.nan, dtype=logits_dtype)
    for row, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        first = 0 if max_seqlen_k else start
        out[row, first : first + end - start] = scores[row, start:end]
    return out


def paged_mqa_logits(
    q: tuple[Tensor, Tensor | None],
    cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    table: Tensor,
    _schedule: Tensor,
    max_model_len: int,
    *,
    logits_dtype: torch.dtype = torch.float32,
    clean_logits: bool = False,
    indices: Tensor | None = None,  # groups rows by request, to share loads
) -> Tensor:
    kernel, (requests, each) = "fp8_fp4_paged_mqa_logits", q[0].shape[:2]
    paged.require(cache.shape[1] in (32, 64), kernel, f"no kernel has pages of {cache.shape[1]}")
    ends = _row_ends(context_lens, each, requests * each).tolist()
    paged.require_within(kernel, "max_model_len", max_model_len, ends)
    queries = _dequantised(q).flatten(0, 1)
    out = torch.full((len(ends), max_model_len), torch.nan, dtype=logits_dtype)
    for row, end in enumerate(ends):
        keys, scales = (paged.read_pages(kernel, part, table[row // each], end) for part in _sections(cache))
        if end:
            factors = _as_scales(scales, packed=q[1] is not None)[:, 0]
            out[row, :end] = _scores(queries[row, None], weights[row, None], keys.view(FP8), factors)[0]
    return out


def _row_ends(lengths: Tensor, each: int, rows: int) -> Tensor:
    if lengths.numel() == rows:
        return lengths.flatten()
    return (lengths.reshape(-1, 1) + torch.arange(1 - each, 1)).clamp(min=0).flatten()


def top_k_prefill(logits: Tensor, starts: Tensor, ends: Tensor, out: Tensor, rows: int, *sizes: int) -> None:
    """The best positions of each row, counted from its start and padded with -1."""
    count = sizes[-1]
    out[:rows, :count] = -1
    for row, (start, end) in enumerate(zip(starts[:rows].tolist(), ends[:rows].tolist(), strict=True)):
        best = logits[row, start:end].topk(min(count, end - start)).indices
        out[row, : len(best)] = best.sort().values


def top_k_decode(logits: Tensor, each: int, lengths: Tensor, out: Tensor, rows: int, *sizes: int) -> None:
    ends = _row_ends(lengths, each, rows)
    top_k_prefill(logits, torch.zeros_like(ends), ends, out, rows, *sizes)


def deep_select_topk(
    logits: Tensor, count: int, *, end: Tensor, output_idx: Tensor, mask_out_of_range: bool = True
) -> Tensor:
    """Short rows are padded with -1 here, whether or not the caller needs that."""
    top_k_decode(logits, 1, end, output_idx, len(logits), count)
    return output_idx


def _schedule(_lengths: Tensor, _page_size: int, processors: int, **_rows: Any) -> Tensor:
    return torch.zeros(processors + 1, 2, dtype=torch.int32)


def register(kernels: Kernels) -> None:
    kernels.op("_C_cache_ops::indexer_k_quant_and_cache", quantise_and_cache)
    kernels.op("_C_cache_ops::cp_gather_indexer_k_quant_cache", gather_keys)
    kernels.op("_C::top_k_per_row_prefill", top_k_prefill)
    kernels.op("_C::top_k_per_row_decode", top_k_decode)
    kernels.replace("vllm.model_executor.layers.indexer_topk:deep_select_topk", deep_select_topk)
    kernels.replace("vllm.utils.deep_gemm:fp8_fp4_mqa_logits", mqa_logits)
    kernels.replace("vllm.utils.deep_gemm:fp8_fp4_paged_mqa_logits", paged_mqa_logits)
    kernels.replace("vllm.utils.deep_gemm:get_paged_mqa_logits_metadata", _schedule)
    kernels.replace("vllm.utils.deep_gemm:_lazy_init", returns(), everywhere=False)
    kernels.replace("vllm.utils.import_utils:has_deep_gemm", returns(True))
