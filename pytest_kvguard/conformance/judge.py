"""Compares the reference's result with the real kernel's. Each function gives a disagreement, or None."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pytest_kvguard.support.trial_results import Output, Result


@dataclass(frozen=True)
class Pair:
    reference: Result
    real: Result


def _errors(reference: Output, real: Output) -> NDArray[np.float64]:
    """Each as a share of the largest magnitude in its row. NaN and infinity are infinitely wrong."""
    ours, theirs = np.atleast_1d(reference.values, real.values)
    with np.errstate(all="ignore"):
        scale = np.abs(ours).max(axis=-1, keepdims=True, initial=0)
        errors = np.where(ours == theirs, 0, np.abs(ours - theirs) / scale)
    return np.where(np.isfinite(ours) & np.isfinite(theirs) & ~np.isnan(errors), errors, math.inf)


def difference(reference: dict[str, Output], real: dict[str, Output]) -> str | None:
    if reference.keys() != real.keys():
        return f"The reference gives {sorted(reference)}, and the real kernel {sorted(real)}."
    if not any(output.values.size for output in reference.values()):
        return "Neither side gave anything to compare."
    for name, ours in reference.items():
        theirs = real[name]
        if (ours.dtype, ours.values.shape) != (theirs.dtype, theirs.values.shape):
            return (
                f"{name} is {ours.dtype} {ours.values.shape} from the reference, "
                f"and {theirs.dtype} {theirs.values.shape} from the real kernel."
            )
        errors = _errors(ours, theirs)
        if wrong := int((errors > ours.tolerance).sum()):
            worst = int(errors.argmax())
            place = [int(index) for index in np.unravel_index(worst, errors.shape)]
            return (
                f"{wrong} of {errors.size} values of {name} differ. At {place} the reference gives "
                f"{ours.values.flat[worst]:.6g} and the real kernel {theirs.values.flat[worst]:.6g}: "
                f"an error of {errors.max():.3g} of the row's largest value, against {ours.tolerance:g}."
            )
    return None


def share_of_tolerance(pair: Pair) -> float:
    """How near a pair that agrees came to disagreeing, from 0 to 1."""
    shares = [
        float(_errors(ours, pair.real.outputs[name]).max(initial=0)) / ours.tolerance
        for name, ours in pair.reference.outputs.items()
        if ours.tolerance
    ]
    return max(shares, default=0.0)


def legal(pair: Pair) -> str | None:
    reference, real = pair.reference, pair.real
    if real.state not in ("answered", "refused"):
        return f"The real kernel did not run: {real.message}"
    if reference.state in ("crashed", "broke"):
        return f"The reference did not run: {reference.message}"
    if reference.state == real.state == "refused":
        return f"Both refuse an input that should be legal. The real kernel says {real.message}"
    if real.state == "refused":
        return f"The reference lacks a rule: it accepts what the real kernel refuses with {real.message}"
    if reference.state == "refused":
        return f"The reference invents a rule: the real kernel answers, but it says {reference.message}"
    if reference.state == "accepted":
        return f"The reference computes no answer: {reference.message}"
    return difference(reference.outputs, real.outputs)


def illegal(pair: Pair, control: Pair, is_silent: bool) -> str | None:
    """`control` had the same input without the violation. A kernel that fails on both has refused nothing."""
    reference, real = pair.reference, pair.real
    if problem := legal(control):
        return f"Its control must agree first. {problem}"
    if real.state in ("accepted", "broke"):
        return f"The real kernel failed, but not by refusing the input: {real.message}"
    if reference.state in ("crashed", "broke"):
        return f"The reference failed, but not by refusing the input: {reference.message}"
    if reference.state != "refused":
        what = "answers too" if real.state == "answered" else f"says {real.message}"
        return f"The reference lacks a rule: it accepts this illegal input. The real kernel {what}"
    if real.state != "answered":
        return None
    if is_silent and difference(control.reference.outputs, real.outputs):
        return None
    answers = "answers rightly" if is_silent else "answers"
    return f"The reference invents a rule: the real kernel {answers}, but it says {reference.message}"


def assumed(real: Result, expects: dict[str, int]) -> str | None:
    if real.state != "answered":
        return f"The trial did not run: {real.message}"
    seen = {name: output.values.tolist() for name, output in real.outputs.items()}
    return None if seen == expects else f"kvguard assumes {expects}, but this GPU gives {seen}."
