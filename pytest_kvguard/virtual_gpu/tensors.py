"""Tensors asked for on the GPU land on the CPU, and those of the host are marked as they are made."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext, _device_constructors

from pytest_kvguard.support.patching import around
from pytest_kvguard.virtual_gpu import (
    downloads,
    gpu_paths,
    in_flight,
    matmul,
    memory,
    streams,
    transfers,
    widened,
    work,
)
from pytest_kvguard.virtual_gpu.kernels import rules
from pytest_kvguard.virtual_gpu.placement import (
    DEVICE,
    HOST,
    ON_HOST,
    Place,
    made_in,
    mark,
    mark_new_as_hosts,
    names_gpu,
    names_host,
    place_of,
    tensors_in,
)

FACTORIES = ("arange", "empty", "full", "ones", "tensor", "zeros")
_OVER_HOST_MEMORY = ("from_numpy", "frombuffer")
# torch hands on `+=` as `add_`, but these under their own names.
_IN_PLACE_OPERATORS = ("__setitem__", "__ior__", "__iand__", "__ixor__", "__ilshift__", "__irshift__")
_PICKS = ("__getitem__", "gather", "index_select", "take")
_BARE = ("empty", "empty_like", "empty_strided", "new_empty")
_LARGEST_FILLED = 4 << 20  # bytes
_GET_DEVICE = Tensor.device.__get__


def _default_device() -> object:
    modes = torch.overrides._get_current_function_mode_stack()
    return next((mode.device for mode in reversed(modes) if isinstance(mode, DeviceContext)), HOST)


def _make(make: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls a function that takes `device` or `pin_memory`, or one that makes a tensor from none."""
    device, is_pinned = kwargs.get("device"), kwargs.pop("pin_memory", False)
    if names_gpu(device):
        kwargs["device"] = DEVICE
    if work.STATE.is_unseen:
        return make(*args, **kwargs)
    with torch._C.DisableTorchFunction():
        if device is None and args and isinstance(args[0], Tensor):
            is_on_host = is_pinned or place_of(args[0]) in ON_HOST
        else:
            is_on_host = names_host(_default_device() if device is None else device)
        is_of_data = make.__name__ in ("tensor", "as_tensor", "new_tensor") and not isinstance(
            args[-1], Tensor
        )
    if not is_on_host:
        if is_of_data:
            streams.host_waits(f"torch.{make.__name__}")
        if make.__name__ == "zeros" and _would_be_huge(args, kwargs) and not work.is_capturing():
            return memory.zero_sparsely(torch.empty(*args, **kwargs))
        made = make(*args, **kwargs)
        if in_flight.is_watching():
            with torch._C.DisableTorchFunction():
                _fill_if_bare(make, made)
                streams.writes(*made_in(made, args))
        return made
    with work.Unseen():
        result = make(*args, **kwargs)
        for tensor in tensors_in(result):
            mark(tensor, Place.PINNED if is_pinned else Place.PAGEABLE)
        return result


def _fill_if_bare(make: Any, made: Any) -> None:
    """The host's allocator often hands back the last step's right values, and so hides a lost store."""
    if getattr(make, "__name__", "") in _BARE and made.nbytes <= _LARGEST_FILLED and not work.is_capturing():
        with work.Unseen():
            made.detach().fill_(rules.POISON if made.is_floating_point() else 1)


def _would_be_huge(args: Any, kwargs: Any) -> bool:
    """vLLM allocates a cache as one run of bytes."""
    size = args[0] if len(args) == 1 else None
    return type(size) is int and size >= memory.SPARSE_BYTES and "out" not in kwargs


def _over_host_memory(make: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    with work.Unseen():
        return mark(make(*args, **kwargs), Place.PAGEABLE)


def _is_in_place(name: str) -> bool:
    return name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))


def _is_huge(tensor: Tensor) -> bool:
    return tensor.nbytes >= memory.SPARSE_BYTES and tensor.is_contiguous()


def _on_device(func: Any, args: Any, kwargs: Any) -> Any:
    """For a call that is given only the device's memory."""
    if func is Tensor.zero_ and _is_huge(args[0]) and not work.is_capturing():
        streams.writes(args[0])
        return memory.zero_sparsely(args[0])
    result = func(*args, **kwargs)
    if work.STATE.is_unseen:
        return result
    if _is_in_place(getattr(func, "__name__", "")):
        streams.writes(*tensors_in(args[:1] or kwargs.get("tensor")))  # torch.nn.init names it
    elif kwargs.get("out") is not None:
        streams.writes(*tensors_in(kwargs["out"]))
    elif in_flight.is_watching() and isinstance(result, Tensor | tuple | list):
        _fill_if_bare(func, result)
        streams.writes(*made_in(result, args))
    return result


def _note_host_reads(name: str, given: list[Tensor], result: Any) -> None:
    """A view reads nothing, and nor does a call that takes only a tensor's shape or dtype."""
    if _is_in_place(name):
        downloads.host_reads(*given[1:])
    elif not made_in(result, given) or name.endswith("_like") or name.startswith("new"):
        return
    elif name in _PICKS:
        downloads.host_picks_from(given[0])
        downloads.host_reads(*given[1:])
    else:
        downloads.host_reads(*given)


def _follow(func: Any, args: Any, kwargs: Any) -> Any:
    """For a call that is given memory of the host's."""
    given = list(tensors_in((args, kwargs)))
    places = [place_of(tensor) for tensor in given]
    name = getattr(func, "__name__", "")
    if all(place in ON_HOST for place in places):
        result = func(*args, **kwargs)
        mark_new_as_hosts(result)
        if downloads.is_any_unfinished():
            _note_host_reads(name, given, result)
        return result
    has_host_array = any(place in ON_HOST and each.dim() for each, place in zip(given, places, strict=True))
    if has_host_array and name in ("__getitem__", "__setitem__"):  # torch copies it across first
        streams.host_waits(f"Tensor.{name}")
    if work.is_capturing():
        return func(*args, **kwargs)
    is_in_place = _is_in_place(name)
    if is_in_place:
        widened.forget(given[:1])
    if is_in_place and places[0] is Place.DEVICE:
        streams.writes(given[0])
    if is_in_place and places[0] is Place.MAPPED:
        in_flight.device_writes(given[0])
        return func(*args, **kwargs)
    result = func(*args, **kwargs)
    if is_in_place or any(place_of(tensor) is not Place.MAPPED for tensor in tensors_in(result)):
        for tensor, place in zip(given, places, strict=True):
            if place is Place.MAPPED:
                streams.reads(tensor, name)
    return result


class _Redirect(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.device:
            named = args[0] if args else kwargs.get("type")
            if names_gpu(named) and gpu_paths.sees_cuda_device(sys._getframe(1)):
                return gpu_paths.CUDA
            return DEVICE if names_gpu(named) else HOST if names_host(named) else func(*args, **kwargs)
        if "device" in kwargs or "pin_memory" in kwargs or func in _device_constructors():
            return _make(func, *args, **kwargs)
        if func == _GET_DEVICE and place_of(args[0]) is Place.DEVICE:
            return gpu_paths.CUDA if gpu_paths.sees_cuda_device(sys._getframe(1)) else func(*args)
        for tensor in tensors_in(args):
            if (place := place_of(tensor)) is not Place.DEVICE:
                if place in ON_HOST and func == _GET_DEVICE:
                    return HOST
                return _follow(func, args, kwargs)
        return _on_device(func, args, kwargs)


def install() -> None:
    _device_constructors()  # torch remembers them by identity, so this must come before the patches
    for name in FACTORIES:  # a function mode is off inside custom ops
        around(torch, name, _make)
    for name in _OVER_HOST_MEMORY:
        around(torch, name, _over_host_memory)
    transfers.install()
    matmul.install()
    _Redirect().__enter__()  # type: ignore[no-untyped-call]
