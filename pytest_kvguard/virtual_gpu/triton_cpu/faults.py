"""Puts into words why a kernel stopped."""

from typing import NamedTuple

from pytest_kvguard.domain.errors import DeviceAssertionError, KernelFaultError, OutOfBoundsError
from pytest_kvguard.virtual_gpu.triton_cpu import runtime
from pytest_kvguard.virtual_gpu.triton_cpu.kernel import Site
from pytest_kvguard.virtual_gpu.triton_cpu.runtime import Fault

_VERBS = {"tt.load": "reads", "tt.store": "writes"}


class Layout(NamedTuple):
    """A tensor argument, as it was when the launch was made."""

    name: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    element_size: int
    start: int
    span: int  # in elements

    @property
    def end(self) -> int:
        return self.start + self.span * self.element_size


def explain(
    kernel: str, fault: Fault, site: Site, layouts: list[Layout], names: list[str]
) -> KernelFaultError:
    """`layouts` has one for each extent among the arguments, and `names` one for each parameter."""
    where = f"in program {tuple(fault.program)}, at {site.place}"
    if site.op == "tt.assert":
        return DeviceAssertionError(
            f"CUDA error: device-side assert triggered. The Triton kernel {kernel} fails its assertion "
            f"{site.assertion!r}, {where}"
        )
    what = _target(fault, layouts, [names[position] for position in site.holding_address])
    return OutOfBoundsError(f"The Triton kernel {kernel} {_VERBS.get(site.op, 'updates')} {what}, {where}")


def _target(fault: Fault, layouts: list[Layout], holding_address: list[str]) -> str:
    number, address = divmod(fault.pointer, 1 << runtime.ADDRESS_BITS)
    argument = number - runtime.FIRST_ARGUMENT_EXTENT
    if 0 <= argument < len(layouts):
        name, shape, strides, element_size, start, span = layouts[argument]
        return (
            f"element {(address - start) // element_size} of {name}, which spans {span} "
            f"(shape {tuple(shape)}, strides {strides})"
        )
    offset, size = address - fault.extent.start, fault.extent.end - fault.extent.start
    origin = f" through an address from {' or '.join(holding_address)}" if holding_address else ""
    if size:
        return f"byte {offset} of a tensor of {size} bytes{origin}"
    return f"{address:#x}{origin}, which is in no live tensor"
