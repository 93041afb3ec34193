"""Follows the zeroing of new blocks, which keeps one group's old bytes from being another's NaN."""

import itertools
from collections.abc import Callable
from typing import Any

import torch

from pytest_kvguard.inside.ledger.operations import Unzeroed
from pytest_kvguard.inside.probe.host_copies import unseen
from pytest_kvguard.inside.probe.layer_pools import LayerPool
from pytest_kvguard.support.patching import around


class Zeroing:
    def __init__(self) -> None:
        self.is_checked = False  # a check waits for the device
        self._pools: list[LayerPool] = []
        self._is_junk_put_back = False
        self._seen: set[int] = set()
        self._unzeroed: list[Unzeroed] = []

    def attach(self, pools: list[LayerPool], is_junk_put_back: bool) -> None:
        from vllm.v1.worker import utils

        self._pools, self._is_junk_put_back = pools, is_junk_put_back
        if hasattr(utils, "KVBlockZeroer"):
            around(utils.KVBlockZeroer, "zero_block_ids", self._zero)

    @torch.inference_mode()
    def take_unzeroed(self, blocks: list[int]) -> list[Unzeroed]:
        """Of the blocks that the step just run was told to zero."""
        found = [each for each in self._unzeroed if each.block in blocks]
        unseen_blocks = sorted(set(blocks) - self._seen)
        self._seen, self._unzeroed = set(), []
        if not unseen_blocks:
            return found
        with unseen():
            # They may have been zeroed in another way, and written since. Junk shows that neither happened.
            for pool, block in itertools.product(self._pools, unseen_blocks):
                if any(torch.equal(row[-1], pool.junk[-1]) for row in pool.rows(block)):
                    found.append(Unzeroed(pool.kv_group, pool.layer, block))
        return found

    @torch.inference_mode()
    def _zero(self, original: Callable[..., Any], zeroer: Any, blocks: list[int]) -> None:
        original(zeroer, blocks)
        places = list(itertools.product(self._pools, blocks))
        with unseen():
            if self.is_checked:
                self._seen.update(blocks)
                self._unzeroed += [
                    Unzeroed(pool.kv_group, pool.layer, block)
                    for pool, block in places
                    if (pool.rows(block) != 0).any()
                ]
            if self._is_junk_put_back:  # a lost write that leaves zeros is quiet
                for pool, block in places:
                    rows = pool.rows(block)
                    rows.copy_(torch.where(rows == 0, pool.junk, rows))
