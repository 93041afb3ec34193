"""The sparse indexer's top-k selection. index_cache.py has its keys, and deep_gemm.py its scores."""

import torch
from torch import Tensor

from pytest_kvguard.support.patching import returns
from pytest_kvguard.virtual_gpu import launches
from pytest_kvguard.virtual_gpu.kernels import rules, target
from pytest_kvguard.virtual_gpu.kernels.deep_gemm import mqa_logits, paged_mqa_logits, paged_schedule
from pytest_kvguard.virtual_gpu.kernels.index_cache import gather_keys, quantise, quantise_and_cache
from pytest_kvguard.virtual_gpu.kernels.registry import Kernels

__all__ = ["FP8", "deep_select_topk", "merge_top_k", "quantise", "register", "top_k_decode", "top_k_prefill"]
FP8 = rules.FP8


def _pick(kernel: str, logits: Tensor, starts: list[int], ends: list[int], out: Tensor) -> None:
    """The best positions of each row, counted from its start and padded with -1."""
    rules.require_within(kernel, "the width of the logits", logits.shape[1], ends)
    out.fill_(-1)
    for row, (start, end) in enumerate(zip(starts, ends, strict=True)):
        if end > start:
            best = logits[row, start:end].topk(min(out.shape[1], end - start)).indices
            out[row, : len(best)] = best.sort().values


def _packed_output(
    kernel: str, logits: Tensor, strides: tuple[int, int], out: Tensor, rows: int, count: int
) -> Tensor:
    """These kernels read by the strides that they are told, and write rows of `count` with no gaps."""
    rules.require_dtype(kernel, torch.float32, logits=logits)
    rules.require_one_of(kernel, "the strides", strides, [logits.stride()])
    rules.require_rows(kernel, rows, logits=logits, indices=out)
    rules.require(count <= out.shape[1], kernel, f"a top-k of {count} overruns rows of {out.shape[1]}")
    rules.require_indices(kernel, indices=out[:rows, :count])
    return out[:rows, :count]


def top_k_prefill(
    logits: Tensor,
    starts: Tensor,
    ends: Tensor,
    out: Tensor,
    rows: int,
    stride0: int,
    stride1: int,
    count: int,
) -> None:
    kernel = "top_k_per_row_prefill"
    out = _packed_output(kernel, logits, (stride0, stride1), out, rows, count)
    rules.require_indices(kernel, row_starts=starts, row_ends=ends)
    rules.require_rows(kernel, rows, row_starts=starts, row_ends=ends)
    _pick(kernel, logits, starts[:rows].tolist(), ends[:rows].tolist(), out)


def top_k_decode(
    logits: Tensor, each: int, lengths: Tensor, out: Tensor, rows: int, stride0: int, stride1: int, count: int
) -> None:
    """`lengths` has a number for each row if it has two dimensions, and otherwise one for each request."""
    kernel = "top_k_per_row_decode"
    if target.is_newer(target.VLLM):
        rules.require(0 < count <= 8192, kernel, f"the top-k must be from 1 to 8192, not {count}")
    out = _packed_output(kernel, logits, (stride0, stride1), out, rows, count)
    rules.require_indices(kernel, seq_lens=lengths)
    ends = (lengths if lengths.dim() == 2 else lengths[:, None] + torch.arange(1 - each, 1)).flatten()
    rules.require_rows(kernel, rows, seq_lens=ends)
    _pick(kernel, logits, [0] * rows, ends[:rows].tolist(), out)


def _pick_many(kernel: str, logits: Tensor, lengths: Tensor, out: Tensor, count: int) -> None:
    rules.require_one_of(kernel, "the top-k", count, (512, 1024, 2048))
    rules.require_dtype(kernel, torch.float32, torch.bfloat16, logits=logits)
    rules.require_dimensions(kernel, 2, logits=logits)
    rules.require_last_contiguous(kernel, logits=logits)
    rules.require_indices(kernel, lengths=lengths, output=out)
    rules.require_one_of(kernel, "the number of lengths", lengths.numel(), [len(logits)])
    rules.require_shape(kernel, (len(logits), count), output=out)
    _pick(kernel, logits, [0] * len(logits), lengths.flatten().tolist(), out)


def cooperative_top_k(
    logits: Tensor, lengths: Tensor, out: Tensor, _workspace: Tensor, count: int, _longest: int
) -> None:
    kernel = "cooperative_topk"
    target.require_generation(kernel, 9, 10)
    rules.require(len(logits) <= 64, kernel, f"it takes 64 rows at most, not {len(logits)}")
    rules.require_multiple(kernel, "a row's stride", logits.stride(0), 16 // logits.itemsize)
    _pick_many(kernel, logits, lengths, out, count)


def persistent_top_k(
    logits: Tensor, lengths: Tensor, out: Tensor, _workspace: Tensor, count: int, longest: int
) -> None:
    kernel = "persistent_topk"
    rules.require_within(kernel, "max_seq_len", longest, lengths.flatten().tolist())
    _pick_many(kernel, logits, lengths, out, count)


def deep_select_topk(
    input: Tensor,
    topk: int,
    end: Tensor | None = None,
    output_idx: Tensor | None = None,
    indices_dtype: torch.dtype = torch.int32,
    mask_out_of_range: bool = False,
) -> Tensor:
    """Short rows are padded with -1 here, whether or not the caller needs that."""
    kernel, (rows, width) = "deep_select_topk", input.shape
    rules.require_dtype(kernel, torch.float32, torch.bfloat16, input=input)
    rules.require_last_contiguous(kernel, input=input)
    rules.require(0 < topk <= 4096, kernel, f"the top-k must be from 1 to 4096, not {topk}")
    rules.require_indices(kernel, end=end)
    rules.require_shape(kernel, [rows], end=end)
    out = rules.output(kernel, output_idx, (rows, topk), indices_dtype)
    _pick(kernel, input, [0] * rows, [width] * rows if end is None else end.tolist(), out)
    return out


def merge_top_k(
    gathered: Tensor, topk: int, out: Tensor | None = None, score_bits: int = 32, id_bits: int = 32
) -> Tensor:
    """The best of each row's candidates, which are (score, position) pairs by context-parallel rank."""
    kernel = "stable_topk_from_gathered_candidates"
    rules.require_dtype(kernel, torch.float32, gathered=gathered)
    rules.require_shape(kernel, (*gathered.shape[:2], topk, 2), gathered=gathered)
    rules.require(gathered.stride()[2:] == (2, 1), kernel, "the pairs must be contiguous")
    rules.require_multiple(kernel, "the top-k", topk, 512)
    out = rules.output(kernel, out, (gathered.shape[1], topk), torch.int32)
    scores, positions = gathered.transpose(0, 1).flatten(1, 2).unbind(2)
    positions = positions.long()
    rules.require(bool((positions < 1 << id_bits).all()), kernel, f"a position needs over {id_bits} bits")
    bits = scores.contiguous().view(torch.int32).long()
    ordered = torch.where(bits < 0, bits ^ 0x7FFF_FFFF, bits) >> (32 - score_bits)
    keys = (ordered << 31) - positions  # the earlier of two equals wins
    best = keys.masked_fill(positions < 0, torch.iinfo(torch.int64).min).topk(topk).indices
    return out.copy_(positions.gather(1, best).clamp(min=-1))


def register(kernels: Kernels) -> None:
    kernels.op("_C_cache_ops::indexer_k_quant_and_cache", quantise_and_cache)
    kernels.op("_C_cache_ops::cp_gather_indexer_k_quant_cache", gather_keys)
    kernels.op("_C::top_k_per_row_prefill", top_k_prefill)
    kernels.op("_C::top_k_per_row_decode", top_k_decode)
    kernels.op("_C::cooperative_topk", cooperative_top_k)
    kernels.op("_C::persistent_topk", persistent_top_k)
    kernels.replace("vllm.model_executor.layers.indexer_topk:deep_select_topk", deep_select_topk)
    merge = "dcp_indexer_cutedsl:stable_topk_from_gathered_candidates_cutedsl"
    kernels.replace(f"vllm.model_executor.kernels.attention.dsa.{merge}", merge_top_k)
    # vLLM's wrappers stay, as they size the schedule. These are where they keep DeepGEMM's own functions.
    for name, reference in (
        ("_fp8_fp4_mqa_logits_impl", mqa_logits),
        ("_fp8_fp4_paged_mqa_logits_impl", paged_mqa_logits),
        ("_get_paged_mqa_logits_metadata_impl", paged_schedule),
        ("_lazy_init", returns()),
    ):
        kernels.replace(f"vllm.utils.deep_gemm:{name}", reference, everywhere=False)
    kernels.replace("vllm.utils.deep_gemm:get_num_sms", launches.on_host(returns(target.PROCESSORS)))
    kernels.replace("vllm.utils.import_utils:has_deep_gemm", returns(True))
