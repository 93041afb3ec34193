"""Fills the pool with junk, so that nothing stale or unwritten can pass for right."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from pytest_kvguard.domain.snapshot import State
from pytest_kvguard.inside.ledger.operations import AttentionGroup
from pytest_kvguard.inside.probe import cache_views, groups, large_pools, layer_pools
from pytest_kvguard.inside.probe.host_copies import host_copy, unseen
from pytest_kvguard.inside.probe.layer_pools import LayerPool, noise
from pytest_kvguard.inside.probe.zeroing import Zeroing

_LOST_FROM_END = 3
# Their kernels mask each load. Others multiply what lies past a request's end by zero, and so spread a NaN.
_TOLERATE_NAN = {"TRITON_ATTN", "TRITON_ATTN_DIFFKV", "TRITON_MLA"}
_TOKENS_IN_REACH = 1 << 16  # of a large pool, from its top


class Junk:
    """It covers every attention layer, followed by the ledger or not, and every state."""

    def __init__(self) -> None:
        self.zeroing = Zeroing()
        self._pools: list[LayerPool] = []
        self._states: list[Tensor] = []
        self._noted: list[tuple[AttentionGroup, int]] = []
        self._is_nan_tolerated = False
        self._share_in_reach = 1.0

    def attach(self, worker: Any, state: State) -> None:
        layers, count = groups.layers(worker.vllm_config), state.num_blocks or 0
        with unseen():
            for group in state.groups:
                if not group.holds_state:
                    self._pools += layer_pools.of_group(worker, group, count)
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
        self.zeroing.attach(self._pools, is_junk_put_back=bool(self._states) or len(state.groups) == 1)

    @torch.inference_mode()
    def fill(self, must_be_finite: bool) -> None:
        """States first, since attention's junk is finite as a state too, and not the other way round."""
        is_nan = self._is_nan_tolerated and not must_be_finite
        torch.accelerator.synchronize()  # a connector may still be copying
        for part in self._states:
            for blocks in self._in_reach(part, 1):
                blocks.copy_(noise(part).to(part.dtype))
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
                part[block].copy_(noise(part).to(part.dtype))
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


def _tolerates_nan(state: State, pools: list[LayerPool]) -> bool:
    backends = {builder.backend for group in state.groups for builder in group.builders}
    return backends <= _TOLERATE_NAN and all(pool.junk.is_floating_point() for pool in pools)


def near_prompt_ends(common: Any) -> list[int]:
    """A token of each prompt in the step, which is still within any window when decodes read it."""
    starts = host_copy(common.query_start_loc).tolist()
    spans = itertools.pairwise(starts)
    return [end - _LOST_FROM_END for start, end in spans if end - start > 4 * _LOST_FROM_END]
