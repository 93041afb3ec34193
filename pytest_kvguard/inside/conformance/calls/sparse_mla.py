"""FlashInfer's other kernels for sparse MLA."""

import torch

from pytest_kvguard.inside.conformance.lab import (
    DECODES,
    FP8,
    LENGTHS,
    Lab,
    Outputs,
    attended,
    close,
    ints,
    softmax_scale,
    starts,
    torch_dtype,
    unwritten,
)

_TOKENS, _HEADS, _LATENT, _ROTARY, _SIZE = len(LENGTHS), 16, 512, 64, 576
_SCALE = softmax_scale(_SIZE)
_WORK_INDPTR, _KV_END = 15, 14  # in the plan's description


def hopper(lab: Lab, cache_dtype: str = "bfloat16", tokens: int = _TOKENS, surplus: int = 0) -> Outputs:
    """The longest request is planned with `surplus` slots more, and cut on the device, as vLLM does."""
    pages = lab.pages(64)
    longest, slots = LENGTHS[0], list(pages.all_slots())
    slots[longest:longest] = slots[longest : longest + surplus]
    planned = (longest + surplus, *LENGTHS[1:])
    lists = {
        "qo_indptr": starts(DECODES),
        "kv_indptr": starts(planned),
        "kv_indices": ints(slots),
        "kv_len_arr": ints(planned),
    }
    buffers = {name: torch.zeros_like(each) for name, each in lists.items()}
    kind = "flashinfer.mla:BatchMLAPagedAttentionWrapper"
    wrapper = lab.call(kind, lab.workspace(), use_cuda_graph=True, backend="fa3", **buffers)
    sizes, dtypes = (_HEADS, _LATENT, _ROTARY, 1), (torch.bfloat16, torch_dtype(cache_dtype))
    lab.call(wrapper.plan, *lists.values(), *sizes, False, _SCALE, *dtypes)
    if surplus:
        info, work = wrapper._plan_info, wrapper._planned_backend._int_workspace_buffer.view(torch.int32)
        count = int(work[info[_WORK_INDPTR] // 4 + info[1]])
        begins, ends = (work[info[place] // 4 :][:count] for place in (_KV_END - 1, _KV_END))
        ends.copy_(ends.clamp(max=longest).maximum(begins))
    rows = pages.cache(1, _SIZE, dtype=cache_dtype).flatten(0, 1)
    query = lab.normal(tokens, _HEADS, _SIZE, dtype="bfloat16")
    scales = {"ckv_scale": 0.5, "kpe_scale": 1.5} if cache_dtype == FP8 else {}
    parts = (*query.split([_LATENT, _ROTARY], dim=-1), *rows.split([_LATENT, _ROTARY], dim=-1))
    return {"out": close(lab.call(wrapper.run, *parts, **scales))}


def blackwell(lab: Lab, top_k: int = 256) -> Outputs:
    pages, query = lab.pages(64), lab.normal(_TOKENS, _HEADS, _SIZE, dtype=FP8)
    wrapper = lab.call("flashinfer.attention.prims_ts:BatchSparseMLADecodePagedTSWrapper", lab.workspace())
    settings = {"packed_query": True, "q_dtype": query.dtype, "qk_rope_head_dim": _ROTARY, "return_lse": True}
    lab.call(wrapper.plan, query.device, _TOKENS, _HEADS, max_topk=256, **settings)
    out, lse = lab.call(
        wrapper.run,
        query,
        pages.cache(_SIZE, dtype=FP8).flatten(0, 1),
        pages.slot_lists(top_k),
        ints(LENGTHS),
        qo_indptr=starts(DECODES),
        softmax_scale=_SCALE,
        output_scale=0.25,
    )
    return {"out": attended(out, FP8), "lse": close(lse)}


def with_log_totals(lab: Lab) -> Outputs:
    pages, lse = lab.pages(64), unwritten(_TOKENS, _HEADS, dtype="float32")
    out, _ = lab.call(
        "flashinfer.decode:trtllm_batch_decode_with_kv_cache_mla",
        *_listed(lab, pages.cache(_SIZE, dtype="bfloat16")),
        pages.slot_lists(256)[:, None],
        ints(LENGTHS),
        256,
        sparse_mla_top_k=256,
        bmm1_scale=_SCALE,
        lse=lse,
        return_lse=True,
    )
    return {"out": close(out), "lse": close(lse)}


def packed(lab: Lab, value_scale: float = 1.0) -> Outputs:
    pages = lab.pages(64)
    out = lab.call(
        "flashinfer.decode:trtllm_batch_decode_with_kv_cache_mla",
        *_listed(lab, pages.packed_latents()),
        pages.slot_lists(2048)[:, None],
        None,
        2048,
        sparse_mla_top_k=2048,
        bmm1_scale=_SCALE,
        bmm2_scale=value_scale,
        kv_scale_format="pow2_fp32",
    )
    return {"out": close(out)}


def _listed(lab: Lab, cache: torch.Tensor) -> tuple[object, ...]:
    query = lab.normal(_TOKENS, 1, _HEADS, _SIZE, dtype="bfloat16")
    return query, cache[:, None], lab.workspace(torch.int8), 128, _LATENT, _ROTARY
