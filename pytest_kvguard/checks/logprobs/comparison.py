"""Sets a run's logprobs beside the reference that suits its model."""

import math

from pytest_kvguard.checks.examination import Examination, Run, timed
from pytest_kvguard.checks.logprobs import calibration, causality, deviations, power, references
from pytest_kvguard.domain import images, subjects
from pytest_kvguard.domain.ask import Ask
from pytest_kvguard.domain.dependencies import DRAFTS_AT_FIRST_TOKEN, ONE_TOKEN_PROMPT, causes
from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.domain.findings import Finding
from pytest_kvguard.domain.result import LogprobErrors, Result
from pytest_kvguard.domain.schedule import Completion, Sizes
from pytest_kvguard.domain.spec import EngineSpec
from pytest_kvguard.models import precision
from pytest_kvguard.workloads.builder import WorkloadBuilder

_NOISE_PROMPTS, _NOISE_TOKENS = 6, 64
_NO_REFERENCE = "transformers has no such model, so logprobs were compared with the engine's own cold prefill"
# With these the engine runs another model than the one in the folder, which is all that transformers reads.
_CHANGE_THE_MODEL = (
    "hf_config_path",
    "hf_overrides",
    "model_class_overrides",
    "model_weights",
    "quantization",
    "quantization_config",
)


def compare(examination: Examination, ask: Ask, run: Run, result: Result) -> None:
    if not run.trace:
        return
    is_cold = examination.compares_with_cold_prefill(ask)
    prompts = _scored_prompts(run, with_images=False)
    with timed(examination.timings, "reference"):
        run.references = references.score(examination, ask, run.completions)
        prompt_references = references.score(examination, ask, prompts) if prompts else []
        noise, limit = _noise_and_tolerance(examination, ask, run, result)
    name = "cold prefill" if is_cold else "transformers"
    if not is_cold and limit > deviations.WIDEST_FROM_NOISE:
        dtype = examination.built.resolved.dtype
        reason = f"rounding to {dtype} alone moves this model's logprobs by {noise:.2f}; run it in float32"
        result.gap(subjects.check("logprobs"), reason)
    if is_cold and examination.model.is_twin and ask.reference == "auto":
        result.notes.append(_NO_REFERENCE)
    found = deviations.deviations([*run.completions, *prompts], [*run.references, *prompt_references])
    masked = {done.name for done in run.completions if done.is_masked}
    found = [each for each in found if each.request not in masked]
    findings = _findings(run, found, limit, examination.sizes, name)
    if pictured := _scored_prompts(run, with_images=True):
        with timed(examination.timings, "reference"):
            inside, own_limit = _inside_images(examination, ask, pictured, limit, result)
        findings += _findings(run, inside, own_limit, examination.sizes, name)
    if findings and (cause := _why_incomparable(examination.spec, is_cold)):
        raise SetupError(f"The logprobs differ, but that is no evidence against vLLM: {cause}\n{findings[0]}")
    result.saw(subjects.workload(run.workload.name), len(found))
    result.logprobs = result.logprobs or LogprobErrors(reference=name, tolerance=limit)
    result.logprobs.add(limit, [(deviation.position, deviation.error) for deviation in found])
    if run.mode == "ledger" and not any(each.history for each in run.findings):  # those are nearer the cause
        findings = examination.told(findings)
    result.findings += findings
    examination.keep(run, findings)
    causality.compare(examination, ask, run, result)


def _inside_images(
    examination: Examination, ask: Ask, prompts: list[Completion], limit: float, result: Result
) -> tuple[list[deviations.Deviation], float]:
    """The deviations of scored prompts with images, and their own tolerance, which must show its power."""
    exact = references.score(examination, ask, prompts)
    if not examination.compares_with_cold_prefill(ask):
        limit = calibration.inside_images(examination, prompts, exact, limit)
        power.require_inside_images(examination, ask, prompts, exact, limit, result)
    result.metrics["image_tolerance"] = round(limit, 4)
    return deviations.deviations(prompts, exact), limit


def _findings(
    run: Run, found: list[deviations.Deviation], limit: float, sizes: Sizes, reference: str
) -> list[Finding]:
    """Requests whose wrong logprobs may have a known cause are judged apart, so that it excuses no other."""
    facts, findings = _possible_causes(run), []
    for own in dict.fromkeys([*facts.values(), ()]):
        those = [each for each in found if facts.get(each.request, ()) == own]
        for finding in deviations.check(
            run.workload.name, those, limit, sizes.block_size, reference, run.trace
        ):
            findings.append(finding.model_copy(update={"facts": (*finding.facts, *own)}))
    return findings


def _possible_causes(run: Run) -> dict[str, tuple[str, ...]]:
    """By request. A stale hit or a failed load explains only those that were given cached tokens."""
    facts = {done.name: tuple(causes(run.findings)) for done in run.completions if done.cached_tokens}
    if run.trace and any(DRAFTS_AT_FIRST_TOKEN in finding.facts for finding in run.findings):
        shares = (share for step in run.trace.steps for share in step.scheduled)
        facts |= {
            each.request: (DRAFTS_AT_FIRST_TOKEN,) for each in shares if each.drafts and not each.computed
        }
    if any(ONE_TOKEN_PROMPT in finding.facts for finding in run.findings):
        facts |= {done.name: (ONE_TOKEN_PROMPT,) for done in run.completions if len(done.prompt) == 1}
    return facts


def _scored_prompts(run: Run, with_images: bool) -> list[Completion]:
    """Each prompt whose logprobs were asked for."""
    asked = {request.name for request in run.workload.samples if request.prompt_logprobs}
    if run.trace and (peer := run.trace.peer):
        asked |= {peer.label(request.name) for request in peer.workload.samples if request.prompt_logprobs}
    return [
        done.scored_prompt()
        for done in run.completions
        if done.name in asked and done.tokens and images.are_in(done.prompt) == with_images
    ]


def _noise_and_tolerance(examination: Examination, ask: Ask, run: Run, result: Result) -> tuple[float, float]:
    is_cold = examination.compares_with_cold_prefill(ask)
    dtype = examination.built.resolved.dtype  # the axes have verified that it is the one asked for
    if not calibration.is_needed(examination):
        noise = _noise(examination, is_cold, run, result)
        return noise, deviations.tolerance(dtype, noise=noise, cold_prefill=is_cold)
    measured = calibration.measure(examination, ask)
    result.metrics |= {"noise": round(measured.noise, 4), "lost_write_signal": round(measured.signal, 4)}
    if is_cold and not examination.model.is_generated:
        noise = _prefill_noise(examination)
        return noise, deviations.tolerance(dtype, noise=noise, cold_prefill=True)
    noise = measured.noise
    most = deviations.most_own_noise(dtype, precision.is_cache_quantised(examination.spec))
    if is_cold and noise > most:
        reason = f"decodes differ from the engine's own prefill by {noise:.2f}; rounding explains {most:.2f}"
        result.gap(subjects.check("logprobs"), reason)
        noise = most
    return noise, deviations.tolerance_between(noise, measured.signal, dtype)


def _why_incomparable(spec: EngineSpec, is_cold: bool) -> str | None:
    mode = spec.engine.get("logprobs_mode", "raw_logprobs")
    if mode != "raw_logprobs":
        return f"with logprobs_mode = {mode} it gives other numbers. Leave that out."
    if is_cold:
        return None
    changes = [name for name in _CHANGE_THE_MODEL if spec.engine.get(name)]
    if spec.engine.get("load_format") == "dummy":
        changes.append("load_format = dummy")
    if not changes:
        return None
    return (
        f"with {' and '.join(changes)} it runs another model than transformers does. "
        'Leave that out, or set reference = "cold-prefill".'
    )


def _noise(examination: Examination, is_cold: bool, run: Run, result: Result) -> float:
    if is_cold:
        noise = result.metrics["prefill_noise"] = _prefill_noise(examination)
        return noise
    if examination.model.has_measured_tolerance:
        return 0
    prompts = _scored_prompts(run, with_images=False)
    exact = [*run.references, *(examination.engine.reference(prompts) if prompts else [])]
    rounded = examination.engine.reference([*run.completions, *prompts], examination.built.resolved.dtype)
    return deviations.largest_difference(exact, rounded)


def _prefill_noise(examination: Examination) -> float:
    """How far rounding alone moves this engine's logprobs, as it does most where experts are routed.

    Each prompt is prefilled whole and cut short. Both fit one step and must agree, but for their shapes.
    """
    if examination.prefill_noise is None:
        sizes = examination.sizes
        length = min(_NOISE_TOKENS, sizes.step_tokens, sizes.max_model_len - 1)
        builder = WorkloadBuilder("noise", sizes, examination.settings.seed)
        prompts = [builder.tokens(length) for _ in range(_NOISE_PROMPTS)]
        whole, short = (
            examination.engine.prefill([Completion("noise", each[:1], each[1:end]) for each in prompts])
            for end in (length, length // 2)
        )
        shared = [ours[: len(theirs)] for ours, theirs in zip(whole, short, strict=True)]
        noise = deviations.largest_difference(shared, short)
        examination.prefill_noise = round(noise, 4) if math.isfinite(noise) else 0  # NaN excuses nothing
    return examination.prefill_noise
