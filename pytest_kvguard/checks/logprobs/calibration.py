"""A twin, or a quantised cache, measures its own noise and the signal of one lost write."""

import math

from pytest_kvguard.checks.examination import Calibration, Examination
from pytest_kvguard.checks.logprobs import deviations, references
from pytest_kvguard.domain.ask import Ask
from pytest_kvguard.domain.schedule import Completion, Logprobs, Workload
from pytest_kvguard.models import precision
from pytest_kvguard.workloads.builder import WorkloadBuilder

# Each is a prompt's length and the positions after it. Short contexts round worst, and long ones are sparse.
_NOISE_SHAPES = (*[(1, 12)] * 8, *[(1, 64)] * 3, (200, 160))
_NOISE_IMAGES, _AFTER_IMAGE = 3, 12
_LOSSY_PROMPTS = (22, 30, 38)


def is_needed(examination: Examination) -> bool:
    return examination.model.is_twin or precision.is_cache_quantised(examination.spec)


def measure(examination: Examination, ask: Ask) -> Calibration:
    is_cold = examination.compares_with_cold_prefill(ask)
    if is_cold not in examination.calibrations:
        noise = _decode_noise(examination, ask) if is_cold else _rounding_noise(examination)
        examination.calibrations[is_cold] = Calibration(noise, _lost_write_signal(examination, ask))
    return examination.calibrations[is_cold]


def inside_images(
    examination: Examination, prompts: list[Completion], exact: list[Logprobs], tolerance: float
) -> float:
    """The tolerance of scored prompts with images, whose own positions take the tower's rounding whole."""
    noise = _noise_of(examination, prompts, exact)
    return max(tolerance, deviations.tolerance_between(noise, math.inf, examination.built.resolved.dtype))


def _rounding_noise(examination: Examination) -> float:
    """transformers against itself, in the engine's dtype. The engine under test has no say in it."""
    builder = WorkloadBuilder("noise", examination.sizes, seed=0)
    texts = [
        Completion("noise", builder.tokens(prompt), builder.tokens(count), [{}] * count)
        for prompt, count in _NOISE_SHAPES
    ]
    if layout := examination.sizes.image:  # the tower rounds too
        texts += [
            Completion("noise", layout.tokens(seed), builder.tokens(_AFTER_IMAGE), [{}] * _AFTER_IMAGE)
            for seed in range(_NOISE_IMAGES)
        ]
    exact = examination.engine.reference(texts, "float32", references.rounding(examination))
    for text, logprobs in zip(texts, exact, strict=True):
        text.logprobs = logprobs
    return _noise_of(examination, texts, exact)


def _noise_of(examination: Examination, texts: list[Completion], exact: list[Logprobs]) -> float:
    engine, dtype = examination.engine, examination.built.resolved.dtype
    rounding = references.rounding(examination)
    noise = deviations.largest_difference(exact, engine.reference(texts, dtype, rounding))
    if rounding and not references.follows_rounding(examination):
        noise = max(noise, deviations.largest_difference(exact, engine.reference(texts, dtype)))
    return noise


def _decode_noise(examination: Examination, ask: Ask) -> float:
    """Decodes against a prefill, each request alone and in its first block, where little can go wrong."""
    builder = WorkloadBuilder("noise", examination.sizes, seed=0)
    for number in range(4):
        builder.add(f"noise-{number}", builder.tokens(2), 12, wave=number)
    errors = _errors(examination, ask, builder.finish(), is_lossy=False)
    return max((error for error in errors if math.isfinite(error)), default=0)  # NaN excuses nothing


def _lost_write_signal(examination: Examination, ask: Ask) -> float:
    """The least that the comparison sees of it in any of a few requests."""
    sizes = examination.sizes
    builder = WorkloadBuilder("lost-write", sizes, seed=0)
    for number, length in enumerate(_LOSSY_PROMPTS):
        prompt = builder.tokens(min(length, sizes.chunk_tokens, sizes.max_model_len - 3))
        builder.add(f"lossy-{number}", prompt, 3, wave=number)
    errors = _errors(examination, ask, builder.finish(), is_lossy=True)
    return min(error if math.isfinite(error) else 0 for error in errors)


def _errors(examination: Examination, ask: Ask, workload: Workload, is_lossy: bool) -> list[float]:
    """Each request's largest."""
    completions = examination.engine.run(workload, "lossy" if is_lossy else "plain").completions
    found = deviations.deviations(completions, references.score(examination, ask, completions))
    return [
        max((each.error for each in found if each.request == done.name), default=0) for done in completions
    ]
