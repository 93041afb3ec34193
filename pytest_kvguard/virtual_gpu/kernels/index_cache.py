"""The sparse indexer's fp8 key cache. A page holds all its keys first, then four bytes of scale for each."""

import torch
from torch import Tensor

from pytest_kvguard.virtual_gpu.kernels import paged, rules

SCALE_BYTES = 4
_EXPONENT_BIAS, _VALUES_IN_GROUP = 127, 32


def quantise(values: Tensor, floor: float = 1e-4, power_of_two: bool = True) -> tuple[Tensor, Tensor]:
    """fp8 values, and one scale for each vector along the last axis."""
    scales = values.float().abs().amax(-1, keepdim=True).clamp(min=floor) / torch.finfo(rules.FP8).max
    if power_of_two:
        scales = scales.log2().ceil().exp2()
    return (values.float() / scales).to(rules.FP8), scales


def dequantise(values: Tensor, stored: Tensor, packed: bool) -> Tensor:
    """Hopper has one fp32 for each vector. Blackwell packs there an exponent for each 32 of its values."""
    stored = stored.contiguous().view(torch.uint8).reshape(*values.shape[:-1], SCALE_BYTES)
    if not packed:
        return values.float() * stored.view(torch.float32)
    scales = (stored.float() - _EXPONENT_BIAS).exp2().repeat_interleave(_VALUES_IN_GROUP, dim=-1)
    return values.float() * scales[..., : values.shape[-1]]


def sections(kernel: str, cache: Tensor, head_size: int) -> tuple[Tensor, Tensor]:
    """The keys' bytes and the scales', each as (pages, page size, bytes)."""
    rules.require_one_of(
        kernel, "a cache entry's bytes", cache.shape[-1] * cache.element_size(), [head_size + SCALE_BYTES]
    )
    rules.require_contiguous(kernel, **{"each page": cache[:1]})
    pages, page_size = cache.view(torch.uint8).flatten(1), cache.shape[1]
    keys, scales = pages.tensor_split([page_size * head_size], dim=1)
    return keys.unflatten(1, (page_size, head_size)), scales.unflatten(1, (page_size, SCALE_BYTES))


def quantise_and_cache(
    keys: Tensor, cache: Tensor, slots: Tensor, group_size: int, scale_format: str
) -> None:
    kernel, size = "indexer_k_quant_and_cache", keys.shape[-1]
    rules.require_dtype(kernel, *rules.FLOATS, k=keys)
    rules.require_contiguous(kernel, k=keys)
    rules.require_multiple(kernel, "the head size", size, group_size)
    rules.require(
        scale_format != "mxfp8" or size == group_size == 128, kernel, "mxfp8 needs heads and groups of 128"
    )
    rules.require_rows(kernel, len(keys), slot_mapping=slots)  # it counts the keys, not the slots
    rules.refuse_unknown(kernel, {"quant_block_size": group_size}, {"quant_block_size": size})
    values, scales = quantise(keys, power_of_two=scale_format in ("ue8m0", "mxfp8"))
    if scale_format == "mxfp8":
        scales = (scales.log2() + _EXPONENT_BIAS).to(torch.uint8).expand(-1, SCALE_BYTES)
    for section, part in zip(sections(kernel, cache, size), (values, scales), strict=True):
        paged.write_slots(kernel, section, slots[: len(keys)], part.view(torch.uint8))


def gather_keys(cache: Tensor, keys: Tensor, scales: Tensor, table: Tensor, cumulative: Tensor) -> None:
    kernel = "cp_gather_indexer_k_quant_cache"
    rules.require_indices(kernel, block_table=table, cu_seq_lens=cumulative)
    rules.require_shape(kernel, [len(table) + 1], cu_seq_lens=cumulative)  # the table's rows are the batch
    rows = paged.spans_within(kernel, "cu_seq_lens", cumulative, dst_k=keys, dst_scale=scales)
    for section, out in zip(sections(kernel, cache, keys.shape[1]), (keys, scales), strict=True):
        contexts = paged.read_requests(kernel, section, table, paged.sizes(rows))
        for row, context in zip(rows, contexts, strict=True):
            out.view(torch.uint8)[row] = context
