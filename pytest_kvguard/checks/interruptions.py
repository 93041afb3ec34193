"""A pause must stop the scheduler. Nothing that was computed may outlast a reset or a sleep."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pytest_kvguard.domain.schedule import Interruption, Scheduled, Trace, Workload
from pytest_kvguard.domain.steps import Lapse

_WHEN = {"reset": "the cache was reset", "sleep": "the engine slept"}
_Steps = list[Sequence[Scheduled]]


class _Parts(NamedTuple):
    """A run's steps, around one interruption."""

    kind: Interruption
    before: _Steps
    during: _Steps
    after: _Steps


def have_happened(workload: Workload, trace: Trace) -> bool:
    """Whether each came between two steps of one request."""
    each_parts = list(_parts(workload, trace))
    return 0 < len(each_parts) == len(workload.interruptions) and all(
        _requests(parts.before) & _requests(parts.after) for parts in each_parts
    )


def preempted_for_room(workload: Workload, trace: Trace) -> set[str]:
    """The step after a reset or a sleep also lists those that it restarted, which shows no full pool."""
    kinds = {end: workload.interruptions[wave][0] for wave, (_, end) in trace.interrupted.items()}
    names, steps_run = set[str](), 0
    for step in trace.steps:
        if kinds.get(steps_run) not in _WHEN:
            names.update(step.preempted)
        steps_run += bool(step.scheduled)
    return names


def lapses(workload: Workload, trace: Trace) -> Iterator[Lapse]:
    for kind, _, during, after in _parts(workload, trace):
        if during:
            name = during[0][0].request
            yield Lapse("pause-holds", f"Request {name!r} was scheduled while the engine was paused.", name)
        if kind != "pause" and (kept := _first_to_keep_tokens(after, trace)):
            message = (
                f"Request {kept.request!r} went on from position {kept.computed}, "
                f"although {_WHEN[kind]} after those tokens were computed."
            )
            yield Lapse("no-hit-after-reset", message, kept.request)


def _first_to_keep_tokens(steps: _Steps, trace: Trace) -> Scheduled | None:
    """A request may hit what another has computed since, even in the same step."""
    tokens = {done.name: [*done.prompt, *done.tokens] for done in trace.completions}
    since: list[Scheduled] = []
    for step in steps:
        seen = {share.request for share in since}
        since += step
        for share in step:
            if share.request in seen or not share.computed:
                continue
            end = share.computed
            sources = [each.request for each in since if each.computed < end <= each.computed + each.tokens]
            is_fresh = any(tokens[name][:end] == tokens[share.request][:end] for name in sources)
            if not (share.admitted and is_fresh):
                return share
    return None


def _requests(steps: _Steps) -> set[str]:
    return {share.request for step in steps for share in step}


def _parts(workload: Workload, trace: Trace) -> Iterator[_Parts]:
    steps = [step.scheduled for step in trace.steps if step.scheduled]
    for wave, (start, end) in trace.interrupted.items():
        yield _Parts(workload.interruptions[wave][0], steps[:start], steps[start:end], steps[end:])
