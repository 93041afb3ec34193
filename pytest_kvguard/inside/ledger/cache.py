"""The ledger's picture of one rank's cache, and the words in which its findings describe it."""

from typing import Any

import numpy as np

from pytest_kvguard.inside.ledger.operations import AttentionGroup, Ints, Operation
from pytest_kvguard.inside.ledger.requests import Requests
from pytest_kvguard.inside.ledger.rules import Breaches, Rule
from pytest_kvguard.inside.ledger.shadow import DRAFT, FAILED_LOAD, NEVER_WRITTEN, OTHER_GROUP, ZEROED, Shadow

_MOST_RANGES = 6


class Cache:
    def __init__(self, rank: int, is_async: bool) -> None:
        self.step = 0
        self.breaches = Breaches(rank)
        self.requests = Requests(self.breaches, is_async)
        self.shadows: dict[AttentionGroup, Shadow] = {}

    def shadow(self, group: AttentionGroup) -> Shadow:
        if group not in self.shadows:
            self.shadows[group] = Shadow(group)
        return self.shadows[group]

    def breach(self, rule: Rule, fact: str, what: str, operation: Operation) -> None:
        self.breaches.add(rule, (fact,), self.step, what, operation)

    def token(self, entry: Any) -> str:
        return f"request {self.requests.names[entry['writer']]!r}, position {entry['position']}"

    def contents(self, entry: Any) -> str:
        if entry["chain"] == NEVER_WRITTEN:
            return "was never written"
        if entry["chain"] == ZEROED:
            return f"was zeroed at step {entry['step']}"
        if entry["chain"] == FAILED_LOAD:
            return "failed to load, or was computed from a block that did"
        return f"was last written {self.last_write(entry)}"

    def last_write(self, entry: Any) -> str:
        name = self.requests.names[entry["writer"]]
        where = {OTHER_GROUP: ", in another group", DRAFT: ", as a draft"}.get(int(entry["chain"]), "")
        return f"by request {name!r} for position {entry['position']} at step {entry['step']}{where}"


def ranges(numbers: Ints) -> str:
    runs = np.split(numbers, np.flatnonzero(np.diff(numbers) != 1) + 1)
    shown = [f"{each[0]}-{each[-1]}" if len(each) > 1 else str(each[0]) for each in runs[:_MOST_RANGES]]
    if len(runs) > _MOST_RANGES:
        shown.append("...")
    return ", ".join(shown)
