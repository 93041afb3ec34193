"""FlashInfer's dense kernels."""

from typing import Any

import torch
from torch import Tensor

from pytest_kvguard.inside.conformance.lab import (
    DECODES,
    FP8,
    LENGTHS,
    PREFILLS,
    Lab,
    Lengths,
    Outputs,
    Pages,
    attended,
    close,
    ints,
    softmax_scale,
    starts,
    unwritten,
)
from pytest_kvguard.virtual_gpu.kernels.releases import is_current_release

_HEADS, _SIZE = 8, 64
_SCALE = softmax_scale(_SIZE)
_KEY_SCALE, _VALUE_SCALE = 1.5, 0.25  # of an fp8 cache


def _cache(pages: Pages, dtype: str, kv_heads: int = 2, layout: str = "HND") -> Any:
    """vLLM keeps a token's key and value side by side. Older releases stacked two halves in each page."""
    fused = pages.cache(kv_heads, 2 * _SIZE, dtype=dtype)
    if layout == "HND":
        fused = fused.transpose(1, 2).contiguous()
    halves = fused.chunk(2, dim=-1)
    return halves if is_current_release() else torch.stack(halves, dim=1)


def _sinks(lab: Lab) -> Tensor:
    return lab.normal(_HEADS) + 3


def _query_and_out(lab: Lab, tokens: int, dtype: str, out_dtype: str | None = None) -> tuple[Tensor, Tensor]:
    shape = (tokens, _HEADS, _SIZE)
    return lab.normal(*shape, dtype=dtype), unwritten(*shape, dtype=out_dtype or dtype)


def _lse_buffer(query: Tensor, has_lse: bool) -> Tensor | None:
    return unwritten(*query.shape[:2], dtype="float32") if has_lse else None


def _lse_output(lse: Tensor | None) -> Outputs:
    return {} if lse is None else {"lse": close(lse)}


def trtllm_context(
    lab: Lab,
    dtype: str = "bfloat16",
    page: int = 16,
    queries: Lengths = PREFILLS,
    lengths: Lengths = LENGTHS,
    window_left: int = -1,
    max_query: int | None = None,
    out_dtype: str | None = None,
    has_sinks: bool = False,
    has_lse: bool = False,
) -> Outputs:
    pages = lab.pages(page, lengths)
    query, out = _query_and_out(lab, sum(queries), dtype, out_dtype)
    lse = _lse_buffer(query, has_lse)
    lab.call(
        "flashinfer.prefill:trtllm_batch_context_with_kv_cache",
        query=query,
        kv_cache=_cache(pages, dtype),
        workspace_buffer=lab.workspace(),
        block_tables=pages.table(),
        seq_lens=ints(lengths),
        max_q_len=max_query or max(queries),
        max_kv_len=max(lengths),
        bmm1_scale=_SCALE,
        bmm2_scale=_VALUE_SCALE if dtype == FP8 else 1.0,
        sinks=_sinks(lab) if has_sinks else None,
        batch_size=len(lengths),
        cum_seq_lens_q=starts(queries),
        cum_seq_lens_kv=starts([len(row) for row in pages.owned]),
        window_left=window_left,
        out=out,
        lse=lse,
        return_lse=has_lse,
    )
    return {"out": attended(out, dtype), **_lse_output(lse)}


def _decode(
    lab: Lab,
    kernel: str,
    dtype: str = "bfloat16",
    page: int = 16,
    kv_heads: int = 2,
    each: int = 1,
    window_left: int = -1,
    max_length: int = max(LENGTHS),
    out_dtype: str | None = None,
    cache_dtype: str | None = None,
    has_sinks: bool = False,
    **more: Any,
) -> Outputs:
    pages = lab.pages(page)
    query, out = _query_and_out(lab, len(LENGTHS) * each, dtype, out_dtype)
    lab.call(
        kernel,
        query=query,
        kv_cache=_cache(pages, cache_dtype or dtype, kv_heads),
        workspace_buffer=lab.workspace(),
        block_tables=pages.table(),
        seq_lens=ints(LENGTHS),
        max_seq_len=max_length,
        bmm1_scale=_SCALE,
        bmm2_scale=_VALUE_SCALE if FP8 in (dtype, cache_dtype) else 1.0,
        sinks=_sinks(lab) if has_sinks else None,
        window_left=window_left,
        out=out,
        kv_layout="HND",
        q_len_per_req=each,
        **more,
    )
    return {"out": attended(out, cache_dtype or dtype)}


def trtllm_decode(lab: Lab, **settings: Any) -> Outputs:
    return _decode(lab, "flashinfer.decode:trtllm_batch_decode_with_kv_cache", **settings)


def xqa(lab: Lab, each: int = 1, has_mask: bool = True, causal: bool = True, **settings: Any) -> Outputs:
    mask = None
    if each > 1 and has_mask:  # a bit for each of the request's new tokens that a token sees
        rows = [[(2 << (token if causal else each - 1)) - 1] for token in range(each)]
        mask = ints([rows] * len(LENGTHS)).view(torch.uint16)
    kernel = "vllm.utils.flashinfer:flashinfer_xqa_batch_decode_with_kv_cache"
    return _decode(lab, kernel, each=each, mask=mask, **settings)


def trtllm_ragged(lab: Lab, causal: bool, lengths: Lengths = LENGTHS, mirrors: bool = False) -> Outputs:
    pages, heads, dtype = lab.pages(16, lengths), 16, "bfloat16"
    queries = lengths if causal else PREFILLS
    on_host = {}
    if mirrors:
        on_host = {
            "q_seq_lens_cpu": ints(queries, device="cpu"),
            "kv_seq_lens_cpu": ints(lengths, device="cpu"),
        }
    out, lse = lab.call(
        "flashinfer.prefill:trtllm_ragged_attention_deepseek",
        query=lab.normal(sum(queries), heads, 192, dtype=dtype),
        key=pages.ragged(heads, 192, dtype=dtype),
        value=pages.ragged(heads, 128, dtype=dtype),
        workspace_buffer=lab.workspace(),
        seq_lens=ints(lengths),
        max_q_len=max(queries),
        max_kv_len=max(lengths),
        bmm1_scale=softmax_scale(192),
        bmm2_scale=1.0,
        o_sf_scale=1.0,
        batch_size=len(lengths),
        window_left=-1,
        cum_seq_lens_q=starts(queries),
        cum_seq_lens_kv=starts(lengths),
        enable_pdl=False,
        is_causal=causal,
        return_lse=True,
        out=unwritten(sum(queries), heads, 128, dtype=dtype),
        **on_host,
    )
    # An empty row's is -inf, which the judge never passes.
    return {"out": close(out), "lse": close(lse.masked_fill(lse.isneginf(), 0))}


# The wrappers are planned for a bf16 query alone, since each further dtype is a build of a minute or so.
_PLANNED: dict[str, Any] = {"q_data_type": torch.bfloat16, "o_data_type": torch.bfloat16}


def _prefill_wrapper(lab: Lab, layout: str, has_sinks: bool) -> Any:
    if not has_sinks:
        return lab.call("flashinfer:BatchPrefillWithPagedKVCacheWrapper", lab.workspace(), layout)
    kind = "flashinfer:BatchAttentionWithAttentionSinkWrapper"
    return lab.call(kind, lab.workspace(), layout, head_dim_qk=_SIZE, head_dim_vo=_SIZE)


def paged_wrapper(
    lab: Lab,
    decodes: bool,
    dtype: str = "bfloat16",
    cache_dtype: str = "bfloat16",
    layout: str = "NHD",
    page: int = 16,
    cap: float | None = None,
    has_sinks: bool = False,
    has_lse: bool = False,
) -> Outputs:
    pages = lab.pages(page)
    queries = DECODES if decodes else PREFILLS
    indptr = starts([len(row) for row in pages.owned], "cpu")
    indices = ints([number for row in pages.owned for number in row])
    last_page_len = ints([(length - 1) % page + 1 for length in LENGTHS], device="cpu")
    plan = {
        "seq_lens": ints(LENGTHS, device="cpu"),
        "num_qo_heads": _HEADS,
        "num_kv_heads": 2,
        "page_size": page,
        "sm_scale": _SCALE,
        "window_left": -1,
        "logits_soft_cap": cap,
        "kv_data_type": torch.float8_e4m3fn if cache_dtype == FP8 else torch.bfloat16,
        **_PLANNED,
    }
    if decodes:
        kind = "flashinfer:BatchDecodeWithPagedKVCacheWrapper"
        wrapper = lab.call(kind, lab.workspace(), layout, use_tensor_cores=True)
        lab.call(
            wrapper.plan, indptr=indptr, indices=indices, last_page_len=last_page_len, head_dim=_SIZE, **plan
        )
    else:
        wrapper = _prefill_wrapper(lab, layout, has_sinks)
        lab.call(
            wrapper.plan,
            qo_indptr=starts(queries, "cpu"),
            paged_kv_indptr=indptr,
            paged_kv_indices=indices,
            paged_kv_last_page_len=last_page_len,
            head_dim_qk=_SIZE,
            causal=True,
            **plan,
        )
    query = lab.normal(sum(queries), _HEADS, _SIZE, dtype=dtype)
    out = unwritten(sum(queries), _HEADS, _SIZE, dtype="bfloat16")
    scales = {"k_scale": _KEY_SCALE, "v_scale": _VALUE_SCALE} if cache_dtype == FP8 else {}
    sinks_and_scale = (_sinks(lab), 2 * _SCALE) if has_sinks else ()  # not the plan's scale
    cache = _cache(pages, cache_dtype, layout=layout)
    lse = _lse_buffer(query, has_lse)
    lab.call(wrapper.run, query, cache, *sinks_and_scale, out=out, lse=lse, return_lse=has_lse, **scales)
    return {"out": close(out), **_lse_output(lse)}


def sized_wrapper(lab: Lab, mask_type: str, window_left: int = -1) -> Outputs:
    pages, each = lab.pages(16), 4
    query, out = _query_and_out(lab, len(LENGTHS) * each, "bfloat16")
    wrapper = lab.call("flashinfer.attention.prims_ts:BatchDecodePagedTSWrapper", kv_layout="HND")
    sizes = (len(LENGTHS), _HEADS, 2, _SIZE, pages.size, 512)
    settings = {"max_q_len": each, "q_dtype": query.dtype, "mask_type": mask_type, "window_left": window_left}
    lab.call(wrapper.plan, query.device, *sizes, **settings)
    by_request, out = (tensor.unflatten(0, (-1, each)) for tensor in (query, out))
    tensors = (by_request, _cache(pages, "bfloat16"), ints(LENGTHS), pages.table())
    lab.call(wrapper.run, *tensors, softmax_scale=_SCALE, out=out)
    return {"out": close(out)}


def span_wrapper(lab: Lab, causal: bool = False, window_left: int = -1) -> Outputs:
    """The first request's tokens 60 to 159 all see each other."""
    pages, spans = lab.pages(16), [[-1, -1]] * sum(PREFILLS)
    spans[11:111] = [[60, 159]] * 100
    kind = "flashinfer:BatchPrefillWithCausalBidirectionalRangesWrapper"
    wrapper = lab.call(kind, lab.workspace(), "NHD", head_dim_qk=_SIZE, head_dim_vo=_SIZE)
    lab.call(
        wrapper.plan,
        qo_indptr=starts(PREFILLS, "cpu"),
        paged_kv_indptr=starts([len(row) for row in pages.owned], "cpu"),
        paged_kv_indices=ints([number for row in pages.owned for number in row]),
        paged_kv_last_page_len=ints([(length - 1) % 16 + 1 for length in LENGTHS], device="cpu"),
        num_qo_heads=_HEADS,
        num_kv_heads=2,
        head_dim_qk=_SIZE,
        page_size=16,
        causal=causal,
        sm_scale=_SCALE,
    )
    query, out = _query_and_out(lab, sum(PREFILLS), "bfloat16")
    windows = {"causal_window_left": window_left, "range_window_left": window_left + 1}
    lab.call(wrapper.run, query, _cache(pages, "bfloat16", layout="NHD"), ints(spans), out=out, **windows)
    return {"out": close(out)}


def replayed_decode_wrapper(lab: Lab) -> Outputs:
    """It is captured on one page a request. Then its buffers are refilled, and it is planned the fast way."""
    pages, requests = lab.pages(16), len(LENGTHS)
    cache = _cache(pages, "bfloat16", layout="NHD")
    query, out = _query_and_out(lab, requests, "bfloat16")
    owned = [number for row in pages.owned for number in row]
    buffers = {
        "indptr": starts([1] * requests),
        "indices": ints(owned),
        "last_page_len": ints([1] * requests),
    }
    wrapper = lab.call(
        "flashinfer:BatchDecodeWithPagedKVCacheWrapper",
        lab.workspace(),
        "NHD",
        use_cuda_graph=True,
        use_tensor_cores=True,
        **{f"paged_kv_{name}_buffer": buffer for name, buffer in buffers.items()},
    )

    def plan() -> dict[str, Any]:
        return {
            "indptr": buffers["indptr"].cpu(),
            "indices": buffers["indices"],
            "last_page_len": buffers["last_page_len"].cpu(),
            "num_qo_heads": _HEADS,
            "num_kv_heads": 2,
            "head_dim": _SIZE,
            "page_size": 16,
            "sm_scale": _SCALE,
            "q_data_type": torch.bfloat16,
            "kv_data_type": torch.bfloat16,
        }

    lab.call(wrapper.plan, **plan(), o_data_type=torch.bfloat16)
    lab.call(wrapper.run, query, cache, out=out)  # so that nothing is built during the capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        wrapper.run(query, cache, out=out)
    buffers["indptr"].copy_(starts([len(row) for row in pages.owned]))
    buffers["last_page_len"].copy_(ints([(length - 1) % 16 + 1 for length in LENGTHS]))
    lab.call("flashinfer.decode:fast_decode_plan", wrapper, **plan())
    lab.call(graph.replay)
    return {"out": close(out)}


def ragged_wrapper(lab: Lab, for_mla: bool, causal: bool = True, dtype: str = "bfloat16") -> Outputs:
    """MLA's prefill on Blackwell plans from device tensors. Context parallelism plans from the host's."""
    pages, queries = lab.pages(16), LENGTHS if causal else PREFILLS
    heads, kv_heads, key_size, value_size = (16, 16, 192, 128) if for_mla else (_HEADS, 2, _SIZE, _SIZE)
    backend, device = ("cutlass", "cuda") if for_mla else ("auto", "cpu")
    kind = "flashinfer:BatchPrefillWithRaggedKVCacheWrapper"
    wrapper = lab.call(kind, lab.workspace(), "NHD", backend=backend)
    lab.call(
        wrapper.plan,
        qo_indptr=starts(queries, device),
        kv_indptr=starts(LENGTHS, device),
        num_qo_heads=heads,
        num_kv_heads=kv_heads,
        head_dim_qk=key_size,
        head_dim_vo=value_size,
        causal=causal,
        sm_scale=softmax_scale(key_size),
        window_left=-1,
        **_PLANNED,
    )
    out, lse = lab.call(
        wrapper.run,
        q=lab.normal(sum(queries), heads, key_size, dtype=dtype),
        k=pages.ragged(kv_heads, key_size, dtype=dtype),
        v=pages.ragged(kv_heads, value_size, dtype=dtype),
        return_lse=True,
    )
    return {"out": close(out), "lse": close(lse)}
