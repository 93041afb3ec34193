"""The checks that the real kernels' rules are written in.

A `require_*` that fails is a KernelRuleError: the real kernel refuses that call, or gets it wrong.
A `refuse_*` is a MissingKernelError: the call may be legal, but the reference does not implement it.
"""

import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from pytest_kvguard.domain.errors import KernelRuleError, MissingKernelError

Result = TypeVar("Result")

FP8 = torch.float8_e4m3fn
# What a real kernel leaves undefined. It is finite, as vLLM takes a log-sum-exp of NaN for an empty context.
POISON = 8.0
HALVES = (torch.float16, torch.bfloat16)
FLOATS = (torch.float32, *HALVES)

# Arguments that steer launches or scratch space, and cannot change a result.
_TUNING = frozenset({
    "deterministic", "disable_split_kv", "enable_pdl", "fixed_split_size", "multi_ctas_kv_counter_buffer",
    "non_blocking", "workspace_buffer",
})  # fmt: skip


def in_order(names: str) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """Gives a reference the real function's order of positional arguments, `self` included."""
    order = names.split()

    def decorate(reference: Callable[..., Result]) -> Callable[..., Result]:
        @functools.wraps(reference)
        def by_name(*args: Any, **kwargs: Any) -> Result:
            if len(args) > len(order):
                raise MissingKernelError(f"{reference.__name__} with {len(args)} positional arguments")
            return reference(**dict(zip(order, args, strict=False)), **kwargs)

        vars(by_name)["positional"] = order
        return by_name

    return decorate


def _named(value: object) -> str:
    return str(value).removeprefix("torch.")


def require(holds: object, kernel: str, rule: str) -> None:
    if not holds:
        raise KernelRuleError(f"{kernel}: {rule}")


def require_one_of(kernel: str, what: str, value: object, allowed: Collection[object]) -> None:
    if value not in allowed:
        raise KernelRuleError(
            f"{kernel}: {what} must be {' or '.join(map(_named, allowed))}, not {_named(value)}"
        )


def require_multiple(kernel: str, what: str, value: int, factor: int) -> None:
    require(value % factor == 0, kernel, f"{what} must be a multiple of {factor}, not {value}")


def require_within(kernel: str, name: str, limit: int | None, lengths: Iterable[int]) -> None:
    """Real kernels size their grids by such a limit, and drop whatever lies past it."""
    longest = max(lengths, default=0)
    require(
        limit is None or longest <= limit, kernel, f"{name} is {limit}, but a sequence has {longest} tokens"
    )


def require_rows(kernel: str, needed: int, **tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        require(len(tensor) >= needed, kernel, f"{name} has {len(tensor)} rows, but {needed} are used")


def _given(tensors: dict[str, Tensor | None]) -> list[tuple[str, Tensor]]:
    return [(name, tensor) for name, tensor in tensors.items() if tensor is not None]


def require_dtype(kernel: str, *allowed: torch.dtype, **tensors: Tensor | None) -> None:
    for name, tensor in _given(tensors):
        require_one_of(kernel, name, tensor.dtype, allowed)


def require_shape(kernel: str, shape: Sequence[int], **tensors: Tensor | None) -> None:
    for name, tensor in _given(tensors):
        require_one_of(kernel, f"the shape of {name}", tuple(tensor.shape), [tuple(shape)])


def require_dimensions(kernel: str, *allowed: int, **tensors: Tensor | None) -> None:
    for name, tensor in _given(tensors):
        require_one_of(kernel, f"the number of dimensions of {name}", tensor.dim(), allowed)


def require_contiguous(kernel: str, **tensors: Tensor | None) -> None:
    for name, tensor in _given(tensors):
        require(tensor.is_contiguous(), kernel, f"{name} must be contiguous")


def require_last_contiguous(kernel: str, **tensors: Tensor | None) -> None:
    for name, tensor in _given(tensors):
        holds = tensor.stride(-1) == 1 or tensor.shape[-1] <= 1
        require(holds, kernel, f"the last dimension of {name} must be contiguous")


def require_storage(kernel: str, shape: Sequence[int], **tensors: Tensor) -> None:
    """For a kernel that follows a tensor's strides over a shape of its own, which may be larger."""
    for name, tensor in tensors.items():
        last = sum((size - 1) * stride for size, stride in zip(shape, tensor.stride(), strict=True))
        held = tensor.untyped_storage().nbytes() // tensor.itemsize - tensor.storage_offset()
        rule = (
            f"{name} is read as {tuple(shape)}, which spans {last + 1} elements, but its storage has {held}"
        )
        require(0 in shape or last < held, kernel, rule)


def require_indices(kernel: str, **tensors: Tensor | None) -> None:
    """For what a kernel reads through a bare `int *`."""
    require_dtype(kernel, torch.int32, **tensors)
    require_contiguous(kernel, **tensors)


def require_grouped_heads(kernel: str, heads: int, kv_heads: int) -> None:
    require(heads % kv_heads == 0, kernel, f"{kv_heads} KV heads do not divide {heads} query heads")


def output(kernel: str, out: Tensor | None, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """The caller's output tensor, checked, or else the one that the real kernel would make."""
    if out is None:
        return torch.full(tuple(shape), POISON, dtype=dtype)
    require_dtype(kernel, dtype, out=out)
    require_shape(kernel, shape, out=out)
    require_last_contiguous(kernel, out=out)
    return out


def refuse_unknown(kernel: str, arguments: dict[str, Any], neutral: dict[str, Any] | None = None) -> None:
    """Raises on any argument that asks for something the reference does not do."""
    for name, value in arguments.items():
        if name in _TUNING or value is None:
            continue
        if isinstance(value, Tensor) and name not in (neutral or {}):  # a sink of zeros is still a sink
            raise MissingKernelError(f"the argument {name} of {kernel}")
        is_neutral = value == (neutral or {}).get(name, 0)
        if not (is_neutral.all() if isinstance(is_neutral, Tensor) else is_neutral):
            raise MissingKernelError(f"the argument {name} of {kernel}")


def is_quantised(dtype: torch.dtype) -> bool:
    return dtype.itemsize == 1


def refuse_packed(kernel: str, cache_dtype: torch.dtype) -> None:
    """A cache of integers holds a format of its own, such as nvfp4. One of fp8 is read as it stands."""
    if not cache_dtype.is_floating_point:
        raise MissingKernelError(f"{kernel} with a {_named(cache_dtype)} cache")


def refuse_quantised(kernel: str, cache_dtype: str | torch.dtype) -> None:
    """Call it after the rules, so that a call that the real kernel refuses is refused as that."""
    if _named(cache_dtype) not in ("auto", "float32", "float16", "bfloat16"):
        raise MissingKernelError(f"{kernel} with a {_named(cache_dtype)} cache")
