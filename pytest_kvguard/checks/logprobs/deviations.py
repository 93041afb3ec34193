"""The engine's logprobs along its own tokens, against a reference."""

import math
from dataclasses import dataclass

from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.domain.findings import Finding
from pytest_kvguard.domain.schedule import Completion, Logprobs, Trace

# For the tiny models: three to five times the largest healthy error (docs/measurements.md).
_TINY_TOLERANCES = {"float32": 0.005, "float16": 0.03, "bfloat16": 0.15}
# Trained models amplify rounding, so theirs follow the noise measured in the same run.
_NOISE_FACTOR = 4
WIDEST_FROM_NOISE = 3.0  # a factor of 20 in probability: past it a pass means nothing
_COLD_PREFILL_TOLERANCES = {"float32": 0.05, "float16": 0.25, "bfloat16": 1.5}
# An engine measures its own noise there, so a broken one must not be able to excuse much.
_COLD_PREFILL_STRETCH = 2
# A measured tolerance lies between these multiples of the noise, as near the middle of the gap as they allow.
_LEAST_OVER_NOISE, _MOST_OVER_NOISE = 2.5, 3


@dataclass(frozen=True)
class Deviation:
    """The worst of one position's top tokens."""

    request: str
    position: int
    token: int
    engine: float
    reference: float

    @property
    def error(self) -> float:
        error = abs(self.engine - self.reference)
        return math.inf if math.isnan(error) else error


def tolerance(
    dtype: str, *, noise: float = 0, cold_prefill: bool = False, quantised_cache: bool = False
) -> float:
    """`quantised_cache` earns no allowance: its rounding is in the reference, or in `noise`."""
    table = _COLD_PREFILL_TOLERANCES if cold_prefill else _TINY_TOLERANCES
    if dtype not in table or not math.isfinite(noise):
        raise SetupError(
            f"No logprob tolerance can be derived for {dtype}. Set engine.dtype to bfloat16 or float32."
        )
    limit = max(table[dtype], _NOISE_FACTOR * noise)
    if cold_prefill:
        limit = min(limit, _COLD_PREFILL_STRETCH * table[dtype])
    return limit


def tolerance_between(noise: float, signal: float, dtype: str) -> float:
    """It never gives up the margin over the noise, even if a lost write then goes unseen."""
    least = tolerance(dtype) / _NOISE_FACTOR  # an engine rounds in places that transformers does not
    noise = max(noise, least)
    if not math.isfinite(noise):
        raise SetupError(f"This model's logprobs are not finite in {dtype}. Set engine.dtype to bfloat16.")
    return min(max(math.sqrt(noise * signal), _LEAST_OVER_NOISE * noise), _MOST_OVER_NOISE * noise)


def most_own_noise(dtype: str, is_cache_quantised: bool) -> float:
    """Of a noise that the engine measured on itself, or a broken one could excuse anything."""
    return tolerance(dtype) * (2 if is_cache_quantised else 0.5)


def deviations(completions: list[Completion], references: list[Logprobs]) -> list[Deviation]:
    """One for each output token. A position with nothing to compare counts as infinitely wrong."""
    found = []
    for done, reference in zip(completions, references, strict=True):
        for index, sampled in enumerate(done.tokens):
            ours, theirs = (
                steps[index] if index < len(steps) else {} for steps in (done.logprobs, reference)
            )
            position = len(done.prompt) + index
            pairs = [
                Deviation(done.name, position, token, ours[token], theirs[token])
                for token in ours
                if token in theirs
            ]
            nothing = Deviation(done.name, position, sampled, math.nan, math.nan)
            found.append(max(pairs, key=lambda pair: pair.error, default=nothing))
    return found


def check(
    workload: str,
    found: list[Deviation],
    limit: float,
    block_size: int,
    reference: str,
    trace: Trace | None = None,
) -> list[Finding]:
    bad = [deviation for deviation in found if deviation.error > limit]
    if not bad:
        return []
    first = bad[0]
    message = (
        f"Request {first.request!r} first goes wrong at position {first.position} "
        f"(its block {first.position // block_size}, offset {first.position % block_size}), "
        f"for token {first.token}:\n"
        f"engine {first.engine:.3f}, {reference} {first.reference:.3f}, tolerance {limit:.3f}.\n"
        f"{len(bad)} of {len(found)} positions are out of tolerance, "
        f"by up to {max(d.error for d in bad):.3f}."
    )
    step = trace.step_of(first.request, first.position - 1) if trace else None
    return [
        Finding(
            check="logprobs",
            rule="matches-reference",
            message=message,
            workload=workload,
            request=first.request,
            step=step,
        )
    ]


def largest_difference(first: list[Logprobs], second: list[Logprobs]) -> float:
    steps = [
        pair for ours, theirs in zip(first, second, strict=True) for pair in zip(ours, theirs, strict=True)
    ]
    differences = [
        abs(ours[token] - theirs[token]) for ours, theirs in steps for token in ours.keys() & theirs
    ]
    # max() would keep a NaN only if it came first.
    return math.nan if any(map(math.isnan, differences)) else max(differences, default=0.0)
