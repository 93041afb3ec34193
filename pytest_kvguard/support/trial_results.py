"""What one side made of a call, as it crosses processes."""

import re
from dataclasses import dataclass, field
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray

from pytest_kvguard.support.raised import Raised

_REFERENCES = "pytest_kvguard.virtual_gpu.kernels."
# The types in which Python's asserts, TORCH_CHECK and their like arrive.
_CHECKS = {"AssertionError", "RuntimeError", "ValueError"}
# These arrive in the same types, and say nothing of the input.
_ACCIDENTS = {"BackendCompilerFailed", "InductorError", "OutOfMemoryError", "RecursionError"}
_ACCIDENT_WORDS = re.compile(
    r"\b(ninja|nvcc|nvrtc|ptxas)\b|c compiler|compilation failed|out of memory|no kernel image"
    r"|undefined symbol|failed to (download|load)|is not available|could not run '"
    r"|expected a value of type|expected at most \d+ argument|missing value for argument",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Output:
    dtype: str
    values: NDArray[np.float64]
    tolerance: float = 0  # as a share of the largest magnitude along the last axis


@dataclass(frozen=True)
class Result:
    """A reference that finds no fault with an input, but cannot compute its answer, has `accepted` it.

    `crashed` is a fault on the device or the end of the process. `broke` is any other failure.
    """

    state: Literal["answered", "accepted", "refused", "crashed", "broke"]
    outputs: dict[str, Output] = field(default_factory=dict)
    message: str = ""

    @classmethod
    def of_exception(cls, raised: Raised, in_kernel: bool, device_works: bool) -> Self:
        summary = f"{raised.types[0]}: {raised.message.strip()[:1500]}"
        if in_kernel and "MissingKernelError" in raised.types:
            return cls("accepted", message=summary)
        if _is_accident(raised) or not in_kernel or not _CHECKS.intersection(raised.types):
            trace = "\n".join(raised.text.splitlines()[-20:])
            return cls("broke", message=f"{summary}\n{trace}")
        return cls("refused" if device_works else "crashed", message=summary)


def _is_accident(raised: Raised) -> bool:
    if _ACCIDENTS.intersection(raised.types) or _ACCIDENT_WORDS.search(raised.message):
        return True
    is_in_reference = any(frame.module.startswith(_REFERENCES) for frame in raised.frames)
    return is_in_reference and not raised.is_deliberate  # its arithmetic tripped, and no rule spoke
