"""Each request's hit, held between what it must get and what it can rightly get."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from pytest_kvguard.domain.dependencies import DIFFERENCES, Dependencies
from pytest_kvguard.domain.findings import Finding, Severity
from pytest_kvguard.domain.schedule import Request, Scheduled, Sizes, Trace, Workload


class _Broken(NamedTuple):
    rule: str
    message: str
    facts: tuple[str, ...] = ()
    request: str = ""
    severity: Severity = "error"


def check(workload: Workload, trace: Trace, sizes: Sizes) -> list[Finding]:
    """The first request to break each rule in each way."""
    broken = list(_too_short(workload, trace))
    if not sizes.prefix_caching:
        broken += _any_hit(trace)
    for request, share in _first_steps(workload, trace):
        if request.handed_over:  # what it loads was computed for itself
            share = dataclasses.replace(share, computed=share.computed - share.loaded, loaded=0)
        if sizes.prefix_caching or share.loaded:
            broken += [
                each._replace(request=request.name) for each in _too_long(workload, trace, request, share)
            ]
    first = {(each.rule, each.facts): each for each in reversed(broken)}
    findings = [
        Finding(
            check="workload",
            rule=lapse.rule,
            severity=lapse.severity,
            message=lapse.message,
            facts=lapse.facts,
            workload=workload.name,
            request=lapse.request,
            step=trace.step_of(lapse.request),
        )
        for lapse in dict.fromkeys(first[each.rule, each.facts] for each in broken)
    ]
    if peer := trace.peer:
        findings += [each.in_engine(peer.name) for each in check(peer.workload, peer.trace, sizes)]
    return findings


def _first_steps(workload: Workload, trace: Trace) -> Iterator[tuple[Request, Scheduled]]:
    """A request that resumes may also hit its own blocks, so only its first admission is judged."""
    waiting = {request.name: request for request in workload.samples}
    for step in trace.steps:
        for share in step.scheduled:
            if share.request in waiting:
                yield waiting.pop(share.request), share


def _too_short(workload: Workload, trace: Trace) -> Iterator[_Broken]:
    for request, share in _first_steps(workload, trace):
        hit = share.computed - share.loaded
        if hit < request.min_hit:
            message = (
                f"Request {request.name!r} got {hit} tokens from the prefix cache. At least "
                f"{request.min_hit} were due: an earlier request had just computed them."
            )
            severity: Severity = "error"
            if workload.expects_no_eviction and trace.ending.evictions_for_room:
                message += (
                    " The cause may be the pool's order: it handed out cached blocks before empty ones."
                )
                severity = "warning"
            yield _Broken("cached-prefix-hits", message, request=request.name, severity=severity)
        if share.loaded < request.min_load:
            reason = "an earlier request computed them, and the pool has lost them"
            if request.handed_over:
                reason = "the prefiller holds them"
            message = (
                f"Request {request.name!r} got {share.loaded} tokens from the connector. At least "
                f"{request.min_load} were due: {reason}."
            )
            yield _Broken("stored-prefix-loads", message, request=request.name)


def _any_hit(trace: Trace) -> Iterator[_Broken]:
    for step in trace.steps:
        for share in step.scheduled:
            if share.admitted and share.computed > share.loaded:
                message = (
                    f"Request {share.request!r} got {share.computed} tokens from the prefix cache, "
                    "although prefix caching is off."
                )
                yield _Broken("no-hit-with-caching-off", message, request=share.request)


def _too_long(workload: Workload, trace: Trace, request: Request, share: Scheduled) -> Iterator[_Broken]:
    if not share.computed:
        return
    source = "the connector" if share.loaded else "the prefix cache"
    got = f"Request {request.name!r} got {share.computed} tokens from {source}"
    sources = _with_same_tokens(workload, trace, request, share.computed)
    differences = [_apart(workload, request, other) for other in sources]
    alike = [other for other, difference in zip(sources, differences, strict=True) if not difference]
    if not sources:
        if not (share.loaded and trace.is_store_kept):  # which an earlier workload may have filled
            message = f"{got}, but no request since the last reset of the cache starts with those tokens."
            yield _Broken("no-hit-on-other-prefix", message)
    elif not alike and (latest := differences[-1]):  # which is the likeliest to have been hit
        facts = (*latest.facts, trace.ending.connector) if share.loaded else latest.facts
        message = f"{got}. They were computed for {sources[-1].name!r}, which {latest.message}."
        yield _Broken(latest.rule, message, facts)
    elif (emptied := _last_emptying(workload, trace, request, share)) and alike[-1].wave < emptied[0]:
        yield _Broken("no-hit-after-reset", f"{got}, although {emptied[1]} after they were computed.")


def _with_same_tokens(workload: Workload, trace: Trace, request: Request, length: int) -> list[Request]:
    """In the order of their waves."""
    completions = {done.name: done for done in trace.completions}
    continued = {each.continues for each in workload.requests}
    prefix, found = completions[request.name].prompt[:length], []
    for other in sorted(workload.samples, key=lambda each: each.wave):
        if other.name != request.name and other.wave <= request.wave:
            done = completions[other.name]
            outputs = (
                done.tokens[:-1] if other.name in continued else done.tokens
            )  # the next input replaces it
            if [*done.prompt, *outputs][:length] == prefix:
                found.append(other)
    return found


def _apart(workload: Workload, request: Request, other: Request) -> _Broken | None:
    """Why the two may share no block, although they share tokens."""
    if request.salt != other.salt:
        return _Broken(
            "no-hit-across-salts", "has another cache salt: the hit tells one of the other's prompt"
        )
    ours, theirs = (
        Dependencies(adapter=each.adapter, weights=workload.weights_in(each.wave))
        for each in (request, other)
    )
    if difference := ours.difference(theirs):
        return _Broken("no-hit-across-weights", DIFFERENCES[difference], (difference,))
    return None


def _last_emptying(
    workload: Workload, trace: Trace, request: Request, share: Scheduled
) -> tuple[int, str] | None:
    """The wave before which the source of this hit was emptied, and how."""
    emptyings: dict[int, str] = {}
    if not (share.loaded and trace.is_store_kept):
        emptyings |= dict.fromkeys([*workload.reset_before, *workload.reload_before], "the cache was reset")
    if share.computed > share.loaded:  # a store may outlast a sleep
        emptyings |= dict.fromkeys(workload.sleep_before, "the engine slept")
    return max(((wave, how) for wave, how in emptyings.items() if wave <= request.wave), default=None)
