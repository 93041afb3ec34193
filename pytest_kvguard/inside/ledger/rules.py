"""The ledger's rules, and the findings that it makes of them."""

from typing import Literal

from pytest_kvguard.domain.findings import Finding
from pytest_kvguard.inside.ledger.accesses import Access
from pytest_kvguard.inside.ledger.operations import Operation

Rule = Literal[
    "read-holds-chain",
    "state-holds-chain",
    "cache-hit-holds-chain",
    "write-is-exclusive",
    "layers-write-alike",
    "null-block-untouched",
    "scheduled-token-written",
    "index-in-bounds",
    "reads-whole-context",
    "inputs-match-request",
    "replay-reads-step",
    "block-is-owned",
    "read-holds-bytes",
    "write-changes-bytes",
    "new-block-is-zeroed",
    "load-holds-chain",
    "position-on-one-rank",
    "drafter-follows-target",
    "attention-matches-cache",
]


class Breaches:
    """Keeps the first finding of each rule and set of facts: one bad slot is read again at every step."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._seen: set[tuple[Rule, tuple[str, ...]]] = set()
        self._new: list[Finding] = []
        self.doubts: dict[int, str] = {}  # by KV group: what looks wrong, but is no evidence against vLLM

    def add(
        self,
        rule: Rule,
        facts: tuple[str, ...],
        step: int,
        what: str,
        operation: Operation | None = None,
        access: Access | None = None,
    ) -> None:
        if operation and operation.in_pass == "drafter's pass":
            facts = ("drafter", *facts)
        if (rule, facts) in self._seen:
            return
        self._seen.add((rule, facts))
        place, access = f"Step {step}", access or Access()
        if operation:
            place += f", {operation.group.backend}"
            if operation.in_pass != "target":
                place += f", in a {operation.in_pass}"
        self._new.append(
            Finding(
                check="ledger",
                rule=rule,
                facts=facts,
                message=f"{place}: {what}\n{access.rows}".rstrip(),
                step=step,
                request=access.request,
                block=access.block,
                slot=access.slot,
                source_block=access.source_block,
                rank=self._rank,
                group=operation.group.kv_group if operation else None,
            )
        )

    def doubt(self, operation: Operation, reason: str) -> None:
        self.doubts.setdefault(operation.group.kv_group, reason)

    def take(self) -> list[Finding]:
        new, self._new = self._new, []
        return new
