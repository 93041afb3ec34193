"""fp32 copies of weights in half. Whatever writes a weight's memory must drop them, or they would hide it."""

from collections.abc import Iterable

import torch
from torch import Tensor, UntypedStorage

_MARK = "kvguard_widened"


class Copies:
    """Those of the views of one storage."""

    def __init__(self) -> None:
        self._by_view: dict[object, Tensor] = {}

    def of(self, weight: Tensor) -> Tensor:
        view = (torch._C.TensorBase.data_ptr(weight), weight.shape, weight.stride(), weight.dtype)
        if view not in self._by_view:
            self._by_view[view] = weight.detach().float()
        return self._by_view[view]

    def clear(self) -> None:
        self._by_view.clear()


def copies_in(storage: UntypedStorage) -> Copies:
    copies: Copies = vars(storage).setdefault(_MARK, Copies())
    return copies


def forget_storage(storage: UntypedStorage) -> None:
    if copies := vars(storage).get(_MARK):
        copies.clear()


def forget(written: Iterable[Tensor]) -> None:
    with torch._C.DisableTorchFunction():
        for tensor in written:
            if torch._C._has_storage(tensor):
                forget_storage(tensor.untyped_storage())
