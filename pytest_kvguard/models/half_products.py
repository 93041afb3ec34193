"""The reference multiplies halves in fp32 and then rounds, as a GPU does. CPUs are far slower in half."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_HALVES = (torch.float16, torch.bfloat16)
_PRODUCTS = (torch.nn.functional.linear, torch.matmul, Tensor.matmul, torch.bmm)


class Widened(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _PRODUCTS or kwargs or args[0].dtype not in _HALVES:
            return func(*args, **(kwargs or {}))
        return func(*(each if each is None else each.float() for each in args)).to(args[0].dtype)
