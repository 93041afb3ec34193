"""Compiled FlexAttention. Uncompiled, torch ignores the block list, which would hide a wrong table."""

from typing import Any

import torch
from torch import Tensor

from pytest_kvguard.virtual_gpu.kernels import paged
from pytest_kvguard.virtual_gpu.kernels.registry import Kernels

KERNEL = "flex_attention"


def _listed(counts: Tensor | None, indices: Tensor | None, row: int) -> Tensor:
    if counts is None or indices is None:
        return torch.empty(0, dtype=torch.int64)
    return indices[0, 0, row, : int(counts[0, 0, row])].long()


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Any,
    block_mask: Any,
    scale: float,
    enable_gqa: bool = False,
    kernel_options: Any = None,  # tile sizes
    **others: Any,
) -> Tensor:
    paged.refuse_unknown(KERNEL, {"score_mod": score_mod, **others})
    paged.require(
        enable_gqa or query.shape[1] == key.shape[1], KERNEL, "head counts differ without enable_gqa"
    )
    queries, keys, values = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    query_block, key_block = block_mask.BLOCK_SIZE
    out = queries.new_zeros(*queries.shape[:2], values.shape[-1])
    zero = torch.tensor(0)
    for row, start in enumerate(range(0, len(queries), query_block)):
        masked = _listed(block_mask.kv_num_blocks, block_mask.kv_indices, row)
        whole = _listed(block_mask.full_kv_num_blocks, block_mask.full_kv_indices, row)
        blocks = torch.cat([masked, whole])
        inside = bool(((blocks >= 0) & (blocks * key_block < len(keys))).all())
        paged.require(inside, KERNEL, f"a listed block lies outside a cache of {len(keys)} slots")
        slots = (blocks[:, None] * key_block + torch.arange(key_block)).flatten()
        unmasked = (torch.arange(len(slots)) >= len(masked) * key_block)[slots < len(keys)]
        slots = slots[slots < len(keys)]
        tokens = torch.arange(start, min(start + query_block, len(queries)))
        visible = block_mask.mask_mod(zero, zero, *torch.meshgrid(tokens, slots, indexing="ij")) | unmasked
        out[tokens] = paged.attend(queries[tokens], keys[slots], values[slots], scale, visible)[0].to(
            out.dtype
        )
    return out.transpose(0, 1)[None]


def register(kernels: Kernels) -> None:
    kernels.replace("vllm.v1.attention.backends.flex_attention:flex_attention_compiled", flex_attention)
