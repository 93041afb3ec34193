"""FlashInfer's wrappers, which plan and then run. Its kernels that need no plan are in trtllm.py."""

import copy
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from pytest_kvguard.domain.errors import MissingKernelError
from pytest_kvguard.support.patching import returns
from pytest_kvguard.virtual_gpu import launches, streams, work
from pytest_kvguard.virtual_gpu.kernels import paged, releases, rules, target
from pytest_kvguard.virtual_gpu.kernels.registry import Kernels
from pytest_kvguard.virtual_gpu.kernels.trtllm import (
    LOG2_E,
    UNIT_SCALES,
    Cache,
    keys_and_values,
    trtllm_context,
    trtllm_decode,
    trtllm_ragged,
    xqa_decode,
)
from pytest_kvguard.virtual_gpu.placement import ON_HOST, place_of

DataType = torch.dtype | str

_LAST_UNGUARDED_PREFILL = (0, 7, 2)


def _dtype(named: DataType) -> torch.dtype:
    return getattr(torch, named) if isinstance(named, str) else named


class _Wrapper:
    """A plan keeps copies of its indices, as the real one does, so a stale plan stays stale."""

    kernel: str
    _make_plan: Callable[..., None]
    _run_plan: Callable[..., Any]
    _backends: tuple[str, ...] = ("auto", "fa2", "fa3")
    _sinks: Tensor | None = None

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        *_graph_buffers: Any,
        backend: str = "auto",
        use_cuda_graph: bool = False,
        use_tensor_cores: bool = False,
        **others: Any,
    ) -> None:
        if backend not in self._backends:
            raise MissingKernelError(f"{self.kernel} with the backend {backend}")
        settings = {name: value for name, value in others.items() if not name.endswith(("_buf", "_buffer"))}
        rules.refuse_unknown(self.kernel, settings)
        has_workspace = isinstance(float_workspace_buffer, Tensor) and float_workspace_buffer.numel()
        rules.require(has_workspace, self.kernel, "it needs a float_workspace_buffer")
        rules.require_one_of(self.kernel, "kv_layout", kv_layout, ("NHD", "HND"))
        self._layout, self._backend, self._is_planned = kv_layout, backend, False
        self.is_cuda_graph_enabled = use_cuda_graph
        self._pinned_plan = torch.zeros(1, dtype=torch.int64)

    def plan(self, *args: Any, **kwargs: Any) -> None:
        totals = [*args[:1], *(value for name, value in kwargs.items() if name.endswith("indptr"))]
        with work.Unseen():  # reading the device's page numbers here is no wait of the real one's
            self._make_plan(*args, **kwargs)
            is_from_device = any(place_of(each) not in ON_HOST for each in totals)
        if is_from_device:
            streams.host_waits(f"{self.kernel}.plan")
        if not self._guards_pinned_plan():
            with work.Unseen():
                self._pinned_plan += 1
                streams.reads(self._pinned_plan, f"the upload of {self.kernel}'s last plan")

    def _guards_pinned_plan(self) -> bool:
        """A plan is sent from a pinned buffer. Later prefill wrappers wait before they write it again."""
        return not releases.is_at_most(releases.FLASHINFER, _LAST_UNGUARDED_PREFILL)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """A graph keeps the plan that it was captured with."""
        return launches.launch(copy.copy(self)._run_plan, *args, **kwargs)

    def _plan(
        self,
        rows: list[slice],
        *,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        head_dim_vo: int | None = None,
        q_data_type: DataType = "float16",
        kv_data_type: DataType | None = None,
        o_data_type: DataType | None = None,
        sm_scale: float | None = None,
        causal: bool = False,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        **others: Any,
    ) -> None:
        kernel = f"{self.kernel}.plan"
        self._q_dtype = _dtype(q_data_type)
        self._kv_dtype, self._out_dtype = (
            _dtype(kv_data_type or q_data_type),
            _dtype(o_data_type or q_data_type),
        )
        rules.require_one_of(
            kernel, "q_data_type", self._q_dtype, (*rules.HALVES, rules.FP8, torch.float8_e5m2)
        )
        rules.require_grouped_heads(kernel, num_qo_heads, num_kv_heads)
        rules.require(all(size >= 0 for size in paged.sizes(rows)), kernel, "qo_indptr must not fall")
        rules.refuse_unknown(kernel, others, {"pos_encoding_mode": "NONE"})
        self._rows, self._heads = rows, (num_qo_heads, num_kv_heads)
        self._head_sizes = (head_dim_qk, head_dim_qk, head_dim_vo or head_dim_qk)
        # vLLM checks these against its own settings.
        self._sm_scale = head_dim_qk**-0.5 if sm_scale is None else sm_scale
        self._causal, self._window_left, self._logits_soft_cap = causal, window_left, logits_soft_cap or 0.0
        self._is_planned = True

    def _require_prefill_head_sizes(self) -> None:
        if self._backend in ("auto", "fa2") and target.is_newer(target.FLASHINFER):
            for size in self._head_sizes:
                rules.require_multiple(f"{self.kernel}.plan", "a head size", size, 64)

    def _require_as_planned(self, q: Tensor, keys: Tensor, values: Tensor) -> None:
        """`keys` and `values` end in (heads, size)."""
        kernel = f"{self.kernel}.run"
        rules.require(self._is_planned, kernel, "there is no plan")
        for what, planned, found in (
            ("a query of", self._q_dtype, q.dtype),
            ("keys of", self._kv_dtype, keys.dtype),
            ("values of", self._kv_dtype, values.dtype),
            ("a token count of", self._rows[-1].stop if self._rows else 0, len(q)),
            ("heads", self._heads, (q.shape[1], keys.shape[-2])),
        ):
            rules.require(planned == found, kernel, f"planned for {what} {planned}, but run with {found}")
        rules.refuse_packed(kernel, keys.dtype)
        sizes = (q.shape[-1], keys.shape[-1], values.shape[-1])
        rules.require(
            sizes == self._head_sizes,
            kernel,
            f"planned for head sizes {self._head_sizes}, but run with {sizes}",
        )
        rules.require_last_contiguous(kernel, q=q, keys=keys, values=values)

    def _visible(self, _request: int, row: slice, keys: int) -> Tensor | None:
        return paged.visibility(row.stop - row.start, keys, self._causal, self._window_left)

    def _run(
        self,
        q: Tensor,
        contexts: list[tuple[Tensor, Tensor]],
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        q_scale: float | None = None,
        k_scale: float | None = None,
        v_scale: float | None = None,
        **others: Any,
    ) -> Tensor | tuple[Tensor, Tensor]:
        kernel = f"{self.kernel}.run"
        out = rules.output(kernel, out, (*q.shape[:2], self._head_sizes[-1]), self._out_dtype)
        neutral = {**UNIT_SCALES, "window_left": self._window_left, "lse_base": "log2", "lse_layout": "NH"}
        rules.refuse_unknown(kernel, {**others, "lse": lse is not None and not return_lse}, neutral)
        scale = self._sm_scale * (q_scale or 1) * (k_scale or 1)
        variant = paged.Variant(self._logits_soft_cap, self._sinks, v_scale or 1)
        log_totals = paged.attend_in_sight(q, self._rows, contexts, out, scale, self._visible, variant)
        if not return_lse:
            return out
        return out, rules.output(kernel, lse, q.shape[:2], torch.float32).copy_(log_totals * LOG2_E)


class RaggedPrefill(_Wrapper):
    kernel = "BatchPrefillWithRaggedKVCacheWrapper"
    _backends = (*_Wrapper._backends, "cutlass")

    @rules.in_order(
        "self qo_indptr kv_indptr num_qo_heads num_kv_heads head_dim_qk head_dim_vo custom_mask "
        "packed_custom_mask causal pos_encoding_mode use_fp16_qk_reduction window_left logits_soft_cap "
        "sm_scale rope_scale rope_theta q_data_type kv_data_type o_data_type non_blocking"
    )
    def _make_plan(self, qo_indptr: Tensor, kv_indptr: Tensor, **settings: Any) -> None:
        rules.require_shape(f"{self.kernel}.plan", qo_indptr.shape, kv_indptr=kv_indptr)
        self._kv_indptr = kv_indptr.clone()
        self._plan(paged.spans(qo_indptr), **settings)
        self._require_prefill_head_sizes()

    def _run_plan(self, q: Tensor, k: Tensor, v: Tensor, **rest: Any) -> Tensor | tuple[Tensor, Tensor]:
        if self._layout == "HND":
            k, v = k.transpose(0, 1), v.transpose(0, 1)
        self._require_as_planned(q, k, v)
        spans = paged.spans_within(f"{self.kernel}.run", "kv_indptr", self._kv_indptr, k=k, v=v)
        return self._run(q, [(k[span], v[span]) for span in spans], **rest)


class _PagedWrapper(_Wrapper):
    def _plan_pages(
        self,
        requests: int,
        indptr: Tensor,
        indices: Tensor,
        last_page_len: Tensor,
        page_size: int,
        seq_lens: Tensor | None,
    ) -> None:
        kernel = f"{self.kernel}.plan"
        rules.require_dtype(kernel, torch.int32, indptr=indptr, indices=indices, last_page_len=last_page_len)
        rules.require_shape(kernel, [requests + 1], indptr=indptr)
        rules.require_shape(kernel, [requests], last_page_len=last_page_len)
        self._page_size = page_size
        self._pages = [
            indices[span].clone() for span in paged.spans_within(kernel, "indptr", indptr, indices=indices)
        ]
        self._lengths = ((indptr.diff() - 1).clamp(min=0) * page_size + last_page_len).tolist()
        # The work is shared out by seq_lens, and done by the pages.
        stated = self._lengths if seq_lens is None else seq_lens.tolist()
        rules.require(
            stated == self._lengths, kernel, f"seq_lens {stated} differ from the pages' {self._lengths}"
        )

    def _run_plan(self, q: Tensor, paged_kv_cache: Cache, **rest: Any) -> Tensor | tuple[Tensor, Tensor]:
        kernel = f"{self.kernel}.run"
        keys, values = keys_and_values(kernel, paged_kv_cache, self._layout)
        self._require_as_planned(q, keys, values)
        rules.require(
            keys.shape[1] == self._page_size,
            kernel,
            f"planned for pages of {self._page_size}, but the cache has pages of {keys.shape[1]}",
        )
        contexts = [
            (paged.read_pages(kernel, keys, pages, length), paged.read_pages(kernel, values, pages, length))
            for pages, length in zip(self._pages, self._lengths, strict=True)
        ]
        return self._run(q, contexts, **rest)


class PagedPrefill(_PagedWrapper):
    kernel = "BatchPrefillWithPagedKVCacheWrapper"

    @rules.in_order(
        "self qo_indptr paged_kv_indptr paged_kv_indices paged_kv_last_page_len num_qo_heads num_kv_heads "
        "head_dim_qk page_size head_dim_vo custom_mask packed_custom_mask causal pos_encoding_mode "
        "use_fp16_qk_reduction sm_scale window_left logits_soft_cap rope_scale rope_theta q_data_type "
        "kv_data_type o_data_type non_blocking"
    )
    def _make_plan(
        self,
        qo_indptr: Tensor,
        paged_kv_indptr: Tensor,
        paged_kv_indices: Tensor,
        paged_kv_last_page_len: Tensor,
        page_size: int,
        seq_lens: Tensor | None = None,
        block_tables: Tensor | None = None,
        **settings: Any,
    ) -> None:
        rows = paged.spans(qo_indptr)
        self._plan_pages(
            len(rows), paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len, page_size, seq_lens
        )
        if block_tables is not None:
            self._require_same_pages(block_tables)
        self._plan(rows, **settings)
        self._require_prefill_head_sizes()

    def _require_same_pages(self, table: Tensor) -> None:
        """Some of the kernels that `auto` may pick read the table, and the others the list of pages."""
        kernel = f"{self.kernel}.plan"
        rules.require_rows(kernel, len(self._pages), block_tables=table)
        for row, pages in zip(table, self._pages, strict=False):
            agree = row[: len(pages)].tolist() == pages.tolist()
            rules.require(agree, kernel, "block_tables differs from paged_kv_indices")


class SinkPrefill(PagedPrefill):
    """Its kernel is built when it is made. It has no soft cap, and takes its scale with each run."""

    kernel = "BatchAttentionWithAttentionSinkWrapper"

    def __init__(
        self,
        *args: Any,
        q_data_type: torch.dtype = torch.bfloat16,
        kv_data_type: torch.dtype = torch.bfloat16,
        head_dim_qk: int = 128,
        head_dim_vo: int = 128,
        window_left: int = -1,
        **others: Any,
    ) -> None:
        super().__init__(*args, **others)
        if q_data_type not in rules.HALVES:
            raise MissingKernelError(f"{self.kernel} with a query of {q_data_type}")
        self._built = (q_data_type, kv_data_type, head_dim_qk, head_dim_vo, window_left >= 0)

    def _run_plan(  # type: ignore[override]
        self, q: Tensor, paged_kv_cache: Cache, sinks: Tensor, sm_scale: float, **rest: Any
    ) -> Tensor | tuple[Tensor, Tensor]:
        kernel = f"{self.kernel}.run"
        rules.require(self._is_planned, kernel, "there is no plan")
        planned = (self._q_dtype, self._kv_dtype, *self._head_sizes[1:], self._window_left >= 0)
        rule = f"built for dtypes, head sizes and a window of {self._built}, but planned for {planned}"
        rules.require(planned == self._built, kernel, rule)
        rules.require_dtype(kernel, torch.float32, sinks=sinks)
        rules.require_shape(kernel, [q.shape[1]], sinks=sinks)
        rules.require_contiguous(kernel, sinks=sinks)
        rules.require_one_of(kernel, "o_data_type", self._out_dtype, (self._q_dtype,))
        self._sinks, self._sm_scale, self._logits_soft_cap = sinks, sm_scale, 0.0  # on this run's own copy
        return super()._run_plan(q, paged_kv_cache, **rest)


class SpanPrefill(PagedPrefill):
    """Causal, but each token also sees a span of keys, such as its image's. It is built when it is made."""

    kernel = "BatchPrefillWithCausalBidirectionalRangesWrapper"

    def __init__(
        self,
        *args: Any,
        q_data_type: torch.dtype = torch.bfloat16,
        kv_data_type: torch.dtype = torch.bfloat16,
        o_data_type: torch.dtype | None = None,
        head_dim_qk: int = 128,
        head_dim_vo: int = 128,
        v_sf_swizzled: bool = False,  # vLLM looks for it by name
        **others: Any,
    ) -> None:
        super().__init__(*args, **others, v_sf_swizzled=v_sf_swizzled)
        self._built: dict[str, Any] = {
            "q_data_type": q_data_type,
            "kv_data_type": kv_data_type,
            "o_data_type": o_data_type or q_data_type,
            "head_dim_qk": head_dim_qk,
            "head_dim_vo": head_dim_vo,
            "causal": False,
            "window_left": -1,
        }

    def _plan(self, rows: list[slice], **settings: Any) -> None:
        for name, built in self._built.items():
            rules.require_one_of(f"{self.kernel}.plan", name, settings.get(name, built), [built])
        rules.require(not settings.get("logits_soft_cap"), f"{self.kernel}.plan", "it takes no soft cap")
        super()._plan(rows, **settings | self._built)

    def _run_plan(  # type: ignore[override]
        self,
        q: Tensor,
        paged_kv_cache: Cache,
        bidirectional_ranges: Tensor,
        causal_window_left: int = -1,
        range_window_left: int = -1,
        **rest: Any,
    ) -> Tensor | tuple[Tensor, Tensor]:
        rules.require_indices(f"{self.kernel}.run", bidirectional_ranges=bidirectional_ranges)
        rules.require_shape(f"{self.kernel}.run", (len(q), 2), bidirectional_ranges=bidirectional_ranges)
        self._spans, self._windows = bidirectional_ranges, (causal_window_left, range_window_left)
        return super()._run_plan(q, paged_kv_cache, **rest)

    def _visible(self, _request: int, row: slice, keys: int) -> Tensor:
        (first, last), (window, span_window) = self._spans[row].T[..., None], self._windows
        positions = torch.arange(keys)
        distance = positions[keys - (row.stop - row.start) :, None] - positions
        in_order = (distance >= 0) & (distance <= (window if window >= 0 else keys))
        in_span = (first <= positions) & (positions <= last)
        return in_order.logical_or(in_span & (distance < (span_window if span_window > 0 else keys)))


class PagedDecode(_PagedWrapper):
    """With `use_cuda_graph`, a run reads the buffers that the wrapper was made with, and the latest plan."""

    kernel = "BatchDecodeWithPagedKVCacheWrapper"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        names = [f"paged_kv_{name}_buffer" for name in ("indptr", "indices", "last_page_len")]
        self._buffers: list[Tensor] = [kwargs[name] for name in names if kwargs.get(name) is not None]
        has_buffers = len(self._buffers) == len(names)
        rules.require(has_buffers or not self.is_cuda_graph_enabled, self.kernel, "a graph needs its buffers")

    def _guards_pinned_plan(self) -> bool:
        return False

    def run(self, *args: Any, **kwargs: Any) -> Any:
        if not self.is_cuda_graph_enabled:
            return super().run(*args, **kwargs)
        return launches.launch(self._run_from_buffers, self._buffers, *args, **kwargs)

    def _run_from_buffers(self, buffers: list[Tensor], *args: Any, **kwargs: Any) -> Any:
        kernel, (indptr, indices, last_page_len) = f"{self.kernel}.run", buffers
        rules.require(self._is_planned, kernel, "there is no plan")
        current = copy.copy(self)
        current._plan_pages(len(last_page_len), indptr, indices, last_page_len, self._page_size, None)
        planned, held = ([len(pages) for pages in each._pages] for each in (self, current))
        rule = f"stale plan: it was made for requests of {planned} pages, but its buffers hold {held}"
        rules.require(planned == held, kernel, rule)
        return current._run_plan(*args, **kwargs)

    @rules.in_order(
        "self indptr indices last_page_len num_qo_heads num_kv_heads head_dim page_size pos_encoding_mode "
        "window_left logits_soft_cap q_data_type kv_data_type o_data_type data_type sm_scale rope_scale "
        "rope_theta non_blocking block_tables seq_lens fixed_split_size disable_split_kv"
    )
    def _make_plan(
        self,
        indptr: Tensor,
        indices: Tensor,
        last_page_len: Tensor,
        head_dim: int,
        page_size: int,
        data_type: DataType | None = None,
        seq_lens: Tensor | None = None,
        q_len_per_req: int = 1,
        fills_buffers: bool = True,
        **settings: Any,
    ) -> None:
        if self.is_cuda_graph_enabled:
            kernel = f"{self.kernel}.plan"
            rules.require_shape(kernel, self._buffers[-1].shape, last_page_len=last_page_len)
            rules.require_rows(kernel, len(indices), paged_kv_indices_buffer=self._buffers[1])
        if self.is_cuda_graph_enabled and fills_buffers:
            for buffer, values in zip(self._buffers, (indptr, indices, last_page_len), strict=True):
                buffer[: len(values)] = values.clone()
        settings["q_data_type"] = settings.get("q_data_type", "float16") or data_type
        settings["kv_data_type"] = settings.get("kv_data_type") or data_type
        self._plan_pages(len(last_page_len), indptr, indices, last_page_len, page_size, seq_lens)
        rows = paged.even_rows(len(last_page_len), q_len_per_req)
        self._plan(rows, head_dim_qk=head_dim, causal=True, **settings)


@launches.on_host
def fast_decode_plan(wrapper: PagedDecode, *args: Any, **kwargs: Any) -> None:
    """It leaves the buffers to its caller, and keeps the first plan's output type."""
    wrapper.plan(*args, **kwargs, o_data_type=wrapper._out_dtype, fills_buffers=False)


def _refuse_to_build(module: Any) -> NoReturn:
    """Where a compiler is installed, FlashInfer would spend minutes on a kernel that cannot run."""
    raise MissingKernelError(f"FlashInfer's {module.name}")


def register(kernels: Kernels) -> None:
    kernels.replace("flashinfer.jit.core:JitSpec.build_and_load", _refuse_to_build)
    kernels.replace("flashinfer.decode:fast_decode_plan", fast_decode_plan)
    kernels.replace("flashinfer.prefill:trtllm_batch_context_with_kv_cache", trtllm_context)
    kernels.replace("flashinfer.prefill:trtllm_ragged_attention_deepseek", trtllm_ragged)
    kernels.replace("flashinfer.decode:trtllm_batch_decode_with_kv_cache", trtllm_decode)
    kernels.replace("flashinfer.decode:xqa_batch_decode_with_kv_cache", xqa_decode)
    kernels.replace("vllm.utils.flashinfer:flashinfer_xqa_batch_decode_with_kv_cache", xqa_decode)
    kernels.replace("flashinfer:BatchPrefillWithRaggedKVCacheWrapper", RaggedPrefill)
    kernels.replace("flashinfer:BatchPrefillWithPagedKVCacheWrapper", PagedPrefill)
    kernels.replace("flashinfer:BatchAttentionWithAttentionSinkWrapper", SinkPrefill)
    kernels.replace("flashinfer:BatchPrefillWithCausalBidirectionalRangesWrapper", SpanPrefill)
    kernels.replace("flashinfer:BatchDecodeWithPagedKVCacheWrapper", PagedDecode)
    kernels.replace("flashinfer.utils:get_device_sm_count", returns(target.PROCESSORS))
