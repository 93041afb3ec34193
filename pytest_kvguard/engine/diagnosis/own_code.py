"""Failures that are kvguard's: a mistake in its code inside the engine, or a lack of the virtual GPU."""

import re

from pytest_kvguard.domain.errors import MissingKernelError, NotRunError, SetupError
from pytest_kvguard.support.raised import Frame, Raised

_VIRTUAL_GPU = "pytest_kvguard.virtual_gpu"
_DRIVER = ("pytest_kvguard.inside.driver", "pytest_kvguard.inside.upkeep")
_GPU_LIBRARY = re.compile(
    r"(^|\.)(flashinfer|cutlass|cute|deep_gemm|tokenspeed\w*|tilelang|tvm_ffi|cuda)(\.|$)"
)
_MISSING_OP = re.compile(r"Could not run '([\w:.]+)' with arguments from the 'CPU' backend")
# What the virtual GPU leaves out, by the words in which vLLM or torch misses it.
_LEFT_OUT = {
    "Found no NVIDIA driver": "a call to NVIDIA's driver",
    "CUDA driver version is insufficient": "a call to NVIDIA's driver",
}


def stated(raised: Raised) -> Exception | None:
    """kvguard's own error, even where vLLM has wrapped it."""
    for link in (raised, *raised.causes):
        if link.own_kind == "not-run":
            return NotRunError(link.message)
        if link.own_kind == "setup":
            return SetupError(link.message)
    return None


def virtual_gpu_lack(raised: Raised) -> SetupError | None:
    if op := _MISSING_OP.search(raised.message):
        return MissingKernelError(f"the op {op[1]}")
    if raised.misfit and raised.misfit.startswith(_VIRTUAL_GPU):
        return MissingKernelError(f"this use of {raised.misfit} ({raised.message})")
    for frame in raised.frames:
        if _GPU_LIBRARY.search(frame.package):
            return MissingKernelError(f"{frame.function} in {frame.module}")
    if raised.is_a("TorchDynamoException"):  # it may have tripped over a stand-in
        return SetupError(
            "torch.compile cannot trace this model on the virtual GPU. Leave out compilation_config.mode, or "
            f"run this case on a real GPU. Dynamo says: {raised.message.splitlines()[0]}"
        )
    origin = raised.origin
    for words, thing in _LEFT_OUT.items():
        if words in origin.message and origin.is_a("ValueError", "RuntimeError", "ImportError"):
            return SetupError(
                f"The virtual GPU has no stand-in for {thing}. Run this case on a real GPU. "
                f"vLLM says: {origin.message}"
            )
    return None


def mistake(raised: Raised) -> SetupError | None:
    if not raised.misfit and not _is_in_own_code(raised):
        return None
    trace = "\n".join(raised.text.splitlines()[-30:])
    return SetupError(
        "kvguard's own code failed on this vLLM. See docs/extending.md for how to support a fork or a new "
        f"release.\n{trace}"
    )


def _is_in_own_code(raised: Raised) -> bool:
    frame = _responsible_frame(raised)
    if frame is None or frame.is_vllms or frame.passes_call_on:
        return False
    # That is how the driver reports blocks or requests that vLLM never lets go of.
    is_report = frame.module.startswith(_DRIVER) and raised.is_deliberate and raised.is_a("RuntimeError")
    return not is_report


def _responsible_frame(raised: Raised) -> Frame | None:
    """A library fails on its caller's behalf, and so does the virtual GPU, as a real one would."""
    for frame in reversed(raised.frames):
        if frame.is_vllms or (frame.is_kvguards and not frame.module.startswith(_VIRTUAL_GPU)):
            return frame
    return None
