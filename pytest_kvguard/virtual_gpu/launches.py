"""Runs a reference as a GPU runs a kernel: out of the host's sight, and as one node of a graph."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

from pytest_kvguard.domain.errors import KernelRuleError
from pytest_kvguard.virtual_gpu import in_flight, pools, streams, work
from pytest_kvguard.virtual_gpu.placement import Place, made_in, place_of, tensors_in

Result = TypeVar("Result")


def launch(reference: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
    if work.STATE.is_unseen:
        return reference(*args, **kwargs)
    with work.Unseen():
        outputs = _outputs(kwargs)
        if graph := work.STATE.capture:
            result: Result = graph.add_reference(reference, args, kwargs, outputs)
            return result
        result = reference(*args, **kwargs)
        for tensor in tensors_in((args, kwargs)):
            if place_of(tensor) is Place.MAPPED:
                streams.reads(tensor, getattr(reference, "__name__", "a kernel"))
        made = made_in(result, (args, kwargs))
        pools.note(made)
        streams.writes(*made, *outputs)
        return result


def _outputs(kwargs: dict[str, Any]) -> list[Tensor]:
    """A reference has no schema, so only an argument's name can say that it is written."""
    named = tensors_in([kwargs.get("out"), kwargs.get("output")])
    return [tensor for tensor in named if place_of(tensor) is Place.DEVICE]


def as_kernel(reference: Callable[..., Result]) -> Callable[..., Result]:
    if getattr(reference, "is_on_host", False):
        return reference

    @functools.wraps(reference)
    def kernel(*args: Any, **kwargs: Any) -> Result:
        return launch(reference, *args, **kwargs)

    return kernel


def on_host(function: Callable[..., Result]) -> Callable[..., Result]:
    """Marks a stand-in for a library's own Python, which keeps state, and calls `launch` for its kernels."""
    vars(function)["is_on_host"] = True
    return function


def submit_compiled(kernel: Any) -> None:
    """A Triton launch, whose addresses and scalars are frozen already."""
    if work.STATE.is_unseen:  # a part of another kernel, as when vLLM puts its own in place of torch's
        kernel.run()
        return
    with work.Unseen():
        written, tensors = kernel.written, dict(kernel.tensors)
        for name, tensor in tensors.items():
            if place_of(tensor) is Place.PAGEABLE and tensor.numel():
                raise KernelRuleError(f"{kernel.name}: {name} is in pageable memory, out of a GPU's reach")
        if graph := work.STATE.capture:
            kernel.tensors.clear()  # a graph keeps none alive
            graph.add_compiled(kernel.name, tensors, written, kernel.run)
            return
        mapped = {name: tensor for name, tensor in tensors.items() if place_of(tensor) is not Place.DEVICE}
        for name in mapped.keys() & written:
            in_flight.device_writes(mapped.pop(name))
        kernel.run()
        streams.writes(*(tensors[name] for name in written))
        for name, tensor in mapped.items():
            streams.reads(tensor, f"{kernel.name}({name})")
