"""Stand-ins for the schedules that FlashAttention 3, FlashMLA and DeepGEMM make from a batch's lengths.

One has the real shape, and its first four numbers say which lengths it was made for. All of it is in the
tensor's contents, so it survives a copy into a persistent buffer, and one that is not refilled goes stale.
"""

import zlib
from collections.abc import Sequence

import torch
from torch import Tensor

from pytest_kvguard.domain.errors import KernelRuleError
from pytest_kvguard.virtual_gpu.kernels import rules

_MARK = 0x4B56_4744  # tells a schedule from a buffer that never held one
_STAMP_SIZE = 4  # the rest repeats the checksum


def _stamp(lengths: list[int], queries: object) -> list[int]:
    checksum = zlib.crc32(repr((lengths, queries)).encode()) >> 1
    return [_MARK, checksum, len(lengths), sum(lengths)]


def make(shape: Sequence[int], lengths: list[int], queries: object = None) -> Tensor:
    """`queries` is whatever else the real schedule is made from: plain data on the rows' query tokens."""
    stamp = _stamp(lengths, queries)
    schedule = torch.full(tuple(shape), stamp[1], dtype=torch.int32)
    schedule.view(-1)[: len(stamp)] = torch.tensor(stamp)
    return schedule


def is_fresh(schedule: Tensor, lengths: list[int], queries: object = None) -> bool:
    needed = _stamp(lengths, queries)
    return schedule.flatten()[: len(needed)].tolist() == needed


def require_whole(kernel: str, schedule: Tensor) -> None:
    """Of a fresh one, all of which the kernel reads."""
    numbers = schedule.flatten()
    rules.require(
        bool((numbers[_STAMP_SIZE:] == numbers[1]).all()), kernel, "only a part of the schedule was copied"
    )


def require_fresh(kernel: str, schedule: Tensor, lengths: list[int], queries: object = None) -> None:
    rules.require_indices(kernel, schedule=schedule)
    needed = _stamp(lengths, queries)
    found = schedule.flatten()[: len(needed)].tolist()
    if found == needed:
        return
    if len(found) < len(needed) or found[0] != _MARK:
        raise KernelRuleError(f"{kernel}: the schedule was never filled in")
    batch = "a batch of {} with {} context tokens in all"
    made_for = "other lengths or queries" if found[2:] == needed[2:] else batch.format(*found[2:])
    raise KernelRuleError(
        f"{kernel}: stale schedule: it was made for {made_for}, but the call has {batch.format(*needed[2:])}"
    )
