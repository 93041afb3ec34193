"""The GPU and the library release whose rules apply.

A rule that only the older release has applies up to the older, and one that only the newer has applies from
the newer on. A release in between gets neither.
"""

import torch

from pytest_kvguard.virtual_gpu.kernels import releases, rules

VLLM, FLASHINFER = releases.VLLM, releases.FLASHINFER
PROCESSORS = 132


def is_older(library: str) -> bool:
    return releases.era(library) == "older"


def is_newer(library: str) -> bool:
    return releases.era(library) == "newer"


def generation(default: int) -> int:
    """The major compute capability, or `default` for a reference that is called with no device at all."""
    try:
        return torch.cuda.get_device_capability()[0]
    except (AssertionError, RuntimeError):
        return default


def require_generation(kernel: str, *supported: int) -> int:
    major = generation(default=supported[0])
    rules.require_one_of(kernel, "the major compute capability", major, supported)
    return major
