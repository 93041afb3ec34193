"""The masks of packed bits that vLLM's CuTe functions give FlashAttention 4 for a sparse prefill."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pytest_kvguard.domain.errors import MissingKernelError
from pytest_kvguard.virtual_gpu.kernels import paged, rules

_WORD = 32
# Whether a request's keys start at the bit that the last word of its first row names.
_HAS_OFFSET = {"dense_mask_mod": False, "offset_dense_mask_mod": True}


def sight(kernel: str, mask_mod: Any, tensors: Sequence[Tensor], causal: bool) -> paged.Sight:
    name = getattr(mask_mod, "__name__", repr(mask_mod))
    if name not in _HAS_OFFSET:
        raise MissingKernelError(f"{kernel} with the mask_mod {name}")
    (words,) = tensors
    rules.require_dtype(kernel, torch.int32, mask=words)
    rules.require_dimensions(kernel, 3, mask=words)
    rules.require_last_contiguous(kernel, mask=words)

    def visible(request: int, row: slice, keys: int) -> Tensor:
        rules.require_rows(kernel, request + 1, mask=words)
        queries, first = row.stop - row.start, int(words[request, 0, -1]) if _HAS_OFFSET[name] else 0
        rules.require(first >= 0, kernel, f"the keys cannot start at bit {first} of the mask's width")
        rules.require_within(kernel, "the mask's height", words.shape[1], [queries])
        rules.require_within(kernel, "the mask's width", words.shape[2] * _WORD, [first + keys])
        bits = torch.arange(first, first + keys)
        chosen = (words[request, :queries, bits // _WORD] >> bits % _WORD & 1).bool()
        in_order = paged.visibility(queries, keys, causal)
        return chosen if in_order is None else chosen & in_order

    return visible
