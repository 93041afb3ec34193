"""Moves between the host and the device: each is a copy, and some make the host wait."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunction, TensorBase

from pytest_kvguard.support.addresses import Address
from pytest_kvguard.virtual_gpu import downloads, in_flight, launches, streams, widened, work
from pytest_kvguard.virtual_gpu.placement import (
    DEVICE,
    HOST,
    ON_HOST,
    Place,
    borrow,
    mark,
    names_gpu,
    names_host,
    place_of,
)

_READ_BY_HOST = ("item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__index__")


def _order(source: Tensor, origin: Place, destination: Place, non_blocking: bool) -> None:
    """What a copy means for the host and the current stream."""
    is_upload = origin in ON_HOST and destination not in ON_HOST
    is_download = origin not in ON_HOST and destination in ON_HOST
    if is_download:
        streams.downloads_from(source)
    if origin in ON_HOST and destination in ON_HOST:
        downloads.host_reads(source)
    if (is_upload or is_download) and not non_blocking:
        streams.host_waits("a blocking copy")
    elif is_download and destination is Place.PAGEABLE:
        streams.host_waits("a copy to pageable memory")
    elif is_upload and origin is Place.PAGEABLE:  # it is staged at once
        streams.refuse_in_capture("pageable memory is copied to the device")
    elif (is_upload or origin is Place.MAPPED) and not work.is_capturing():
        streams.reads(source, "the copy")


def _note_result(target: Tensor, source: Tensor, non_blocking: bool) -> None:
    is_download = place_of(source) not in ON_HOST and place_of(target) is Place.PINNED
    if is_download and non_blocking and not work.is_capturing():
        streams.fills(target, source)
    elif place_of(target) is Place.DEVICE:
        streams.writes(target)


def _copy(target: Tensor, other: Any, non_blocking: bool = False) -> Tensor:
    with DisableTorchFunction():
        if not work.STATE.is_unseen and isinstance(other, Tensor):
            origin, destination = place_of(other), place_of(target)
            _order(other, origin, destination, non_blocking)
            if destination is Place.MAPPED or (destination is Place.PINNED and origin not in ON_HOST):
                in_flight.device_writes(target)
            _note_result(target, other, non_blocking)
        widened.forget([target])
        return TensorBase.copy_(target, other, non_blocking)


def _to(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Sharing storage where a GPU would copy hides stale buffers, and invents others."""
    with DisableTorchFunction():
        named = kwargs.get("device", args[0] if args else None)
        if names_gpu(named) and "device" in kwargs:
            kwargs["device"] = DEVICE
        elif names_gpu(named):
            args = (DEVICE, *args[1:])
        if work.STATE.is_unseen:
            return TensorBase.to(tensor, *args, **kwargs)
        origin = place_of(tensor)
        to_host = origin in ON_HOST
        if isinstance(named, Tensor):
            to_host = place_of(named) in ON_HOST
        elif isinstance(named, str | torch.device):
            to_host = names_host(named)
        if to_host == (origin in ON_HOST):
            result: Tensor = TensorBase.to(tensor, *args, **kwargs)
            if result is not tensor and to_host:
                downloads.host_reads(tensor)
                mark(result, Place.PAGEABLE)
            elif result is not tensor:
                _note_result(result, tensor, False)
            return result

        _, _, non_blocking, _ = torch._C._nn._parse_to(*args, **_without_copy(kwargs))
        destination = Place.DEVICE
        if to_host:
            destination = Place.PINNED if non_blocking else Place.PAGEABLE
        _order(tensor, origin, destination, non_blocking)
        moved = mark(launches.launch(TensorBase.to, tensor, *args, **{**kwargs, "copy": True}), destination)
        _note_result(moved, tensor, non_blocking)
        return moved


def _without_copy(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in kwargs.items() if name != "copy"}


def _cpu(tensor: Tensor, **layout: Any) -> Tensor:
    return _to(tensor, HOST, **layout)


def _cuda(tensor: Tensor, device: Any = None, non_blocking: bool = False, **layout: Any) -> Tensor:
    return _to(tensor, DEVICE, non_blocking=non_blocking, **layout)


def _pin(tensor: Tensor, device: Any = None) -> Tensor:
    with work.Unseen():
        return tensor if place_of(tensor) is Place.PINNED else mark(tensor.clone(), Place.PINNED)


def _is_pinned(tensor: Tensor, device: Any = None) -> bool:
    with DisableTorchFunction():
        return place_of(tensor) is Place.PINNED


@launches.on_host
def mapped_view(tensor: Tensor) -> Tensor:
    """The device's view of a host buffer."""
    with work.Unseen():
        pinned = _pin(tensor)
        storage = borrow(pinned.untyped_storage())
        vars(storage)["owner"] = pinned
        return mark(Address.of(pinned).view_of(storage), Place.MAPPED)


def _read_by_host(name: str) -> Callable[..., Any]:
    original = getattr(TensorBase, name)

    def read(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        with DisableTorchFunction():
            if work.STATE.is_unseen:
                return original(tensor, *args, **kwargs)
            if place_of(tensor) not in ON_HOST:
                streams.downloads_from(tensor)
                streams.host_waits(f"Tensor.{name}")
            elif name == "numpy":
                return downloads.as_array(tensor, original(tensor, *args, **kwargs))
            else:
                downloads.host_reads(tensor)
            return original(tensor, *args, **kwargs)

    return read


def install() -> None:
    """On the class, because a function mode is off inside custom ops and in other threads."""
    stand_ins: dict[str, Callable[..., Any]] = {
        "copy_": _copy,
        "to": _to,
        "cpu": _cpu,
        "cuda": _cuda,
        "pin_memory": _pin,
        "is_pinned": _is_pinned,
        "record_stream": downloads.record_stream,
        **{name: _read_by_host(name) for name in _READ_BY_HOST},
    }
    for name, stand_in in stand_ins.items():
        setattr(Tensor, name, stand_in)
