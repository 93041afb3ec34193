"""`ignores-later-tokens`: a prompt is scored twice, with other tokens after some position.

Both runs round alike. So this sees a mask that is off by one under a tolerance that hides it, and in a
prefill that is its own reference.
"""

import dataclasses

from pytest_kvguard.checks.examination import Examination, Run
from pytest_kvguard.checks.logprobs import deviations
from pytest_kvguard.domain.ask import Ask
from pytest_kvguard.domain.findings import Finding
from pytest_kvguard.domain.result import Result
from pytest_kvguard.domain.schedule import Completion, Request, Workload
from pytest_kvguard.models import precision
from pytest_kvguard.workloads import general
from pytest_kvguard.workloads.builder import WorkloadBuilder

_TOLERANCE = 1e-4
_SHORT = 9  # tokens in a chunk


def require(examination: Examination, ask: Ask, runs: list[Run], result: Result) -> None:
    """For runs that have been compared."""
    scored = next((run for run in runs if run.workload.name == general.OF_PROMPT_LOGPROBS), None)
    if not scored or not all(run.trace for run in runs) or scored.findings or not _is_due(examination, ask):
        return
    (request,) = scored.workload.requests
    workload, edges = _pairs(examination, request)
    run = examination.run(workload, "plain")
    result.findings += run.findings
    if run.findings:
        return
    pairs = zip(run.completions[::2], run.completions[1::2], edges, strict=True)
    found = [each for first, second, edge in pairs for each in _differences(first, second, edge)]
    result.metrics["positions_before_a_change"] = len(found)
    if leak := next((each for each in found if each.error > _TOLERANCE), None):
        result.findings.append(_finding(leak))


def _is_due(examination: Examination, ask: Ask) -> bool:
    """A real GPU's rounding may depend on a row's neighbours, as may a trained model's scales."""
    is_coarse = precision.is_cache_quantised(examination.spec) or examination.compares_with_cold_prefill(ask)
    return is_coarse and bool(examination.built.device.virtual) and examination.model.is_generated


def _pairs(examination: Examination, scored: Request) -> tuple[Workload, list[int]]:
    """Gives the first position at which each pair differs. A backend may have a kernel for each shape."""
    sizes, longest = examination.sizes, len(scored.prompt)
    chunk = sizes.chunk_tokens // sizes.chunk_alignment * sizes.chunk_alignment
    shapes = [(1, _SHORT)]
    shapes += [(chunk + 1, chunk + tokens) for tokens in (2, _SHORT, chunk) if chunk + 2 <= longest]
    builder, edges = WorkloadBuilder(general.OF_PROMPT_LOGPROBS, sizes, examination.settings.seed), []
    for edge, length in dict.fromkeys((edge, min(length, longest)) for edge, length in shapes):
        prompt = list(scored.prompt[:length])
        changed = prompt[:edge] + [builder.other_than(token) for token in prompt[edge:]]
        for name, tokens in {f"scored-{length}": prompt, f"changed-{length}-from-{edge}": changed}.items():
            builder.add(name, tokens, 1, prompt_logprobs=True, wave=len(builder.requests))
        edges.append(edge)
    return builder.finish(), edges


def _differences(first: Completion, second: Completion, edge: int) -> list[deviations.Deviation]:
    """In what the positions before `edge` predict."""
    before = dataclasses.replace(
        second, prompt=second.prompt[:1], tokens=second.prompt[1 : edge + 1], logprobs=second.prompt_logprobs
    )
    return deviations.deviations([before], [first.prompt_logprobs])


def _finding(leak: deviations.Deviation) -> Finding:
    message = (
        f"Request {leak.request!r} gets other logprobs from position {leak.position - 1} than a prompt that "
        f"differs only after it: {leak.engine:.4f} and {leak.reference:.4f}, for token {leak.token}.\n"
        "That position sees a later one. Look at the mask."
    )
    return Finding(
        check="logprobs",
        rule="ignores-later-tokens",
        message=message,
        workload=general.OF_PROMPT_LOGPROBS,
        request=leak.request,
    )
