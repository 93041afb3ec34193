"""Finds each slot's keys and values in a layer's cache, and fingerprints them."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pytest_kvguard.inside.ledger.operations import AttentionGroup, Floats, Ints
from pytest_kvguard.inside.probe import cache_views
from pytest_kvguard.inside.probe.host_copies import host_copy, unseen
from pytest_kvguard.support.patching import need

# With these, vLLM's CUDA backends keep a slot's bytes where the cache's shape says.
_PLAIN_CACHES = (
    "auto", "float16", "bfloat16", "fp8", "fp8_e4m3", "fp8_e5m2", "fp8_ds_mla",
    "fp8_per_token_head", "int8_per_token_head",
)  # fmt: skip
_INDEXER_SCALE_BYTES = 4
_ITEMS_AT_ONCE = 1 << 24
Side = list[Tensor]  # one layer's keys or values, in one or more pieces of (blocks, tokens, heads, bytes)


class SlotBytes:
    """The ledger's `Memory` of one attention group."""

    def __init__(self, group: AttentionGroup, attention: Any, layers: dict[str, Any], config: Any) -> None:
        from vllm.platforms import current_platform

        self._group, self.layers = group, list(layers)
        spec, backend = need(attention, "kv_cache_spec"), need(attention, "backend")
        with unseen():
            by_layer = [_sides(layer, backend, spec) for layer in layers.values()]
            # By side, then by piece, then by layer.
            self._pieces = [
                [[_as_words(piece) for piece in pieces] for pieces in zip(*side, strict=True)]
                for side in zip(*by_layer, strict=True)
            ]
        self._heads = by_layer[0][0][0].shape[2]
        self.first_head = _first_head(config, self._heads, has_values=len(self._pieces) > 1)
        self.is_layout_known = (
            current_platform.is_cuda()
            and need(config, "cache_config.cache_dtype") in _PLAIN_CACHES
            and all(
                each.__module__.startswith(("vllm.", "abc", "builtins", "typing")) for each in backend.__mro__
            )
        )

    def of_pool_slots(self, slots: Ints) -> tuple[Ints, Ints]:
        """Those of the slots that lie in the pool, once each, and their fingerprints."""
        slots = np.unique(slots[(slots >= 0) & (slots < self._group.num_blocks * self._group.block_size)])
        return slots, self.fingerprints(slots)

    def fingerprints(self, slots: Ints) -> Ints:
        first = self._pieces[0][0]
        if not len(slots):
            return np.zeros((0, len(self.layers), self._heads, len(self._pieces)), dtype=np.uint64)
        with unseen():
            at_once = max(_ITEMS_AT_ONCE // (len(first) * first[0][0, 0].numel()), 1)
            sums = [self._sums(*each) for each in self._index(slots).split(at_once, dim=1)]
            return host_copy(torch.cat(sums)).view(np.uint64)

    def numbers(self, layer: str, slots: Ints, dtype: torch.dtype) -> list[Floats]:
        """Each side of an unquantised cache, as (slots, heads, size)."""
        with unseen():
            rows, tokens = self._index(slots)
            sides = [side[0][self.layers.index(layer)][rows, tokens] for side in self._pieces]
            return [host_copy(side.view(dtype).float()) for side in sides]

    def _index(self, slots: Ints) -> Tensor:
        """Each slot's kernel block, and its token there."""
        group = self._group
        blocks, offsets = np.divmod(slots.astype(np.int64), group.block_size)
        parts, tokens = np.divmod(offsets, group.kernel_block_size)
        index = torch.from_numpy(np.stack([blocks * group.kernel_block_stride + parts, tokens]))
        return index.to(self._pieces[0][0][0].device)

    def _sums(self, rows: Tensor, tokens: Tensor) -> Tensor:
        sides = []
        for side in self._pieces:
            pieces = [torch.stack([layer[rows, tokens] for layer in layers], dim=1) for layers in side]
            words = torch.cat(pieces, dim=-1) if len(pieces) > 1 else pieces[0]
            sides.append((words * _odd_weights(words.shape[-1], words.device)).sum(-1))
        return torch.stack(sides, dim=-1)


def _sides(layer: Any, backend: Any, spec: Any) -> list[Side]:
    tensor = cache_views.tensor_of(layer)
    if tensor is None:
        raise cache_views.UnreadableCacheError("it is not one tensor of blocks")
    by_slot = cache_views.by_slot(backend, tensor)
    if by_slot.stride(-1) != 1:
        raise cache_views.UnreadableCacheError("a head's numbers do not lie side by side")
    by_slot = by_slot.view(torch.uint8)
    if by_slot.ndim == 3:
        by_slot = by_slot.unsqueeze(2)
    if by_slot.ndim == 5 and by_slot.shape[2] == 2:  # until vLLM 0.29
        return [[by_slot[:, :, 0]], [by_slot[:, :, 1]]]
    if by_slot.ndim != 4:
        raise cache_views.UnreadableCacheError(f"its shape, {tuple(tensor.shape)}, is not a known one")
    if not hasattr(layer, "impl") and tensor.dtype == torch.uint8 and by_slot[0].is_contiguous():
        return [_indexer_pieces(by_slot)]
    heads, key_size = need(spec, "num_kv_heads"), need(spec, "head_size")
    value_size = getattr(spec, "head_size_v", key_size)
    if hasattr(layer, "kv_lora_rank") or not hasattr(layer, "impl") or not value_size:
        return [[by_slot]]
    if by_slot.shape[2] == getattr(spec, "num_head_slots", None) == 2:  # all the keys, then all the values
        return [[half.unflatten(-1, (heads, -1))] for half in by_slot.unbind(2)]
    if by_slot.shape[2] == 2 * heads:
        is_head_major = getattr(spec, "kv_head_major_slots", False)
        halves = (by_slot[:, :, 0::2], by_slot[:, :, 1::2]) if is_head_major else by_slot.chunk(2, dim=2)
        return [[half] for half in halves]
    edge = by_slot.shape[-1] * key_size // (key_size + value_size)
    return [[by_slot[..., :edge]], [by_slot[..., edge:]]]


def _indexer_pieces(by_slot: Tensor) -> Side:
    """Its page holds all the keys first, and then all their scales."""
    _, tokens, _, size = by_slot.shape
    pieces = by_slot.flatten(1).tensor_split([tokens * (size - _INDEXER_SCALE_BYTES)], dim=1)
    return [piece.unflatten(1, (tokens, 1, -1)) for piece in pieces]


def _as_words(piece: Tensor) -> Tensor:
    """Four bytes at a time, where they are aligned, are four times as quick."""
    sizes = (piece.shape[-1], int(piece.storage_offset()), *piece.stride()[:-1])
    return piece.view(torch.int32) if all(size % 4 == 0 for size in sizes) else piece


def _first_head(config: Any, heads: int, has_values: bool) -> int:
    from vllm.distributed import get_tensor_model_parallel_rank

    rank, ranks = get_tensor_model_parallel_rank(), need(config, "parallel_config.tensor_parallel_size")
    if not has_values:  # every rank holds the whole latent
        return 0
    if heads > 1:
        return int(rank * heads)
    return int(rank * min(need(config, "model_config.get_total_num_kv_heads")(), ranks) // ranks)


@functools.cache
def _odd_weights(count: int, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    weights = torch.randint(1 << 62, (count,), generator=generator, dtype=torch.int64, device="cpu")
    return (2 * weights + 1).to(device)
