"""A pause must stop the scheduler. After a reset or a sleep, each request must start again from nothing."""

from collections.abc import Iterator
from typing import NamedTuple

from pytest_kvguard.domain.schedule import Interruption, Scheduled, Trace, Workload
from pytest_kvguard.domain.steps import Lapse

_WHEN = {"reset": "the cache was reset", "sleep": "the engine slept"}


class _Parts(NamedTuple):
    """The shares of a run's steps, around one interruption."""

    kind: Interruption
    before: list[Scheduled]
    during: list[Scheduled]
    after: list[Scheduled]


def have_happened(workload: Workload, trace: Trace) -> bool:
    """Whether each came between two steps of one request."""
    each_parts = list(_parts(workload, trace))
    return 0 < len(each_parts) == len(workload.interruptions) and all(
        {share.request for share in parts.before} & {share.request for share in parts.after}
        for parts in each_parts
    )


def lapses(workload: Workload, trace: Trace) -> Iterator[Lapse]:
    for kind, before, during, after in _parts(workload, trace):
        if during:
            name = during[0].request
            yield Lapse("pause-holds", f"Request {name!r} was scheduled while the engine was paused.", name)
        if kind == "pause":
            continue
        begun = {share.request for share in before}
        first = {share.request: share for share in reversed(after) if share.request in begun}
        # A later one may hit what the first has computed again.
        kept = [share for share in first.values() if share.computed and not share.admitted]
        kept += [share for share in after[:1] if share.computed]
        if kept:
            message = (
                f"Request {kept[0].request!r} went on from position {kept[0].computed}, "
                f"although {_WHEN[kind]} after those tokens were computed."
            )
            yield Lapse("no-hit-after-reset", message, kept[0].request)


def _parts(workload: Workload, trace: Trace) -> Iterator[_Parts]:
    steps = [step.scheduled for step in trace.steps if step.scheduled]
    for wave, (start, end) in trace.interrupted.items():
        spans = steps[:start], steps[start:end], steps[end:]
        yield _Parts(
            workload.interruptions[wave][0], *([share for step in span for share in step] for span in spans)
        )
