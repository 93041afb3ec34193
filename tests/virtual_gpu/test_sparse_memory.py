"""A pool of many GiB takes memory only where it is touched."""

import psutil
import torch

SIZE = 3 << 30


def test_a_huge_pool_reads_as_zeros_and_costs_little():
    before = psutil.Process().memory_info().rss
    pool = torch.zeros(SIZE, dtype=torch.int8, device="cuda")
    places = [0, 4, 5, 4096, 2**31 + 7, SIZE - 4, SIZE - 3, SIZE - 1]
    assert not pool[places].any()

    pool[places] = 1
    pool[5:-3].zero_()
    assert pool[places].tolist() == [1, 1, 0, 0, 0, 0, 1, 1]
    assert psutil.Process().memory_info().rss - before < SIZE // 20
