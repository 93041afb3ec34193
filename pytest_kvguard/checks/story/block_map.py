"""Who held each block at each step, around a bad access."""

import collections
import dataclasses
from collections.abc import Sequence

from pytest_kvguard.domain.findings import Finding
from pytest_kvguard.domain.history import AFTER, BlockMap, Event

_MOST_BLOCKS, _STEPS_BEFORE, _STEPS_AFTER, _MOST_EVENTS = 20, 36, 3, 200


def around(finding: Finding, history: Sequence[Event]) -> BlockMap | None:
    if finding.block is None or finding.step is None or not history:
        return None
    last = max(min(finding.step + _STEPS_AFTER, history[-1].step), finding.step)
    steps = list(range(max(finding.step - _STEPS_BEFORE, 1), last + 1))
    events = [event for event in history if event.blocks and event.step <= last]
    blocks = _nearest_blocks(finding, events)
    shown = [
        dataclasses.replace(event, blocks=own)
        for event in events
        if (own := tuple(block for block in event.blocks if block in blocks))
    ]
    involved = {finding.block, finding.source_block}
    others = [index for index, event in enumerate(shown) if involved.isdisjoint(event.blocks)]
    left_out = set(others[:-_MOST_EVENTS])
    return BlockMap(
        workload=finding.workload or "",
        step=finding.step,
        block=finding.block,
        blocks=blocks,
        steps=steps,
        holders=[_holders(block, shown, steps) for block in blocks],
        events=[event for index, event in enumerate(shown) if index not in left_out],
        cut_blocks=sorted({block for index in left_out for block in shown[index].blocks}),
    )


def _nearest_blocks(finding: Finding, events: Sequence[Event]) -> list[int]:
    """Its own, those of its request, and then those that were busy at about that step."""
    ordered = sorted(
        events, key=lambda event: (event.request != finding.request, abs(event.step - (finding.step or 0)))
    )
    blocks = [finding.block, finding.source_block, *(block for event in ordered for block in event.blocks)]
    return sorted([block for block in dict.fromkeys(blocks) if block is not None][:_MOST_BLOCKS])


def _holders(block: int, events: Sequence[Event], steps: list[int]) -> list[list[str]]:
    """While each step runs."""
    waiting = collections.deque(event for event in events if block in event.blocks)
    holders: list[str] = []
    by_step = []
    for step in steps:
        while waiting and (waiting[0].step, waiting[0].phase) < (step, AFTER):
            event = waiting.popleft()
            name = event.request or "a transfer"
            if event.action in ("allocated", "reused"):
                holders.append(name)
            elif event.action == "freed" and holders:  # a late free names no request
                holders.remove(name if name in holders else holders[0])
        by_step.append(list(holders))
    return by_step
