"""Multiplies halves in fp32, as tensor cores accumulate. Most CPUs are far slower in half."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pytest_kvguard.support.patching import around
from pytest_kvguard.virtual_gpu import launches, widened
from pytest_kvguard.virtual_gpu.kernels import rules


def _linear(original: Callable[..., Any], input: Any, weight: Any, bias: Any = None) -> Any:
    with torch._C.DisableTorchFunction():
        if weight.dtype not in rules.HALVES or input.dtype != weight.dtype or not input.numel():
            return original(input, weight, bias)
        copies = widened.copies_in(weight.untyped_storage())

    def linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        # oneDNN is twice as quick as torch's default on some CPUs.
        wide, bias = copies.of(weight), bias if bias is None else bias.float()
        return torch.ops.mkldnn._linear_pointwise(input.float(), wide, bias, "none", [], "").to(input.dtype)

    return launches.launch(linear, input, weight, bias)


def _bmm(original: Callable[..., Any], left: Any, right: Any, *, out: Any = None) -> Any:
    if left.dtype != right.dtype or (out is not None and out.dtype != left.dtype):
        return original(left, right, out=out)  # which refuses them, as on a GPU
    if isinstance(right, torch.nn.Parameter):
        product = _by_weight(original, left, right)
    else:
        product = original(left.float(), right.float())
    return product.to(left.dtype) if out is None else out.copy_(product)


def _by_weight(original: Callable[..., Any], left: Tensor, weight: Tensor) -> Any:
    with torch._C.DisableTorchFunction():
        copies = widened.copies_in(weight.untyped_storage())

    def bmm(left: Tensor, weight: Tensor) -> Any:
        return original(left.float(), copies.of(weight))

    return launches.launch(bmm, left, weight)


def install() -> None:
    around(torch.nn.functional, "linear", _linear)
    around(torch, "bmm", _bmm)
