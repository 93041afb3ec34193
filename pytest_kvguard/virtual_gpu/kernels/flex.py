"""Compiled FlexAttention. Uncompiled, torch ignores the block list, which would hide a wrong table."""

import sys
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask

from pytest_kvguard.domain.errors import MissingKernelError
from pytest_kvguard.support.patching import around, need
from pytest_kvguard.virtual_gpu.kernels import paged, rules
from pytest_kvguard.virtual_gpu.kernels.registry import Kernels

KERNEL = "flex_attention"
_MODULE = "vllm.v1.attention.backends.flex_attention"
_WHOLE = 1 << 30  # torch's block size for a mask that fits any length


def _listed(counts: Tensor | None, indices: Tensor | None, row: int) -> Tensor:
    if counts is None or indices is None:
        return torch.empty(0, dtype=torch.int64)
    # The kernel goes by the count, even past the tensor's width, which a graph froze at its capture.
    listed, count = indices[0, 0, row], int(counts[0, 0, row])
    rules.require_storage(KERNEL, [count], kv_indices=listed)
    return listed.as_strided([count], listed.stride()).long()


def _require_heads(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> None:
    rules.require_dimensions(KERNEL, 4, query=query, key=key, value=value)
    rules.require(
        enable_gqa or query.shape[1] == key.shape[1], KERNEL, "head counts differ without enable_gqa"
    )
    rules.require_grouped_heads(KERNEL, query.shape[1], key.shape[1])
    rules.require_shape(KERNEL, (*value.shape[:-1], query.shape[-1]), key=key)
    rules.require(min(query.shape[-1], value.shape[-1]) >= 16, KERNEL, "heads must be at least 16 wide")


def _require_mask(block_mask: Any, lengths: tuple[int, int], tiles: dict[str, Any]) -> None:
    made_for = tuple(block_mask.seq_lengths)
    rules.require(
        made_for == lengths or tuple(block_mask.BLOCK_SIZE) == (_WHOLE, _WHOLE),
        KERNEL,
        f"the block mask was made for query and key lengths of {made_for}, but the call has {lengths}",
    )
    for name, block in zip(("BLOCK_M", "BLOCK_N"), block_mask.BLOCK_SIZE, strict=True):
        rules.require_multiple(KERNEL, f"for {name}, the mask's block", block, tiles.get(name, 1))


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Any = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: dict[str, Any] | None = None,
    **others: Any,
) -> Tensor:
    _require_heads(query, key, value, enable_gqa)
    if block_mask is None:
        raise MissingKernelError(f"{KERNEL} with no block mask")
    _require_mask(block_mask, (query.shape[2], key.shape[2]), kernel_options or {})
    rules.refuse_quantised(KERNEL, key.dtype)
    rules.refuse_unknown(KERNEL, {"score_mod": score_mod, "return_lse": return_lse, **others})
    if len(query) > 1 or block_mask.kv_num_blocks.shape[1] > 1:
        raise MissingKernelError(f"{KERNEL} with a batch, or a mask for each head")
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    queries, keys, values = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    query_block, key_block = block_mask.BLOCK_SIZE
    key_block = min(key_block, len(keys))
    out = queries.new_zeros(*queries.shape[:2], values.shape[-1])
    zero = torch.tensor(0)
    for row, start in enumerate(range(0, len(queries), query_block)):
        masked = _listed(block_mask.kv_num_blocks, block_mask.kv_indices, row)
        whole = _listed(block_mask.full_kv_num_blocks, block_mask.full_kv_indices, row)
        blocks = torch.cat([masked, whole])
        inside = bool(((blocks >= 0) & (blocks * key_block < len(keys))).all())
        rules.require(inside, KERNEL, f"a listed block lies outside a cache of {len(keys)} slots")
        slots = (blocks[:, None] * key_block + torch.arange(key_block)).flatten()
        unmasked = (torch.arange(len(slots)) >= len(masked) * key_block)[slots < len(keys)]
        slots = slots[slots < len(keys)]
        tokens = torch.arange(start, min(start + query_block, len(queries)))
        visible = block_mask.mask_mod(zero, zero, *torch.meshgrid(tokens, slots, indexing="ij")) | unmasked
        out[tokens] = paged.attend(queries[tokens], keys[slots], values[slots], scale, visible)[0].to(
            out.dtype
        )
    return out.transpose(0, 1)[None]


def _refuse(*_args: Any, **_kwargs: Any) -> None:
    raise MissingKernelError(f"{KERNEL} in a vLLM that has no flex_attention_compiled")


def register(kernels: Kernels) -> None:
    kernels.replace(f"{_MODULE}:flex_attention_compiled", flex_attention)
    kernels.replace(f"{_MODULE}:create_block_mask_compiled", create_block_mask)  # the same, less Inductor
    backend = sys.modules.get(_MODULE)
    if backend and not hasattr(backend, "flex_attention_compiled"):  # only the cases that use it are stopped
        around(need(backend, "FlexAttentionImpl"), "forward", _refuse)
