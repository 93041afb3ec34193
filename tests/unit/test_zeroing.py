"""What is left in a block that the runner was told to zero."""

import sys
from types import SimpleNamespace

import pytest
import torch

from pytest_kvguard.inside.ledger.operations import Unzeroed
from pytest_kvguard.inside.probe.layer_pools import LayerPool
from pytest_kvguard.inside.probe.zeroing import Zeroing

JUNK = torch.arange(1.0, 9.0).view(4, 2)


@pytest.fixture
def pools():
    return [LayerPool(name, 0, JUNK.repeat(6, 1, 1), JUNK, 2, 2) for name in ("first", "second")]


def followed(monkeypatch, pools, zero):
    zeroer = type("Zeroer", (), {"zero_block_ids": lambda _, blocks: zero(blocks)})
    utils = SimpleNamespace(KVBlockZeroer=zeroer)
    monkeypatch.setitem(sys.modules, "vllm.v1.worker", SimpleNamespace(utils=utils))
    zeroing = Zeroing()
    zeroing.attach(pools, is_junk_put_back=True)
    zeroing.is_checked = True
    return zeroing, zeroer()


@pytest.mark.parametrize(("left", "expected"), [(0, []), (1, ["second"]), (torch.nan, ["second"])])
def test_one_value_that_is_left_is_found(monkeypatch, pools, left, expected):
    def zero(blocks):
        for pool in pools:
            pool.rows(blocks[0]).zero_()
        pools[1].rows(blocks[0])[1, 2, 0] = left

    zeroing, zeroer = followed(monkeypatch, pools, zero)
    zeroer.zero_block_ids([2])
    assert zeroing.take_unzeroed([2]) == [Unzeroed(0, layer, 2) for layer in expected]
    assert torch.equal(pools[0].rows(2)[0], JUNK)
    assert zeroing.take_unzeroed([]) == []


@pytest.mark.parametrize(("is_zeroed", "expected"), [(True, []), (False, ["first", "second"])])
def test_a_block_may_be_zeroed_in_another_way(monkeypatch, pools, is_zeroed, expected):
    zeroing, _ = followed(monkeypatch, pools, None)
    for pool in pools:
        if is_zeroed:
            pool.rows(1).zero_()
        pool.rows(1)[0, 0] = 7  # the step's own token
    assert [each.layer for each in zeroing.take_unzeroed([1])] == expected
