"""What `kernel[grid](...)` does. Python's part makes a `Launch`, and `submit` runs it."""

import copy
import math
import operator
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import torch
import triton
from triton.compiler import make_backend
from triton.runtime import jit

from pytest_kvguard.domain.errors import KernelRuleError
from pytest_kvguard.support import tracing
from pytest_kvguard.virtual_gpu.triton_cpu import faults, kernel, runtime
from pytest_kvguard.virtual_gpu.triton_cpu.front_end import Variant
from pytest_kvguard.virtual_gpu.triton_cpu.kernel import Kernel

BUILD_ONLY = object()  # as `warmup`. Any other warm-up is skipped: it builds variants that may never run
_LARGEST_GRID = (2**31 - 1, 65535, 65535)
_WORD = 2**64 - 1
# vLLM hands these kernels its first adapter's weights, from which they stride on to the others'.
_REACH_END_OF_STORAGE = {("_lora_shrink_kernel", "lora_ptr"), ("_lora_expand_kernel", "lora_ptr")}
# These load addresses that lie before their tensors, and so perhaps in others, and add an offset.
_LOAD_BIASED_ADDRESSES = {"_apply_prompt_embeds_kernel"}
Argument = tuple[str, str, Any]  # its name, Triton's name for its type, and its value


class Launch:
    """A kernel with its addresses, scalars and grid fixed, as a CUDA graph would keep it."""

    def __init__(self, name: str, built: Kernel, grid: Sequence[int], arguments: list[Argument]) -> None:
        self.name = name
        self.tensors: dict[str, torch.Tensor] = {}
        self._kernel, self._grid = built, _pack_grid(name, grid)
        # A program that writes a neighbour's place is covered up if the neighbour always runs later.
        self._is_backwards = sum(grid) % 2 == 0 and not built.description.has_atomics
        self._names = [argument for argument, _kind, _value in arguments]
        self._layouts: list[faults.Layout] = []
        codes, words = "", []
        for argument, kind, value in arguments:
            if kind.startswith(("fp", "bf")):
                codes += "d"
                words.append(value)
            else:
                codes += "Q"
                words.append(self._pointer(argument, value) if kind[0] == "*" else int(value) & _WORD)
        self._arguments = struct.pack(codes, *words)
        self._extents = struct.pack(f"{2 * len(self._layouts)}Q", *_bounds(self._layouts))

    @property
    def written(self) -> set[str]:
        """The tensors that it may store to. Those reached through an address that it loads are not known."""
        return {self._names[position] for position in self._kernel.description.written} & self.tensors.keys()

    def run(self) -> None:
        """Touches no Python tensor, so no torch mode sees it."""
        how = (self.name in _LOAD_BIASED_ADDRESSES, self._is_backwards)
        if fault := runtime.run(self._kernel.program, self._arguments, self._grid, self._extents, *how):
            site = self._kernel.description.sites[fault.site]
            raise faults.explain(self.name, fault, site, self._layouts, self._names)

    def _pointer(self, name: str, value: Any) -> int:
        tensor = value.base if isinstance(value, jit.TensorWrapper) else value
        number = runtime.FIRST_ARGUMENT_EXTENT + len(self._layouts)
        if not isinstance(tensor, torch.Tensor) or number == runtime.MOST_EXTENTS:
            address: int = value.data_ptr() if hasattr(value, "data_ptr") else value or 0
            return runtime.UNKNOWN_EXTENT << runtime.ADDRESS_BITS | address
        start, shape, strides, size = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.itemsize
        span = 0 if 0 in shape else 1 + sum(map(operator.mul, shape, strides)) - sum(strides)
        if (self.name, name) in _REACH_END_OF_STORAGE:
            span = tensor.untyped_storage().nbytes() // size - int(tensor.storage_offset())
        self.tensors[name] = tensor
        self._layouts.append(faults.Layout(name, shape, strides, size, start, span))
        return number << runtime.ADDRESS_BITS | start


def _bounds(layouts: list[faults.Layout]) -> Iterator[int]:
    """Starts and ends. Tensors that interleave share theirs, as a kernel may reach one from another."""
    with_gaps = [each for each in layouts if each.span > math.prod(each.shape)]
    for layout in layouts:
        start, end = layout.start, layout.end
        if layout in with_gaps:
            for other in with_gaps:
                if other.start < layout.end and layout.start < other.end:
                    start, end = min(start, other.start), max(end, other.end)
        yield from (start, end)


def submit(launch: Launch) -> None:
    """Every launch ends here. Wrap it to record launches, or to put them off."""
    launch.run()


class _Variants:
    """Those of one kernel that this process has loaded."""

    def __init__(self, function: Any) -> None:
        self._function = function
        self._backend = make_backend(triton.runtime.driver.active.get_current_target())
        self._built: dict[object, Kernel] = {}
        # An integer that is 1 becomes a constant, as on a GPU. Alignment would only multiply the builds.
        parameters = [copy.copy(parameter) for parameter in function.params]
        for parameter in parameters:
            parameter.do_not_specialize_on_alignment = True
        self.bind = jit.create_function_from_signature(function.signature, parameters, self._backend)

    def get(self, bound: dict[str, Any], specialisation: list[Any], options: dict[str, Any]) -> Kernel:
        types = [type(constant) for _, constant in specialisation]  # 1, 1.0 and True are equal as keys
        key = (*specialisation, *types, repr(options))
        if (built := self._built.get(key)) is None:
            built = self._built[key] = kernel.build(self._variant(bound, specialisation, options))
            tracing.note(built.description.lines)
        return built

    def _variant(self, bound: dict[str, Any], specialisation: list[Any], options: dict[str, Any]) -> Variant:
        function, backend = self._function, self._backend
        if function.is_gluon():
            raise kernel.lack(function, "Gluon")
        for name, kind, _ in _arguments(bound, specialisation):
            if kind.startswith("tensordesc"):
                raise kernel.lack(function, f"the tensor descriptor {name}, which was made on the host")
        if not options["debug"]:  # the checks for overflow would be built, and then thrown away
            options = {**options, "sanitize_overflow": False}
        parsed, signature, constants, _ = function._pack_args(
            backend, options, bound, specialisation, options
        )
        return Variant(function, backend, parsed, signature, constants)


class _Compiled:
    """In place of the GPU's binary. A class of our own, so that using it is seen as the virtual GPU's gap."""

    def __init__(self, function: Any) -> None:
        self._function = function

    def __getitem__(self, _grid: Any) -> NoReturn:
        raise kernel.lack(self._function, "a launch of the GPU's binary")


def run(function: Any, /, *args: Any, grid: Any, warmup: Any, **kwargs: Any) -> _Compiled:
    """Takes the place of `JITFunction.run`."""
    if warmup and warmup is not BUILD_ONLY:
        return _Compiled(function)
    for hook in function.pre_run_hooks:
        hook(*args, **kwargs)
    if "kvguard_variants" not in vars(function):
        function.kvguard_variants = _Variants(function)
    with torch._C.DisableTorchFunction():
        bound, specialisation, options = function.kvguard_variants.bind(*args, **kwargs)
    options["debug"] = bool(options.get("debug", function.debug) or triton.knobs.runtime.debug)
    built = function.kvguard_variants.get(bound, specialisation, options)
    if warmup:
        return _Compiled(function)
    if callable(grid):  # before any address is taken, since it may resize an argument
        grid = grid(bound)
    grid = [operator.index(size) for size in grid]
    with torch._C.DisableTorchFunction():
        launch = Launch(function.__name__, built, grid, _arguments(bound, specialisation))
    submit(launch)
    return _Compiled(function)


def _arguments(bound: dict[str, Any], specialisation: list[Any]) -> list[Argument]:
    """Those that are not constants, with tuples flattened."""
    arguments: list[Argument] = []
    for (name, value), (kind, _) in zip(bound.items(), specialisation, strict=True):
        if isinstance(kind, tuple):
            arguments += _members(name, kind, value)
        elif kind != "constexpr":
            arguments.append((name, kind, value))
    return arguments


def _members(name: str, kinds: tuple[Any, ...], values: tuple[Any, ...]) -> Iterator[Argument]:
    for position, (kind, value) in enumerate(zip(kinds, values, strict=True)):
        if isinstance(kind, tuple):
            yield from _members(f"{name}[{position}]", kind, value)
        elif kind != "constexpr":
            yield f"{name}[{position}]", kind, value


def _pack_grid(name: str, grid: Sequence[int]) -> bytes:
    sizes = (grid[0], *grid[1:], 1, 1)[:3]
    if min(sizes) <= 0:
        return struct.pack("3i", 0, 0, 0)
    if any(map(operator.gt, sizes, _LARGEST_GRID)):
        raise KernelRuleError(f"{name}: a grid may be {_LARGEST_GRID} at most, and it is {sizes}")
    return struct.pack("3i", *sizes)
