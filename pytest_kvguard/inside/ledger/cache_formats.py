"""What each quantised cache gives back for the keys and values that it was given.

A number near the middle of two codes may get either, so each is rounded twice, nudged down and up.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pytest_kvguard.inside.ledger.operations import Floats

_NUDGE = 1e-3  # of a step
_HALF_ROUNDING, _BF16_ROUNDING = 2.0**-10, 2.0**-7
_FP4_GROUP, _FP4_SCALE = 32, 0.156  # UltraQuant's
Round = Callable[[Floats, float], Floats]  # of the last axis, with a nudge


class Rounded(NamedTuple):
    middle: Floats
    slack: Floats  # how far from that it may be


@dataclass(frozen=True)
class Format:
    keys: Round
    values: Round
    queries: Round = lambda numbers, _nudge: numbers
    is_rotated: bool = False  # keys and queries, before they are rounded
    rounding: float = _HALF_ROUNDING  # of its kernels' arithmetic, if the model's own dtype is finer

    def turned(self, numbers: Floats) -> Floats:
        return numbers @ _rotation(numbers.shape[-1]) if self.is_rotated else numbers


@functools.cache
def _rotation(size: int) -> Floats:
    from scipy.linalg import hadamard  # which is slow to import

    return np.asarray(hadamard(size) / np.sqrt(size))


def rounded(round_: Round, numbers: Floats) -> Rounded:
    low, high = round_(numbers, -_NUDGE), round_(numbers, _NUDGE)
    return Rounded((low + high) / 2, np.abs(high - low) / 2)


def _floats(digits: int, least_step: float, largest: float, numbers: Floats, nudge: float) -> Floats:
    steps = np.maximum(np.exp2(np.frexp(numbers)[1] - 1.0 - digits), least_step)
    return np.asarray(np.clip(np.round(numbers / steps + nudge) * steps, -largest, largest))


_E4M3_LARGEST = 448
_e4m3 = functools.partial(_floats, 3, 2.0**-9, _E4M3_LARGEST)
_e2m1 = functools.partial(_floats, 1, 0.5, 6)


def _integers(numbers: Floats, nudge: float) -> Floats:
    return np.round(numbers + nudge)


def _by_head(round_: Round, largest: float, numbers: Floats, nudge: float) -> Floats:
    scales = np.maximum(np.abs(numbers).max(axis=-1, keepdims=True) / largest, 1e-6)
    return np.asarray(round_(numbers / scales, nudge) * scales)


def _sixteen_levels(numbers: Floats, nudge: float) -> Floats:
    least = numbers.min(axis=-1, keepdims=True)
    step = np.maximum((numbers.max(axis=-1, keepdims=True) - least) / 15, 1e-8)
    return np.asarray(_integers((numbers - least) / step, nudge) * step.astype(np.float16) + least)


def _fp4_groups(numbers: Floats, nudge: float) -> Floats:
    groups = numbers.reshape(*numbers.shape[:-1], -1, _FP4_GROUP)
    largest = np.maximum(np.abs(groups).max(axis=-1, keepdims=True), 1e-30)
    scales = np.exp2(_integers(np.log2(_FP4_SCALE * largest), nudge))
    return np.asarray((_e2m1(groups / scales, nudge) * scales).reshape(numbers.shape))


_INT8 = functools.partial(_by_head, _integers, 127)
_FP8 = functools.partial(_by_head, _e4m3, _E4M3_LARGEST)
FORMATS = {
    "int8_per_token_head": Format(_INT8, _INT8),
    "fp8_per_token_head": Format(_FP8, _FP8),
    "turboquant_k8v4": Format(_e4m3, _sixteen_levels),
    "ultraquant_4bit": Format(_fp4_groups, _fp4_groups, _e4m3, is_rotated=True, rounding=_BF16_ROUNDING),
}
