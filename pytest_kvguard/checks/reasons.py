"""What a client is told of its request: why it ended, and how much of its prompt was cached."""

from collections.abc import Iterator

from pytest_kvguard.domain.dependencies import EARLIER_TURNS_REASON
from pytest_kvguard.domain.findings import Finding
from pytest_kvguard.domain.schedule import Completion, Request, Sizes, Trace, Workload

RULES = ("ends-for-its-reason", "hit-is-reported")  # which leave the outputs worth comparing
_FOR_LENGTH, _FOR_REPETITION = ("length", None), ("repetition", "repetition_detected")
_Broken = tuple[str, tuple[str, ...], str]  # a rule, its facts, and what the request did


def check(workload: Workload, trace: Trace, sizes: Sizes) -> list[Finding]:
    """The first request to break each rule in each way."""
    completions = {done.name: done for done in trace.completions}
    first: dict[object, Finding] = {}
    for request in workload.requests:
        done = completions.get(request.name)
        if done is None or done.reasons is None or done.failed or not done.tokens:
            continue
        earlier = completions.get(request.continues or "")
        for rule, facts, what in (
            *_of_ending(request, done, earlier, sizes),
            *_of_hit(request, done, trace, sizes),
        ):
            message = f"Request {done.name!r} {what}."
            first.setdefault(
                (rule, facts),
                Finding(
                    check="workload",
                    rule=rule,
                    facts=facts,
                    message=message,
                    workload=workload.name,
                    request=done.name,
                ),
            )
    findings = list(first.values())
    if peer := trace.peer:
        findings += [each.in_engine(peer.name) for each in check(peer.workload, peer.trace, sizes)]
    return findings


def _of_ending(
    request: Request, done: Completion, earlier: Completion | None, sizes: Sizes
) -> Iterator[_Broken]:
    """Where a stop falls on the last token that there is room for, either reason will do."""
    room = min(request.max_tokens, sizes.max_model_len - len(done.prompt))
    due: list[tuple[str, int | str | None]] = [_FOR_LENGTH] if (request.stop_after or room) >= room else []
    if request.stop_after == 1:
        due.append(("stop", done.tokens[-1]))
    elif request.stop_after and request.stop_after <= room:
        due.append(_FOR_REPETITION)
    if done.reasons not in due and not request.grammar:
        is_stale = earlier and earlier.reasons and done.reasons == (_FOR_LENGTH[0], earlier.reasons[1])
        facts = (EARLIER_TURNS_REASON,) if is_stale and _FOR_LENGTH in due else ()
        yield "ends-for-its-reason", facts, f"ended for {done.reasons}, where {due[0]} is due"


def _of_hit(request: Request, done: Completion, trace: Trace, sizes: Sizes) -> Iterator[_Broken]:
    """Releases differ in how they count a load, a second admission, a stream and several samples."""
    if sizes.has_connector or request.handed_over or request.continues or request.n > 1:
        return
    hits = [
        each.computed
        for step in trace.steps
        for each in step.scheduled
        if each.request == done.name and each.admitted
    ]
    if len(hits) == 1 and done.cached_tokens != hits[0]:
        yield (
            "hit-is-reported",
            (),
            f"got {hits[0]} tokens from the prefix cache, and was told {done.cached_tokens}",
        )
