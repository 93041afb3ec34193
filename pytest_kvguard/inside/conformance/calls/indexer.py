"""The sparse indexer: its fp8 key cache, DeepGEMM's scores and the top-k selection."""

import importlib
import inspect
import itertools
from typing import Any

import torch
from torch import Tensor

from pytest_kvguard.inside.conformance.calls.cache import slot_mapping
from pytest_kvguard.inside.conformance.lab import (
    LENGTHS,
    Lab,
    Lengths,
    Outputs,
    Pages,
    close,
    exact,
    ints,
    starts,
)
from pytest_kvguard.support.trial_results import Output

_OPS, _DEEP_GEMM = "vllm._custom_ops", "vllm.utils.deep_gemm"
_FP8 = torch.float8_e4m3fn
_SIZE, _TOP_K, _WIDTH = 128, 128, 512
_LOGIT_TOLERANCE = 0.003  # products of fp8 are exact, but Hopper sums them in about 14 bits
_UNIT_EXPONENT = 127
_IN_EACH_BYTE = 0x01010101


def _packs_scales() -> bool:
    """vLLM does on Blackwell, in the releases that have this function."""
    uses_mx_scales = getattr(importlib.import_module(_DEEP_GEMM), "mqa_logits_use_mx_scales", None)
    return bool(uses_mx_scales and uses_mx_scales())


def _those_it_takes(function: str, **arguments: Any) -> dict[str, Any]:
    """vLLM's wrappers of DeepGEMM gain and lose arguments from release to release."""
    parameters = inspect.signature(getattr(importlib.import_module(_DEEP_GEMM), function)).parameters
    return {name: value for name, value in arguments.items() if name in parameters}


def _scales(lab: Lab, count: int) -> Tensor:
    """Of 1/4, 1/2 or 1. Blackwell takes four equal exponents where Hopper takes one fp32."""
    exponents = [-(number % 3) for number in lab.shuffled(count)]
    if _packs_scales():
        return ints([(_UNIT_EXPONENT + exponent) * _IN_EACH_BYTE for exponent in exponents])
    return ints([2.0**exponent for exponent in exponents], "float32")


def _cache(pages: Pages) -> Tensor:
    """A page holds all its keys, and then all their scales."""
    keys = pages.cache(_SIZE, dtype="float32").to(_FP8).view(torch.uint8)
    scales = _scales(pages.lab, pages.total * pages.size).view(torch.uint8)
    sections = [keys.view(pages.total, -1), scales.view(pages.total, -1)]
    return torch.cat(sections, dim=1).view(pages.total, pages.size, _SIZE + 4)


def _query(lab: Lab, *shape: int) -> tuple[Tensor, Tensor | None]:
    values = lab.normal(*shape, _SIZE, dtype="float8_e4m3fn")
    if not _packs_scales():
        return values, None
    return values, torch.full(shape, _UNIT_EXPONENT * _IN_EACH_BYTE, dtype=torch.int32).to("cuda")


def _written(logits: Tensor, firsts: Tensor, counts: Tensor) -> Output:
    """The kernels leave the rest of each row as they found it."""
    columns = ints(list(range(logits.shape[1]))) - firsts[:, None]
    return close(logits.masked_fill((columns < 0) | (columns >= counts[:, None]), 0), _LOGIT_TOLERANCE)


def quantise_and_cache(lab: Lab, scale_format: str = "ue8m0", slots_dtype: str = "int64") -> Outputs:
    pages = lab.pages(64)
    cache, slots = _cache(pages), slot_mapping(pages, slots_dtype)
    keys = lab.normal(len(slots), _SIZE, dtype="bfloat16")
    lab.call(f"{_OPS}:indexer_k_quant_and_cache", keys, cache, slots, _SIZE, scale_format)
    return {"cache": exact(cache)}


def gather_keys(lab: Lab) -> Outputs:
    pages = lab.pages(64)
    keys, scales = (torch.zeros(sum(LENGTHS), size, dtype=torch.uint8).to("cuda") for size in (_SIZE, 4))
    kernel = f"{_OPS}:cp_gather_indexer_k_quant_cache"
    lab.call(kernel, _cache(pages), keys.view(_FP8), scales, pages.table(), starts(LENGTHS))
    return {"keys": exact(keys), "scales": exact(scales)}


def _prefill_rows() -> tuple[list[int], list[int]]:
    """Where the keys start and how many there are, for the last four tokens of each request."""
    firsts = [0, *itertools.accumulate(LENGTHS[:-1])]
    return (
        [first for first in firsts for _ in range(4)],
        [length - back for length in LENGTHS for back in (3, 2, 1, 0)],
    )


def mqa_logits(lab: Lab, heads: int = 32) -> Outputs:
    firsts, counts = _prefill_rows()
    keys = lab.pages(64).ragged(_SIZE, dtype="float32").to(_FP8)
    # The scales are loaded 16 bytes at a time, so vLLM's lie at the start of a longer workspace.
    scales = _scales(lab, _WIDTH)[: len(keys)]
    options = _those_it_takes("fp8_fp4_mqa_logits", max_seqlen_k=max(counts), clean_logits=False)
    logits = lab.call(
        f"{_DEEP_GEMM}:fp8_fp4_mqa_logits",
        _query(lab, len(counts), heads),
        (keys, scales),
        lab.normal(len(counts), heads),
        ints(firsts),
        ints(firsts) + ints(counts),
        **options,
    )
    if "max_seqlen_k" in options:  # then each row starts in column 0
        firsts = [0] * len(counts)
    return {"logits": _written(logits, ints(firsts), ints(counts))}


def _decode_rows(lengths: Lengths, each: int) -> list[list[int]]:
    return [[max(length - back, 0) for back in reversed(range(each))] for length in lengths]


def paged_mqa_logits(
    lab: Lab,
    page: int = 64,
    heads: int = 32,
    each: int = 1,
    scheduled_for: Lengths = LENGTHS,
    has_flat_lengths: bool = False,
    has_indices: bool = True,
) -> Outputs:
    pages, requests = lab.pages(page), len(LENGTHS)
    lengths = ints(_decode_rows(LENGTHS, each))
    indices = ints(list(range(requests))) if has_indices and _packs_scales() else None
    schedule = lab.call(
        f"{_DEEP_GEMM}:get_paged_mqa_logits_metadata",
        ints(_decode_rows(scheduled_for, each)),
        page,
        torch.cuda.get_device_properties(0).multi_processor_count,
        **_those_it_takes("get_paged_mqa_logits_metadata", indices=indices),
    )
    logits = lab.call(
        f"{_DEEP_GEMM}:fp8_fp4_paged_mqa_logits",
        _query(lab, requests, each, heads),
        _cache(pages)[:, :, None],
        lab.normal(requests * each, heads),
        lengths.flatten() if has_flat_lengths else lengths,
        pages.table(),
        schedule,
        max_model_len=_WIDTH,
        **_those_it_takes("fp8_fp4_paged_mqa_logits", indices=indices, clean_logits=False),
    )
    return {"logits": _written(logits, ints([0] * lengths.numel()), lengths.flatten())}


def _selection(lab: Lab, rows: int) -> tuple[Tensor, Tensor, tuple[Any, ...]]:
    """Scores with no ties, a buffer for the chosen positions, and the sizes that the ops take."""
    logits = ints([lab.shuffled(_WIDTH) for _ in range(rows)], "float32") / 64 - 4
    out = torch.full((rows, _TOP_K), -2, dtype=torch.int32).to("cuda")
    return logits, out, (rows, logits.stride(0), logits.stride(1), _TOP_K)


def _in_any_order(out: Tensor) -> Outputs:
    return {"positions": exact(out.sort().values), "padding": exact(out < 0)}


def top_k_prefill(lab: Lab) -> Outputs:
    firsts, counts = _prefill_rows()
    logits, out, sizes = _selection(lab, len(counts))
    lab.call(f"{_OPS}:top_k_per_row_prefill", logits, ints(firsts), ints(firsts) + ints(counts), out, *sizes)
    return _in_any_order(out)


def top_k_decode(lab: Lab, has_flat_lengths: bool) -> Outputs:
    logits, out, sizes = _selection(lab, 2 * len(LENGTHS))
    lengths = ints(LENGTHS if has_flat_lengths else _decode_rows(LENGTHS, 2))
    lab.call(f"{_OPS}:top_k_per_row_decode", logits, 2, lengths, out, *sizes)
    return _in_any_order(out)


def top_k_of_many(lab: Lab, kernel: str, top_k: int = 512, rows: int = 3) -> Outputs:
    width = 1024
    logits = ints([lab.shuffled(width) for _ in range(rows)], "float32") / 64 - 4
    out = torch.full((rows, top_k), -2, dtype=torch.int32).to("cuda")
    lengths = ints([(1000, 77, 600)[row % 3] for row in range(rows)])
    lab.call_op(kernel, logits, lengths, out, lab.workspace(), top_k, width)
    return _in_any_order(out)


def deep_select(lab: Lab) -> Outputs:
    logits, out, _ = _selection(lab, len(LENGTHS))
    kernel = "vllm.model_executor.layers.indexer_topk:deep_select_topk"
    lab.call(kernel, logits, _TOP_K, end=ints(LENGTHS), output_idx=out, mask_out_of_range=True)
    return _in_any_order(out)


def top_k_of_ranks(lab: Lab, top_k: int = 512) -> Outputs:
    """Two ranks' candidates. Scores tie in bf16, and one row has too few."""
    scores = lab.normal(2, 3, top_k, dtype="bfloat16").float()
    positions = ints([[list(range(rank, 2 * top_k, 2))] * 3 for rank in range(2)], "float32")
    scores[:, 1, 100:], positions[:, 1, 100:] = -torch.inf, -1
    module = "vllm.model_executor.kernels.attention.dsa.dcp_indexer_cutedsl"
    kernel = f"{module}:stable_topk_from_gathered_candidates_cutedsl"
    out = lab.call(kernel, torch.stack([scores, positions], dim=-1), top_k, score_bits=16, id_bits=11)
    return _in_any_order(out)
