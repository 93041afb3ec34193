"""Lets a graph record torch's own collectives, which would otherwise run at its capture and never again."""

import types
from collections.abc import Callable
from typing import Any

import torch

from pytest_kvguard.support.patching import around, returns
from pytest_kvguard.virtual_gpu import launches, work
from pytest_kvguard.virtual_gpu.placement import ON_HOST, place_of, tensors_in

_NAMES = ("all_gather_into_tensor", "all_reduce", "all_to_all_single", "broadcast", "reduce_scatter_tensor")
_FINISHED = types.SimpleNamespace(wait=returns(True))


def _record(collective: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not work.is_capturing() or any(place_of(each) in ON_HOST for each in tensors_in((args, kwargs))):
        return collective(*args, **kwargs)
    is_asynchronous = kwargs.pop("async_op", False)
    launches.launch(collective, *args, **kwargs)
    return _FINISHED if is_asynchronous else None


def install() -> None:
    for name in _NAMES:
        around(torch.distributed, name, _record)
