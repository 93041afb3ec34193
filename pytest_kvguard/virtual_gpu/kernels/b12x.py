"""b12x's paged attention, for compute capability 12. A plan fixes only a batch's shape."""

import contextlib
import pkgutil
import sys
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Self

import torch
from torch import Tensor

from pytest_kvguard.support.patching import returns
from pytest_kvguard.virtual_gpu import launches
from pytest_kvguard.virtual_gpu.kernels import paged, rules, target
from pytest_kvguard.virtual_gpu.kernels.registry import Kernels

KERNEL = "b12x's paged attention"
_GETTER = "vllm.utils.b12x:get_b12x_paged_attention"
# These size only scratch space, which the reference does without.
_SCRATCH = SimpleNamespace(max_work_items=1, max_partial_rows=0, representative_cache_seqlen=1, nbytes=256)
decode_graph_capacity = extend_graph_capacity = verify_graph_capacity = returns(_SCRATCH)
decode_graph_scratch_envelope = returns(_SCRATCH)
compile = returns()


@dataclass(frozen=True, kw_only=True)
class Caps:
    device: torch.device
    mode: str
    dtype: torch.dtype
    kv_dtype: torch.dtype
    num_q_heads: int
    num_kv_heads: int
    head_dim_qk: int
    head_dim_vo: int
    page_size: int
    max_total_q: int
    max_batch: int
    max_page_table_width: int
    max_work_items: int
    max_partial_rows: int
    num_cache_pages: int
    use_cuda_graph: bool = False
    copy_runtime_metadata: bool = True


@dataclass(frozen=True)
class _Shape:
    """What a plan was prepared for."""

    requests: int
    tokens: int
    columns: int
    window_left: int


class Plan:
    layout = _SCRATCH

    def __init__(self, caps: Caps) -> None:
        target.require_generation(KERNEL, 12)
        rules.require_one_of(KERNEL, "mode", caps.mode, ("decode", "extend", "verify"))
        rules.require_one_of(KERNEL, "dtype", caps.dtype, rules.HALVES)
        rules.require_one_of(KERNEL, "kv_dtype", caps.kv_dtype, (*rules.HALVES, rules.FP8))
        rules.require_one_of(KERNEL, "the page size", caps.page_size, (64, 128))
        rules.require_grouped_heads(KERNEL, caps.num_q_heads, caps.num_kv_heads)
        rules.refuse_unknown(KERNEL, {"use_cuda_graph": caps.use_cuda_graph}, {"use_cuda_graph": True})
        self.caps = caps
        self._shape: _Shape | None = None

    def prepare_decode_graph_replay_state(
        self, *, batch: int, max_page_table_width: int, window_left: int = -1, **_capacities: int
    ) -> Self:
        rules.require_one_of(KERNEL, "the mode of a decode plan", self.caps.mode, ["decode"])
        rules.require_one_of(KERNEL, "batch", batch, [self.caps.max_batch])
        return self._prepared(_Shape(batch, batch, max_page_table_width, window_left))

    def prepare_graph_replay_state(
        self, *, page_table: Tensor, active_total_q: int, window_left: int = -1, **_lengths: Tensor
    ) -> Self:
        rules.require_one_of(KERNEL, "the mode of this plan", self.caps.mode, ("extend", "verify"))
        return self._prepared(_Shape(len(page_table), active_total_q, page_table.shape[1], window_left))

    def _prepared(self, shape: _Shape) -> Self:
        rules.require(not torch.cuda.is_current_stream_capturing(), KERNEL, "a capture cannot prepare a plan")
        rules.require_within(KERNEL, "max_batch", self.caps.max_batch, [shape.requests])
        rules.require_within(KERNEL, "max_total_q", self.caps.max_total_q, [shape.tokens])
        rules.require_within(KERNEL, "max_page_table_width", self.caps.max_page_table_width, [shape.columns])
        self._shape = shape
        return self

    def bind(
        self, *, scratch: Tensor, window_left: int = -1, active_total_q: int | None = None, **tensors: Any
    ) -> dict[str, Any]:
        caps, shape = self.caps, self._shape
        rules.require(shape, KERNEL, "its plan was not prepared")
        assert shape is not None
        q, table = tensors["q"], tensors["page_table"]
        rules.require_one_of(KERNEL, "window_left", window_left, [shape.window_left])
        rules.require_dtype(KERNEL, caps.dtype, q=q)
        rules.require_shape(KERNEL, (len(q), caps.num_q_heads, caps.head_dim_qk), q=q)
        rules.output(KERNEL, tensors["output"], (len(q), caps.num_q_heads, caps.head_dim_vo), caps.dtype)
        for name, size in (("k_cache", caps.head_dim_qk), ("v_cache", caps.head_dim_vo)):
            cache = {name: tensors[name]}
            rules.require_dtype(KERNEL, caps.kv_dtype, **cache)
            rules.require_shape(
                KERNEL, (len(tensors[name]), caps.page_size, caps.num_kv_heads, size), **cache
            )
        rules.require_shape(KERNEL, (shape.requests, min(table.shape[1], shape.columns)), page_table=table)
        rules.require_shape(KERNEL, [shape.requests], cache_seqlens=tensors["cache_seqlens"])
        rules.require_shape(KERNEL, [shape.requests + 1], cu_seqlens_q=tensors["cu_seqlens_q"])
        rules.require_within(KERNEL, "the plan's token count", shape.tokens, [active_total_q or 0])
        if caps.mode == "decode":
            rules.require_one_of(KERNEL, "the tokens of a decode", len(q), [shape.tokens])
        return {**tensors, "shape": shape, "is_decode": caps.mode == "decode"}


def _attend(
    *,
    shape: _Shape,
    is_decode: bool,
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    output: Tensor,
    page_table: Tensor,
    cache_seqlens: Tensor,
    cu_seqlens_q: Tensor,
    attention_sink_bias: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    **others: Any,
) -> None:
    rules.require_indices(
        KERNEL, page_table=page_table, cache_seqlens=cache_seqlens, cu_seqlens_q=cu_seqlens_q
    )
    rules.require_dtype(KERNEL, torch.float32, k_descale=k_descale, v_descale=v_descale)
    rules.require_shape(KERNEL, [shape.requests], k_descale=k_descale, v_descale=v_descale)
    rules.require_shape(KERNEL, [q.shape[1]], attention_sink_bias=attention_sink_bias)
    rules.refuse_unknown(KERNEL, others)
    rows = paged.spans_within(KERNEL, "cu_seqlens_q", cu_seqlens_q, q=q)
    rules.require_within(KERNEL, "the plan's token count", shape.tokens, [rows[-1].stop])
    rules.require_within(KERNEL, "a decode's query", 1 if is_decode else None, paged.sizes(rows))

    def read(cache: Tensor, scales: Tensor | None) -> list[Tensor]:
        contexts = paged.read_requests(KERNEL, cache, page_table, cache_seqlens.tolist())
        return [each.float() * (1 if scales is None else scales[row]) for row, each in enumerate(contexts)]

    contexts = zip(read(k_cache, k_descale), read(v_cache, v_descale), strict=True)
    scale, variant = q.shape[-1] ** -0.5, paged.Variant(sinks=attention_sink_bias)
    paged.attend_batch(q, rows, contexts, output, scale, True, shape.window_left, variant=variant)


plan = Plan


def run(*, binding: dict[str, Any]) -> None:
    launches.launch(_attend, **binding)


def is_supported() -> bool:
    return torch.cuda.get_device_capability() in ((12, 0), (12, 1))


def register(kernels: Kernels) -> None:
    """This module takes the library's place, where there is one."""
    with contextlib.suppress(ImportError, AttributeError):
        if pkgutil.resolve_name(_GETTER)():
            kernels.replace(_GETTER, launches.on_host(returns(sys.modules[__name__])))
