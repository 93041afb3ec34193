"""Lets a graph record torch's own collectives, which would otherwise run at its capture and never again."""

import types
from collections.abc import Callable
from typing import Any

import torch

from pytest_kvguard.support.patching import around, returns
from pytest_kvguard.virtual_gpu import launches, work
from pytest_kvguard.virtual_gpu.placement import ON_HOST, place_of, tensors_in

_MOVES = ("all_gather_into_tensor", "all_to_all_single", "broadcast")
_SUMS = ("all_reduce", "reduce_scatter_tensor")
_FINISHED = types.SimpleNamespace(wait=returns(True))


def _record(collective: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not work.is_capturing() or any(place_of(each) in ON_HOST for each in tensors_in((args, kwargs))):
        return collective(*args, **kwargs)
    is_asynchronous = kwargs.pop("async_op", False)
    launches.launch(collective, *args, **kwargs)
    return _FINISHED if is_asynchronous else None


def _move_fp8_as_bytes(collective: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """NCCL takes fp8, and gloo does not."""

    def plain(value: Any) -> Any:
        is_fp8 = isinstance(value, torch.Tensor) and value.is_floating_point() and value.itemsize == 1
        return value.view(torch.uint8) if is_fp8 and place_of(value) not in ON_HOST else value

    return collective(*map(plain, args), **{name: plain(value) for name, value in kwargs.items()})


def install() -> None:
    for name in (*_MOVES, *_SUMS):
        around(torch.distributed, name, _record)
    for name in _MOVES:
        around(torch.distributed, name, _move_fp8_as_bytes)
