"""Errors, sorted by whom they blame."""


class SetupError(Exception):
    """The input, the machine or kvguard is at fault. The message names the cause and the remedy."""


class MissingKernelError(SetupError):
    """The virtual GPU has no reference for a kernel, or for one of its arguments."""

    def __init__(self, kernel: str) -> None:
        super().__init__(
            f"The virtual GPU has no reference for {kernel}. Run this case on a real GPU, or supply one "
            "through KVGUARD_KERNELS (docs/backends.md)."
        )


class KernelBuildError(SetupError):
    """This machine could not build, keep or load a Triton kernel for the virtual GPU."""


class KernelFaultError(RuntimeError):
    """vLLM misused the device. Nothing after that is sound, so the case fails even if vLLM catches this."""

    rule = "no-crash"


class DeviceAssertionError(KernelFaultError):
    """One of the kernel's own assertions did not hold."""


class OutOfBoundsError(KernelFaultError):
    """The kernel reached outside a tensor."""

    rule = "kernel-in-bounds"


class CaptureError(KernelFaultError):
    """The host did what CUDA forbids while a graph is captured."""

    rule = "graph-capturable"


class FreedInputError(KernelFaultError):
    """A graph was replayed after memory that it reads had been freed."""

    rule = "graph-input-alive"


class HostRaceError(KernelFaultError):
    """The host changed pinned memory that unfinished work reads, or read some that it writes."""

    rule = "host-waits-for-device"


class StreamRaceError(KernelFaultError):
    """A copy reads memory that another stream may still write, or write again."""

    rule = "copy-waits-for-source"


class KernelRuleError(RuntimeError):
    """vLLM called a kernel in a way that the real kernel refuses or gets wrong."""


class NotRunError(Exception):
    """This case or check cannot run here, for the reason given."""


class RefusedError(Exception):
    """vLLM turned the case down at selection."""


NO_FAULT_OF_VLLM = (SetupError, NotRunError, RefusedError)
UNSEEN_BY_A_REAL_GPU = (OutOfBoundsError, CaptureError, FreedInputError, HostRaceError, StreamRaceError)
