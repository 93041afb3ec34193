"""The ledger's picture of one rank's cache, and the words in which its findings describe it."""

from typing import Any

import numpy as np

from pytest_kvguard.domain.history import RUNNING, Event, OnBlocks
from pytest_kvguard.inside.ledger.accesses import Access, side_by_side
from pytest_kvguard.inside.ledger.operations import AttentionGroup, Ints, Operation
from pytest_kvguard.inside.ledger.requests import Requests, Row
from pytest_kvguard.inside.ledger.rules import Breaches, Rule
from pytest_kvguard.inside.ledger.shadow import DRAFT, FAILED_LOAD, NEVER_WRITTEN, OTHER_GROUP, ZEROED, Shadow

_MOST_RANGES = 6


class Cache:
    def __init__(self, rank: int, is_async: bool) -> None:
        self.step = 0
        self.breaches = Breaches(rank)
        self.requests = Requests(self.breaches, is_async)
        self.shadows: dict[AttentionGroup, Shadow] = {}
        self.rows: list[Row] = []  # of the last step
        self.tables: dict[AttentionGroup, Ints] = {}  # likewise
        self.events: list[Event] = []  # those not yet taken

    def shadow(self, group: AttentionGroup) -> Shadow:
        if group not in self.shadows:
            self.shadows[group] = Shadow(group)
        return self.shadows[group]

    def breach(
        self,
        rule: Rule,
        fact: str,
        what: str,
        operation: Operation,
        request: str | None = None,
        slot: Any = None,
    ) -> None:
        self.breaches.add(rule, (fact,), self.step, what, operation, self.access(operation, request, slot))

    def access(
        self, operation: Operation, request: str | None, slot: Any = None, block: Any = None
    ) -> Access:
        group, rows = operation.group, ""
        slot = None if slot is None else int(slot)
        if slot is not None and slot >= 0:
            block = slot // group.block_size
        block = None if block is None else int(block)
        table = self.tables.get(group, ())
        for index, row in enumerate(self.rows):
            if row.request.name == request and row.owned is not None:
                own = table[index] if index < len(table) else None
                rows = side_by_side(row.owned[group.kv_group], own, group, block)
        return Access(request, block, slot, rows=rows)

    def note(
        self,
        action: OnBlocks,
        group: AttentionGroup,
        blocks: Ints,
        request: str | None = None,
        detail: str = "",
    ) -> None:
        if ids := tuple(dict.fromkeys(blocks.tolist())):
            lines = group.writer_lines if action == "written" else ()
            self.events.append(Event(self.step, RUNNING, action, request, ids, detail, lines))

    def writer(self, entry: Any) -> str:
        return self.requests.names[int(entry["writer"])]

    def token(self, entry: Any) -> str:
        return f"request {self.writer(entry)!r}, position {entry['position']}"

    def contents(self, entry: Any) -> str:
        if entry["chain"] == NEVER_WRITTEN:
            return "was never written"
        if entry["chain"] == ZEROED:
            return f"was zeroed at step {entry['step']}"
        if entry["chain"] == FAILED_LOAD:
            return "failed to load, or was computed from a block that did"
        return f"was last written {self.last_write(entry)}"

    def last_write(self, entry: Any) -> str:
        name = self.writer(entry)
        where = {OTHER_GROUP: ", in another group", DRAFT: ", as a draft"}.get(int(entry["chain"]), "")
        return f"by request {name!r} for position {entry['position']} at step {entry['step']}{where}"


def ranges(numbers: Ints) -> str:
    runs = np.split(numbers, np.flatnonzero(np.diff(numbers) != 1) + 1)
    shown = [f"{each[0]}-{each[-1]}" if len(each) > 1 else str(each[0]) for each in runs[:_MOST_RANGES]]
    if len(runs) > _MOST_RANGES:
        shown.append("...")
    return ", ".join(shown)
