"""Fills the pool with junk, so that nothing stale or unwritten can pass for right."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pytest_kvguard.domain.snapshot import Group, State
from pytest_kvguard.inside.ledger.operations import AttentionGroup
from pytest_kvguard.inside.probe import cache_views, groups, large_pools
from pytest_kvguard.inside.probe.host_copies import host_copy, unseen
from pytest_kvguard.support.patching import around

_SPREAD = 4
_JUNK_BYTE = 0x40  # finite, and not small, as fp8, as an exponent, and four in a row as fp32
_FP8 = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
_LOST_FROM_END = 3
# Their kernels mask each load. Others multiply what lies past a request's end by zero, and so spread a NaN.
_TOLERATE_NAN = {"TRITON_ATTN", "TRITON_MLA"}
_TOKENS_IN_REACH = 1 << 16  # of a large pool, from its top


@dataclass(frozen=True)
class _Pool:
    """One layer's cache, as (kernel blocks, tokens, ...), and a kernel block of junk for it."""

    kv_group: int
    blocks: Tensor
    junk: Tensor
    per_block: int  # kernel blocks
    stride: int

    def rows(self, block: int) -> Tensor:
        return self.blocks[block * self.stride : block * self.stride + self.per_block]


class Junk:
    """It covers every attention layer, followed by the ledger or not, and every state."""

    def __init__(self) -> None:
        self._pools: list[_Pool] = []
        self._states: list[Tensor] = []
        self._noted: list[tuple[AttentionGroup, int]] = []
        self._is_nan_tolerated = False
        self._share_in_reach = 1.0

    def attach(self, worker: Any, state: State) -> None:
        from vllm.v1.worker import utils

        layers, count = groups.layers(worker.vllm_config), state.num_blocks or 0
        with unseen():
            for group in state.groups:
                if not group.holds_state:
                    self._pools += _pools(worker, group, count)
                    continue
                for name in (name for builder in group.builders for name in builder.layers):
                    self._states += [part[:count] for part in cache_views.states_of(layers[name])]
        self._is_nan_tolerated = not self._states and _tolerates_nan(state, self._pools)
        is_virtual = not any(each.is_cuda for each in (*self._states, *(pool.blocks for pool in self._pools)))
        if is_virtual and large_pools.is_large(worker.model_runner.kv_cache_config):
            # Its memory exists only where it is touched.
            self._share_in_reach = _TOKENS_IN_REACH / (
                count * min(group.block_size for group in state.groups)
            )
        # Attention groups share their blocks, and one's junk may be NaN in another's dtype.
        is_junk_finite = self._states or len(state.groups) == 1
        if is_junk_finite and hasattr(utils, "KVBlockZeroer"):
            around(utils.KVBlockZeroer, "zero_block_ids", self._after_zeroing)

    @torch.inference_mode()
    def fill(self, must_be_finite: bool) -> None:
        """States first, since attention's junk is finite as a state too, and not the other way round."""
        is_nan = self._is_nan_tolerated and not must_be_finite
        torch.accelerator.synchronize()  # a connector may still be copying
        for part in self._states:
            for blocks in self._in_reach(part, 1):
                blocks.copy_(_noise(part).to(part.dtype))
        for pool in self._pools:
            for blocks in self._in_reach(pool.blocks, pool.stride):
                blocks.copy_(torch.full_like(pool.junk, torch.nan) if is_nan else pool.junk)

    def _in_reach(self, rows: Tensor, rows_a_block: int) -> list[Tensor]:
        if self._share_in_reach >= 1:
            return [rows]
        return [rows[:rows_a_block], rows[-math.ceil(len(rows) * self._share_in_reach) :]]

    @torch.inference_mode()
    def fill_blocks(self, blocks: list[int]) -> None:
        torch.accelerator.synchronize()
        with unseen():
            for part, block in itertools.product(self._states, blocks):
                part[block].copy_(_noise(part).to(part.dtype))
            for pool, block in itertools.product(self._pools, blocks):
                pool.rows(block).copy_(pool.junk)

    def lose_writes(self, group: AttentionGroup, slots: Tensor, tokens: list[int]) -> None:
        """The slots of those tokens of this step will hold junk again once it is over."""
        self._noted += [(group, slot) for slot in host_copy(slots)[tokens].tolist()]

    @torch.inference_mode()
    def spoil_noted_slots(self) -> None:
        noted, self._noted = self._noted, []
        for (group, slot), pool in itertools.product(noted, self._pools):
            if pool.kv_group == group.kv_group and slot >= 0:
                block, offset = divmod(slot, group.block_size)
                row, token = divmod(offset, pool.blocks.shape[1])
                with unseen():
                    pool.rows(block)[row : row + 1, token] = pool.junk[token]

    @torch.inference_mode()
    def _after_zeroing(self, original: Callable[..., Any], zeroer: Any, blocks: list[int]) -> None:
        """vLLM zeroes the new blocks of some models, and a lost write that leaves zeros is quiet."""
        original(zeroer, blocks)
        with unseen():
            for pool, block in itertools.product(self._pools, blocks):
                rows = pool.rows(block)
                rows.copy_(torch.where(rows == 0, pool.junk, rows))


def _tolerates_nan(state: State, pools: list[_Pool]) -> bool:
    backends = {builder.backend for group in state.groups for builder in group.builders}
    return backends <= _TOLERATE_NAN and all(pool.junk.is_floating_point() for pool in pools)


def near_prompt_ends(common: Any) -> list[int]:
    """A token of each prompt in the step, which is still within any window when decodes read it."""
    starts = host_copy(common.query_start_loc).tolist()
    spans = itertools.pairwise(starts)
    return [end - _LOST_FROM_END for start, end in spans if end - start > 4 * _LOST_FROM_END]


def _pools(worker: Any, group: Group, num_blocks: int) -> list[_Pool]:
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
        blocks = tensor.movedim(cache_views.block_axes(backends[cache.layer], tensor), (0, 1))
        blocks = blocks[: num_blocks * stride]  # beyond the pool its memory may be unmapped
        if blocks.itemsize == 1:
            blocks = blocks.view(torch.uint8)
        found.append(_Pool(group.index, blocks, _junk_for(layer, blocks), per_block, stride))
    return found


def _noise(blocks: Tensor) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return (_SPREAD * torch.randn(blocks.shape[1:], generator=generator, device="cpu")).to(blocks.device)


def _junk_for(layer: Any, blocks: Tensor) -> Tensor:
    if blocks.itemsize > 1:
        return _noise(blocks).to(blocks.dtype)
    dtype = _FP8.get(getattr(layer, "kv_cache_dtype", ""))
    if dtype is None:  # its bytes may hold scales too
        return blocks.new_full(blocks.shape[1:], _JUNK_BYTE)
    values = _noise(blocks) / getattr(layer, "_k_scale_float", 1.0)
    return values.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype).view(torch.uint8)
