"""What a plugin's metadata builder says that it holds, in its attribute `kvguard_geometry`."""

import functools
from collections.abc import Mapping
from typing import Any

import torch

from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.domain.snapshot import Holds
from pytest_kvguard.support.patching import on_device

ATTRIBUTE = "kvguard_geometry"
BLOCK_SIZE, LENGTH, UNRELATED = "kernel-block-size", "max-model-len", "unrelated"
_BUFFERS: tuple[Holds, ...] = ("columns", "whole-rows", "pages", "rows")
_MEANINGS = (BLOCK_SIZE, LENGTH, *_BUFFERS, UNRELATED)


class Declarations:
    """By dotted attribute. A class adds to those of its bases. One that cannot be read is an error."""

    def __init__(self, builder: Any) -> None:
        self._builder, self._name = builder, f"{type(builder).__name__}.{ATTRIBUTE}"
        owners = [*reversed(type(builder).__mro__), builder]
        tables = [vars(owner)[ATTRIBUTE] for owner in owners if ATTRIBUTE in getattr(owner, "__dict__", ())]
        self.are_made = bool(tables)
        self.meanings: dict[str, str] = {}
        for table in tables:
            if not isinstance(table, Mapping) or not all(each in _MEANINGS for each in table.values()):
                raise SetupError(f"{self._name} must map attributes to one of: {', '.join(_MEANINGS)}.")
            self.meanings |= table

    def numbers(self, meaning: str) -> dict[str, int]:
        return {path: self._read(path, int) for path, own in self.meanings.items() if own == meaning}

    def buffers(self) -> dict[str, tuple[Holds, int]]:
        return {
            path: (holds, _size(self._read(path, torch.Tensor), holds))
            for path, meaning in self.meanings.items()
            for holds in _BUFFERS
            if meaning == holds
        }

    def _read(self, path: str, kind: type) -> Any:
        try:
            value = on_device(functools.reduce(getattr, str(path).split("."), self._builder))
        except AttributeError:
            raise SetupError(f"{self._name} names {path!r}, which the builder does not have.") from None
        if not isinstance(value, kind) or getattr(value, "ndim", 1) == 0:
            raise SetupError(f"{self._name} names {path!r}, which is {value!r:.60}, and no {kind.__name__}.")
        return value


def _size(tensor: torch.Tensor, holds: Holds) -> int:
    if holds == "pages":
        return tensor.numel()
    return tensor.shape[0 if holds == "rows" else -1]
