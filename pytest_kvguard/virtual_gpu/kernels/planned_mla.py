"""FlashInfer's MLA wrapper, as Hopper's sparse attention uses it: each token has its own list of slots."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from pytest_kvguard.domain.errors import MissingKernelError
from pytest_kvguard.virtual_gpu import launches, streams, work
from pytest_kvguard.virtual_gpu.kernels import fp8, paged, rules, target
from pytest_kvguard.virtual_gpu.kernels.registry import Kernels

_MOST_WORK = 16384
_KEYS_OF_ONE_WORK = 96  # so that even a short list is split, as a real one is
# The rows of the stand-in's workspace, and the place of each one's offset in the real plan's description.
_QUERY, _LIST, _START, _END, _COUNT = range(5)
_DESCRIBED_AT = {_QUERY: 2, _LIST: 3, _START: 13, _END: 14, _COUNT: 15}
_DESCRIPTION_LENGTH, _GROUPS_AT = 18, 1


class PlannedMla:
    """A run goes by the plan's work items on the device, which vLLM edits with a kernel of its own."""

    kernel = "BatchMLAPagedAttentionWrapper"

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        use_cuda_graph: bool = False,
        backend: str = "auto",
        **buffers: Any,
    ) -> None:
        if backend != "fa3" or not use_cuda_graph:
            raise MissingKernelError(f"{self.kernel}, but for the backend fa3 with use_cuda_graph")
        self._buffers: dict[str, Tensor] = buffers
        self._work = float_workspace_buffer.new_zeros((len(_DESCRIBED_AT), _MOST_WORK), dtype=torch.int32)
        self._planned_backend = SimpleNamespace(_int_workspace_buffer=self._work.view(-1).view(torch.uint8))
        self._plan_info = [0] * _DESCRIPTION_LENGTH
        self._plan_info[_GROUPS_AT] = 1
        for row, place in _DESCRIBED_AT.items():
            self._plan_info[place] = row * _MOST_WORK * self._work.itemsize
        self._is_planned = False

    @rules.in_order(
        "self qo_indptr kv_indptr kv_indices kv_len_arr num_heads head_dim_ckv head_dim_kpe page_size causal "
        "sm_scale q_data_type kv_data_type"
    )
    def plan(
        self,
        *,
        num_heads: int,
        head_dim_ckv: int,
        head_dim_kpe: int,
        page_size: int,
        causal: bool,
        sm_scale: float,
        q_data_type: torch.dtype,
        kv_data_type: torch.dtype,
        **others: Any,
    ) -> None:
        kernel = f"{self.kernel}.plan"
        lists = {name: others.pop(name) for name in ("qo_indptr", "kv_indptr", "kv_indices", "kv_len_arr")}
        target.require_generation(kernel, 9)
        rules.require_dtype(kernel, torch.int32, **lists)
        rules.require_one_of(kernel, "q_data_type", q_data_type, rules.HALVES)
        cache_dtypes = (q_data_type, rules.FP8) if q_data_type == torch.bfloat16 else (q_data_type,)
        rules.require_one_of(kernel, "kv_data_type", kv_data_type, cache_dtypes)
        rules.require_one_of(kernel, "head_dim_ckv", head_dim_ckv, (128, 256, fp8.LATENT))
        rules.require_multiple(kernel, "head_dim_kpe", head_dim_kpe, 64)
        rules.refuse_unknown(kernel, {**others, "causal": causal, "page_size": page_size}, {"page_size": 1})
        streams.host_waits(kernel)  # it reads the range of the device's page numbers
        with work.Unseen():
            self._fill_buffers(lists)
            self._share_out(lists["qo_indptr"], lists["kv_indptr"], lists["kv_len_arr"])
            self._query_shape = (int(lists["qo_indptr"][-1]), num_heads)
        self._sizes, self._dtypes = (head_dim_ckv, head_dim_kpe), (q_data_type, kv_data_type)
        self._scale, self._is_planned = sm_scale, True

    def _fill_buffers(self, lists: dict[str, Tensor]) -> None:
        kernel = f"{self.kernel}.plan"
        for name, values in lists.items():
            buffer = self._buffers.get(name)
            rules.require(buffer is not None, kernel, f"a graph needs a buffer for {name}")
            assert buffer is not None
            if name != "kv_indices":
                rules.require_shape(kernel, buffer.shape, **{name: values})
            rules.require_rows(kernel, len(values), **{f"the buffer for {name}": buffer})
            buffer[: len(values)] = values.clone()

    def _share_out(self, qo_indptr: Tensor, kv_indptr: Tensor, lengths: Tensor) -> None:
        kernel, items = f"{self.kernel}.plan", []
        rules.require(kv_indptr.diff().equal(lengths), kernel, "kv_indptr does not agree with kv_len_arr")
        for row, listed in zip(paged.spans(qo_indptr), paged.spans(kv_indptr), strict=True):
            if row.stop - row.start > 1:
                raise MissingKernelError(f"{self.kernel} with several tokens in a request")
            if row.stop > row.start:
                length = listed.stop - listed.start
                starts = range(0, max(length, 1), _KEYS_OF_ONE_WORK)
                items += [(row.start, listed.start, at, min(at + _KEYS_OF_ONE_WORK, length)) for at in starts]
        if len(items) > _MOST_WORK:
            raise MissingKernelError(f"{self.kernel} with {len(items)} pieces of work")
        self._work[:_COUNT, : len(items)] = torch.tensor(items, dtype=torch.int32).view(-1, _COUNT).T
        self._work[_COUNT, self._plan_info[_GROUPS_AT]] = len(items)

    def run(
        self,
        q_nope: Tensor,
        q_pe: Tensor,
        ckv_cache: Tensor,
        kpe_cache: Tensor,
        *,
        ckv_scale: float | None = None,
        ckv_scale_arr: Tensor | None = None,  # vLLM looks for it by name
        kpe_scale: float | None = None,
        **others: Any,
    ) -> Tensor:
        kernel = f"{self.kernel}.run"
        rules.require(self._is_planned, kernel, "there is no plan")
        rules.refuse_unknown(kernel, {**others, "ckv_scale_arr": ckv_scale_arr is not None})
        rules.require_dtype(kernel, self._dtypes[0], q_nope=q_nope, q_pe=q_pe)
        rules.require_dtype(kernel, self._dtypes[1], ckv_cache=ckv_cache, kpe_cache=kpe_cache)
        for size, query, cache in zip(self._sizes, (q_nope, q_pe), (ckv_cache, kpe_cache), strict=True):
            rules.require_shape(kernel, (*self._query_shape, size), query=query)
            rules.require_shape(kernel, (len(ckv_cache), 1, size), cache=cache)
        has_scales = {scale is not None for scale in (ckv_scale, kpe_scale)}
        rules.require(
            has_scales == {ckv_cache.dtype == rules.FP8}, kernel, "both scales go with an fp8 cache"
        )
        scales = (ckv_scale or 1.0, kpe_scale or 1.0)
        listed = self._buffers["kv_indices"]
        return launches.launch(
            _run_work, self._work, listed, (q_nope, q_pe), (ckv_cache, kpe_cache), scales, self._scale
        )


def _run_work(
    items: Tensor,
    listed: Tensor,
    queries: tuple[Tensor, Tensor],
    caches: tuple[Tensor, Tensor],
    scales: tuple[float, float],
    scale: float,
) -> Tensor:
    kernel, query = f"{PlannedMla.kernel}.run", torch.cat(queries, dim=-1)
    out = rules.output(kernel, None, queries[0].shape, query.dtype)
    pieces: dict[int, list[Tensor]] = {}
    for token, first, start, end in items[:_COUNT, : int(items[_COUNT, 1])].T.tolist():
        rules.require(0 <= token < len(query), kernel, f"the plan has work for token {token} of {len(query)}")
        rules.require_rows(kernel, first + end, kv_indices=listed)
        pieces.setdefault(token, []).append(listed[first + start : first + end])

    def latents(slots: Tensor) -> Tensor:
        parts = (paged.read_pages(kernel, cache, slots, len(slots)) for cache in caches)
        return torch.cat([part.float() * each for part, each in zip(parts, scales, strict=True)], dim=-1)

    rows = [slice(token, token + 1) for token in pieces]
    paged.attend_latents(query, rows, (latents(torch.cat(each)) for each in pieces.values()), out, scale)
    return out


def register(kernels: Kernels) -> None:
    kernels.replace("flashinfer.mla:BatchMLAPagedAttentionWrapper", PlannedMla)
