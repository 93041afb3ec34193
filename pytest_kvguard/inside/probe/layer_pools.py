"""Each attention layer's cache, block by block, and the junk that it is filled with."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pytest_kvguard.domain.snapshot import Group
from pytest_kvguard.inside.probe import cache_views, groups

_SPREAD = 4
_JUNK_BYTE = 0x40  # finite, and not small, as fp8, as an exponent, and four in a row as fp32
_FP8 = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


@dataclass(frozen=True)
class LayerPool:
    """One layer's cache, as (kernel blocks, tokens, ...), and a kernel block of junk for it."""

    layer: str
    kv_group: int
    blocks: Tensor
    junk: Tensor
    per_block: int  # kernel blocks
    stride: int

    def rows(self, block: int) -> Tensor:
        return self.blocks[block * self.stride : block * self.stride + self.per_block]


def of_group(worker: Any, group: Group, num_blocks: int) -> list[LayerPool]:
    layers = groups.layers(worker.vllm_config)
    backends = {
        name: each.attention.backend
        for each in groups.builders(worker.model_runner)
        for name in each.attention.layer_names
    }
    found = []
    for cache in group.caches:
        layer = layers[cache.layer]
        if (tensor := cache_views.tensor_of(layer)) is None or cache.layer not in backends:
            continue
        per_block = max(group.block_size // cache.tokens_per_block, 1)
        stride = cache.kernel_block_stride or per_block
        blocks = cache_views.by_slot(backends[cache.layer], tensor)
        blocks = blocks[: num_blocks * stride]  # beyond the pool its memory may be unmapped
        if blocks.itemsize == 1:
            blocks = blocks.view(torch.uint8)
        found.append(LayerPool(cache.layer, group.index, blocks, _junk_for(layer, blocks), per_block, stride))
    return found


def noise(blocks: Tensor) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return (_SPREAD * torch.randn(blocks.shape[1:], generator=generator, device="cpu")).to(blocks.device)


def _junk_for(layer: Any, blocks: Tensor) -> Tensor:
    if blocks.itemsize > 1:
        return noise(blocks).to(blocks.dtype)
    dtype = _FP8.get(getattr(layer, "kv_cache_dtype", ""))
    if dtype is None:  # its bytes may hold scales too
        return blocks.new_full(blocks.shape[1:], _JUNK_BYTE)
    values = noise(blocks) / getattr(layer, "_k_scale_float", 1.0)
    return values.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype).view(torch.uint8)
