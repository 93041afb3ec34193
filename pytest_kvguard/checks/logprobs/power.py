"""Could the comparison have failed? It is tried on contexts that are wrong on purpose."""

import dataclasses
import math

from pytest_kvguard.checks.examination import Examination, Run, timed
from pytest_kvguard.checks.logprobs import calibration, deviations, references
from pytest_kvguard.domain import images, subjects
from pytest_kvguard.domain.ask import Ask
from pytest_kvguard.domain.result import Result
from pytest_kvguard.domain.schedule import Completion, Logprobs
from pytest_kvguard.models import precision
from pytest_kvguard.workloads.builder import WorkloadBuilder

_REQUESTS = 6  # the shortest, where one token weighs most and the reference is quick


def require(examination: Examination, ask: Ask, runs: list[Run], result: Result) -> None:
    """For runs that have been compared. One that has failed plainly could, and a crash ends the case."""
    has_failed = any(finding.check != "workload" for finding in result.findings)
    if result.logprobs and not has_failed and not _is_known(examination, ask):
        _measure(examination, ask, runs, result.logprobs.tolerance, result)
        _measure_images(examination, ask, runs, result.logprobs.tolerance, result)


def require_inside_images(
    examination: Examination,
    ask: Ask,
    prompts: list[Completion],
    exact: list[Logprobs],
    tolerance: float,
    result: Result,
) -> None:
    """For scored prompts with images, which have a tolerance of their own. `exact` is their reference."""
    others = references.score(examination, ask, _with_other_images(examination, prompts))
    signal = deviations.largest_difference(exact, others)
    if not tolerance <= min(signal, deviations.WIDEST_FROM_NOISE):
        result.gap(
            subjects.check("logprobs"),
            f"inside an image its tolerance is {tolerance:.2f}, and another image moves it by {signal:.2f}",
        )


def _is_known(examination: Examination, ask: Ask) -> bool:
    """`kvguard faults` shows that the tiny models' tolerances see a single slot."""
    return (
        examination.model.has_measured_tolerance
        and not examination.compares_with_cold_prefill(ask)
        and not precision.is_cache_quantised(examination.spec)
    )


def _measure(examination: Examination, ask: Ask, runs: list[Run], tolerance: float, result: Result) -> None:
    compared = [done for run in runs for done in run.completions if not done.is_masked]
    completions = [done for done in compared if done.tokens and len(done.prompt) > 1]
    if not completions:  # prompts of one token have no context to spoil
        result.notes.append("the power of the logprob tolerance was not measured")
        return
    completions = sorted(completions, key=lambda done: len(done.prompt))[:_REQUESTS]
    with timed(examination.timings, "reference"):
        if calibration.is_needed(examination):
            fault, least = "one lost write", calibration.measure(examination, ask).signal
        else:
            fault, least = "one wrong token", _signal(examination, ask, completions, wrong_tokens=1)
            result.metrics["one_token_signal"] = round(least, 4)
        if least > tolerance:
            return
        whole = _signal(examination, ask, completions, wrong_tokens=examination.sizes.max_model_len)
    if whole > tolerance:
        result.notes.append(
            f"logprobs cover gross faults only: {fault} moves them by {least:.2f}, "
            f"against a tolerance of {tolerance:.2f}"
        )
    else:
        result.gap(
            subjects.check("logprobs"),
            f"it cannot fail: a wholly wrong context moves the logprobs by {whole:.2f}, "
            f"against a tolerance of {tolerance:.2f}",
        )


def _measure_images(
    examination: Examination, ask: Ask, runs: list[Run], tolerance: float, result: Result
) -> None:
    """Only logprobs can see that the model was given another image than was sent."""
    completions = [
        done for run in runs for done in run.completions if done.tokens and images.are_in(done.prompt)
    ]
    if not completions:
        return
    completions = sorted(completions, key=lambda done: len(done.prompt))[:_REQUESTS]
    with timed(examination.timings, "reference"):
        signal = _largest_error(examination, ask, completions, _with_other_images(examination, completions))
    result.metrics["other_image_signal"] = round(signal, 4)
    if signal <= tolerance:
        result.gap(
            subjects.check("logprobs"),
            f"it cannot see images: another one moves the logprobs by {signal:.2f}, "
            f"against a tolerance of {tolerance:.2f}",
        )


def _with_other_images(examination: Examination, completions: list[Completion]) -> list[Completion]:
    assert examination.sizes.image
    other = examination.sizes.image.with_other_images
    return [
        dataclasses.replace(done, prompt=other(done.prompt), tokens=other(done.tokens))
        for done in completions
    ]


def _signal(examination: Examination, ask: Ask, completions: list[Completion], wrong_tokens: int) -> float:
    """The largest error that the check would see, with that many of each prompt's first tokens replaced."""
    builder = WorkloadBuilder("power", examination.sizes, examination.settings.seed)
    spoilt = []
    for done in completions:
        count = min(wrong_tokens, len(done.prompt) - 1)  # the last is the query, and is not read from a cache
        if images.are_in(done.prompt):  # a part of one cannot be sent
            count = len(done.prompt) - 1
        spoilt.append(dataclasses.replace(done, prompt=builder.tokens(count) + done.prompt[count:]))
    return _largest_error(examination, ask, completions, spoilt)


def _largest_error(
    examination: Examination, ask: Ask, completions: list[Completion], spoilt: list[Completion]
) -> float:
    found = deviations.deviations(completions, references.score(examination, ask, spoilt))
    # No number to compare proves nothing of the tolerance.
    return max((each.error for each in found if math.isfinite(each.error)), default=0)
