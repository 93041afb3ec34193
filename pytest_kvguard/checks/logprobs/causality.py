"""`ignores-later-tokens`: a prompt is scored twice, with other tokens from some position on.

Both runs round alike. So this sees a mask that is off by one under a tolerance that hides it, and in a
prefill that is its own reference.
"""

import collections
import itertools
from collections.abc import Iterator

from pytest_kvguard.checks.examination import Examination, Run
from pytest_kvguard.checks.logprobs import deviations
from pytest_kvguard.domain import images
from pytest_kvguard.domain.ask import Ask
from pytest_kvguard.domain.findings import Finding
from pytest_kvguard.domain.result import Result
from pytest_kvguard.domain.schedule import Completion, Request, Workload
from pytest_kvguard.models import precision
from pytest_kvguard.workloads import general
from pytest_kvguard.workloads.builder import WorkloadBuilder

_TOLERANCE = 1e-4
_SHORT = 9  # tokens in a chunk


def serve_pairs(examination: Examination, ask: Ask, runs: list[Run], result: Result) -> None:
    """They are cut from the scored prompt, if that is among the runs."""
    scored = next((run for run in runs if run.workload.name == general.OF_PROMPT_LOGPROBS), None)
    if not scored or not _is_due(examination, ask):
        return
    if (
        examination.engine.crash
        or not scored.trace
        or any(each.check != "ledger" for each in scored.findings)
    ):
        result.notes.append("no pair of prompts was scored, since a workload had gone wrong")
        return
    # Not from the sizes: some releases lift the limit on a chunk for a request that runs alone.
    first_chunk = next(share.tokens for step in scored.trace.steps for share in step.scheduled)
    workload = _pairs_of(examination, scored.completions[0].prompt, first_chunk)
    run = examination.run(workload, "plain")
    result.findings += run.findings
    compare(examination, ask, run, result)


def compare(examination: Examination, ask: Ask, run: Run, result: Result) -> None:
    """The pairs in any run, so that a find can be replayed and shrunk."""
    pairs = list(_pairs_in(run))
    if not pairs or not _is_due(examination, ask):
        return
    result.metrics["scored_pairs"] = len(pairs)
    found = [each for first, second in pairs for each in _differences(first, second)]
    findings = [_finding(run, each) for each in found if each.error > _TOLERANCE][:1]
    result.findings += findings
    examination.keep(run, findings)


def _is_due(examination: Examination, ask: Ask) -> bool:
    """A real GPU's rounding may depend on a row's neighbours, as may a trained model's scales."""
    is_coarse = precision.is_cache_quantised(examination.spec) or examination.compares_with_cold_prefill(ask)
    return is_coarse and bool(examination.built.device.virtual) and examination.model.is_generated


def _pairs_of(examination: Examination, prompt: list[int], chunk: int) -> Workload:
    """A backend may have a kernel for each shape of chunk, and another path for a long one's last tile."""
    end = min(2 * chunk, len(prompt))
    # Each is a prompt's length, and the first position that is changed.
    shapes = [(_SHORT, 1), (chunk, chunk - 1)]
    shapes += [(chunk + 2, chunk + 1), (chunk + _SHORT, chunk + 1), (end, chunk + 1), (end, end - 1)]
    builder = WorkloadBuilder(general.OF_PROMPT_LOGPROBS, examination.sizes, examination.settings.seed)
    for length, edge in dict.fromkeys(shapes):
        if not 0 < edge < length <= len(prompt):
            continue
        changed = prompt[:edge] + [builder.other_than(token) for token in prompt[edge:length]]
        for name, tokens in {"same": prompt[:length], "changed": changed}.items():
            builder.add(
                f"{name}-{edge}-to-{length}", tokens, 1, prompt_logprobs=True, wave=len(builder.requests)
            )
    return builder.finish()


def _pairs_in(run: Run) -> Iterator[tuple[Completion, Completion]]:
    """Scored prompts of one length, that ran alone and one after the other, and so in the same chunks."""
    in_wave = collections.Counter(request.wave for request in run.workload.requests)
    by_name = {done.name: done for done in run.completions if done.tokens and not done.cached_tokens}
    alone = [
        by_name[request.name]
        for request in run.workload.requests
        if in_wave[request.wave] == 1 and request.name in by_name and _is_plain(request)
    ]
    for first, second in itertools.pairwise(alone):
        if (len(first.prompt), first.weights) == (len(second.prompt), second.weights):
            yield first, second


def _is_plain(request: Request) -> bool:
    return request.prompt_logprobs and not request.adapter and not images.are_in(request.prompt)


def _differences(first: Completion, second: Completion) -> list[deviations.Deviation]:
    """In what the positions that they share predict."""
    are_equal = [ours == theirs for ours, theirs in zip(first.prompt, second.prompt, strict=True)]
    shared = [*are_equal, False].index(False)
    return deviations.deviations([second.scored_prompt()], [first.prompt_logprobs])[:shared]


def _finding(run: Run, leak: deviations.Deviation) -> Finding:
    message = (
        f"Request {leak.request!r} gets other logprobs from position {leak.position - 1} than a prompt that "
        f"differs only after it: {leak.engine:.4f} and {leak.reference:.4f}, for token {leak.token}.\n"
        "That position sees a later one. Look at the mask."
    )
    return Finding(
        check="logprobs",
        rule="ignores-later-tokens",
        message=message,
        workload=run.workload.name,
        request=leak.request,
    )
