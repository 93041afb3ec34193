"""The bf16 attention of hpc-ops, for Hopper. vLLM does not install it, so this module takes its name."""

import sys
from typing import Any

import torch
from torch import Tensor

from pytest_kvguard.support.patching import returns
from pytest_kvguard.virtual_gpu import launches
from pytest_kvguard.virtual_gpu.kernels import paged, rules, schedules, target
from pytest_kvguard.virtual_gpu.kernels.registry import Kernels

_HEAD_SIZE, _MOST_DRAFTS, _STAMP = 128, 4, 4


def _attend(
    kernel: str,
    q: Tensor,
    caches: tuple[Tensor, Tensor],
    table: Tensor,
    lengths: Tensor,
    rows: list[slice],
    output: Tensor | None,
) -> Tensor:
    """It takes no scale, window or cap."""
    target.require_generation(kernel, 9)
    rules.require_dtype(kernel, torch.bfloat16, q=q, kcache=caches[0], vcache=caches[1])
    rules.require_one_of(kernel, "the head size", q.shape[-1], [_HEAD_SIZE])
    rules.require_indices(kernel, block_ids=table, lengths=lengths)
    rules.require_contiguous(kernel, output=output)
    output = rules.output(kernel, output, q.shape, torch.bfloat16)
    keys, values = (paged.read_requests(kernel, cache, table, lengths.tolist()) for cache in caches)
    paged.attend_batch(q, rows, zip(keys, values, strict=True), output, _HEAD_SIZE**-0.5, causal=True)
    return output


@launches.as_kernel
def attention_with_kvcache_prefill_bf16(
    q: Tensor,
    kcache: Tensor,
    vcache: Tensor,
    cu_seqlens_q: Tensor,
    block_ids: Tensor,
    seqlens_kvcache: Tensor,
    max_seqlens_q: int,
    output: Tensor | None = None,
) -> Tensor:
    kernel = "hpc's prefill"
    rules.require_indices(kernel, cu_seqlens_q=cu_seqlens_q)
    rows = paged.spans_within(kernel, "cu_seqlens_q", cu_seqlens_q, q=q)
    rules.require_rows(kernel, len(rows), seqlens_kvcache=seqlens_kvcache)
    rules.require_within(kernel, "max_seqlens_q", max_seqlens_q, paged.sizes(rows))
    return _attend(kernel, q, (kcache, vcache), block_ids, seqlens_kvcache[: len(rows)], rows, output)


@launches.as_kernel
def attention_decode_bf16(
    q: Tensor,
    kcache: Tensor,
    vcache: Tensor,
    block_ids: Tensor,
    num_seq_kvcache: Tensor,
    mtp: int = 0,
    new_kv_included: bool = False,
    splitk: bool = True,
    task_map: Tensor | None = None,
    output: Tensor | None = None,
    **others: Any,
) -> Tensor:
    kernel, requests = "hpc's decode", len(num_seq_kvcache)
    rules.require_one_of(kernel, "mtp", mtp, range(_MOST_DRAFTS + 1))
    rules.require_one_of(kernel, "the tokens of a request", len(q) // requests, [mtp + 1])
    rules.require_one_of(kernel, "the page size", kcache.shape[1], (16, 32, 64))
    rules.require_one_of(kernel, "the heads for each KV head", q.shape[1] // kcache.shape[2], (4, 8))
    rules.refuse_unknown(kernel, {**others, "new_kv_included": new_kv_included}, {"new_kv_included": True})
    if task_map is not None:
        made_for = (kcache.shape[2], mtp + 1, new_kv_included)
        schedules.require_fresh(kernel, task_map[:_STAMP], num_seq_kvcache.tolist(), made_for)
    rows = paged.even_rows(requests, mtp + 1)
    return _attend(kernel, q, (kcache, vcache), block_ids, num_seq_kvcache, rows, output)


@launches.as_kernel
def get_attention_decode_task_workspace(
    max_num_batch: int, max_seqlen: int, num_head_kv: int, min_process_len: int = 512
) -> Tensor:
    """Room for a schedule, and then what it was sized for."""
    sizes = torch.zeros(_STAMP + 2, dtype=torch.int32)
    sizes[_STAMP:] = torch.tensor([max_num_batch, max_seqlen], dtype=torch.int32)
    return sizes


@launches.as_kernel
def assign_attention_decode_task(
    num_seq_kvcache: Tensor,
    task_map: Tensor,
    num_head_kv: int,
    mtp: int,  # despite its name, the tokens of a request
    new_kv_included: bool,
    min_process_len: int = 512,
) -> Tensor:
    kernel, lengths = "hpc's task map", num_seq_kvcache.tolist()
    most_requests, longest = task_map[_STAMP:].tolist()
    rules.require(len(lengths) <= most_requests, kernel, f"it has room for {most_requests} requests")
    rules.require(sum(lengths) <= most_requests * longest, kernel, f"it has room for lengths of {longest}")
    task_map[:_STAMP] = schedules.make([_STAMP], lengths, (num_head_kv, mtp, new_kv_included))
    return task_map


def register(kernels: Kernels) -> None:
    sys.modules["hpc"] = sys.modules[__name__]
    kernels.replace("vllm.utils.hpc:has_hpc", launches.on_host(returns(False)))  # for its other kernels
