"""Copies a tensor to the host in the middle of a step, without vLLM or the virtual GPU seeing a wait."""

import contextlib
import functools
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any

import torch

from pytest_kvguard.inside.ledger.operations import Ints
from pytest_kvguard.virtual_gpu.work import Unseen


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    with _way_to_allow_syncs()(), Unseen():
        yield


def host_copy(tensor: torch.Tensor) -> Ints:
    with unseen():
        copy: Ints = tensor.to("cpu", copy=True).numpy()
    return copy


@functools.cache
def _way_to_allow_syncs() -> Callable[[], Any]:
    """A copy waits for the device, which vLLM can be set to forbid within a step."""
    try:
        allow: Callable[[], Any] = pkgutil.resolve_name("vllm.utils.gpu_sync_debug:gpu_sync_allowed")
    except (ImportError, AttributeError):
        return contextlib.nullcontext
    return allow
