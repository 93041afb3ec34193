"""Adds to a finding the history of its block, or else of its request."""

import dataclasses
from collections.abc import Sequence

from pytest_kvguard.domain.findings import Finding
from pytest_kvguard.domain.history import AFTER, Event

_LATEST = 12  # of the events on blocks
_OTHER_HOLDERS = 2
_LASTING = ("hashed", "streamed", "loading", "handed over")  # their effect shows steps later


def told(finding: Finding, history: Sequence[Event]) -> Finding:
    """`history` is that of the run in which it was found."""
    if finding.rule == "event-happened":  # about the whole run
        return finding
    before = [
        event
        for event in history
        if finding.step is None or (event.step, event.phase) < (finding.step, AFTER)
    ]
    block = finding.block if finding.block is not None else _first_hit(finding, before)
    blocks = {block, finding.source_block} - {None}
    events = _of_blocks(finding, blocks, before) or _of_request(finding.request, before)
    if not events:
        return finding
    subject = f"block {block}" if any(block in event.blocks for event in events) else "the run, lately"
    message = "\n".join([finding.message, f"History of {subject}:", *_table(events, block)])
    return finding.model_copy(update={"message": message, "history": tuple(events), "block": block})


def _first_hit(finding: Finding, history: Sequence[Event]) -> int | None:
    """A rule on hits knows only the request."""
    hits = (event for event in history if event.action == "reused" and event.request == finding.request)
    return next((event.blocks[0] for event in hits), None) if finding.check == "workload" else None


def _of_blocks(finding: Finding, blocks: set[int | None], history: Sequence[Event]) -> list[Event]:
    """With what was decided for their holders at those steps, and the resets that they lived through."""
    on_blocks = [index for index, event in enumerate(history) if blocks.intersection(event.blocks)]
    on_blocks = _without_repeats(on_blocks, history)[-_LATEST:]
    if not on_blocks:
        return []
    holders = [history[index].request for index in reversed(on_blocks)]
    requests = list(dict.fromkeys(filter(None, [finding.request, *holders])))[: 1 + _OTHER_HOLDERS]
    moments = {(history[index].request, history[index].step) for index in on_blocks}
    moments.add((finding.request, finding.step or 0))
    decisions = {}
    for index, event in enumerate(history):
        is_telling = event.action in _LASTING or (event.request, event.step) in moments
        if not event.blocks and event.request in requests and is_telling:
            # The same functions hash every request.
            decisions[event.lines if event.action == "hashed" else event.request, event.action] = index
    resets = [
        index for index, event in enumerate(history) if event.action == "reset" and index > on_blocks[0]
    ]
    chosen = [history[index] for index in sorted({*on_blocks, *decisions.values(), *resets})]
    return [
        dataclasses.replace(each, blocks=tuple(filter(blocks.__contains__, each.blocks))) for each in chosen
    ]


def _of_request(request: str | None, history: Sequence[Event]) -> list[Event]:
    own = [
        index
        for index, event in enumerate(history)
        if (event.request == request if request else event.action != "hashed")
    ]
    latest = _without_repeats(own, history)[-_LATEST:]
    pool = [index for index, event in enumerate(history) if event.action == "made" and latest]
    return [history[index] for index in sorted({*pool, *latest})]


def _without_repeats(indices: list[int], history: Sequence[Event]) -> list[int]:
    """Of a run of decodes, or of refusals, the first and the last say all."""
    kinds = [(history[index].action, history[index].request) for index in indices]
    return [
        index
        for place, index in enumerate(indices)
        if place in (0, len(kinds) - 1) or not kinds[place - 1] == kinds[place] == kinds[place + 1]
    ]


def _table(events: Sequence[Event], block: int | None) -> list[str]:
    rows = []
    for event in events:
        what = event.what
        if event.blocks and set(event.blocks) != {block}:
            named = ", ".join(map(str, event.blocks[:4])) + (", ..." if event.blocks[4:] else "")
            what = ", ".join(filter(None, [what, f"block {named}"]))
        elif len(event.blocks) > 1:
            what = ", ".join(filter(None, [what, f"{len(event.blocks)} times at once"]))
        first, *others = _lines(event)
        rows += [(f"step {event.step}", event.action, what, first), *(("", "", "", each) for each in others)]
    widths = [max(len(row[column]) for row in rows) for column in range(3)]
    return [
        f"  {step:{widths[0]}}  {action:{widths[1]}}  {what:{widths[2]}}  {lines}".rstrip()
        for step, action, what, lines in rows
    ]


def _lines(event: Event) -> list[str]:
    """report.json also has their folders, and the callers in between."""
    lines = [line.rpartition("/")[2] for line in event.lines]
    if event.action == "hashed" and lines:  # all that took part, and no chain of callers
        return lines
    return [" < ".join(lines[:1] + lines[1:][-1:])]
