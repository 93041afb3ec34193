"""The ledger: a shadow record of which token chain each KV slot holds, and of its bytes.

A key depends on exactly the tokens up to its position. So a slot is right for a reader if the scheduler holds
it for that reader, it was last written with the reader's own chain, and it still has the bytes of that write.
"""

from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np

from pytest_kvguard.domain.dependencies import Dependencies
from pytest_kvguard.domain.findings import Finding
from pytest_kvguard.domain.history import Event
from pytest_kvguard.inside.ledger.book import Book
from pytest_kvguard.inside.ledger.cache import Cache
from pytest_kvguard.inside.ledger.chains import Chains
from pytest_kvguard.inside.ledger.contents import Contents
from pytest_kvguard.inside.ledger.drafts import Drafts
from pytest_kvguard.inside.ledger.loads import Loads
from pytest_kvguard.inside.ledger.operations import (
    Batch,
    Bytes,
    Copy,
    DraftContext,
    DraftPass,
    Ints,
    Operation,
    Read,
    StaleInput,
    StateUse,
    Write,
    Zero,
)
from pytest_kvguard.inside.ledger.reads import Context, Reads
from pytest_kvguard.inside.ledger.requests import Row
from pytest_kvguard.inside.ledger.shadow import ENTRY
from pytest_kvguard.inside.ledger.situations import Situations
from pytest_kvguard.inside.ledger.states import States
from pytest_kvguard.inside.ledger.writes import Writes

Kind = TypeVar("Kind", bound=Operation)


class Ledger:
    """One rank's record of one run. It is told of requests and operations, and knows nothing of vLLM.

    An engine with a connector needs a `book`, which outlasts the run.
    """

    def __init__(
        self, rank: int = 0, is_async: bool = False, book: Book | None = None, has_alike_tokens: bool = False
    ) -> None:
        cache = self._cache = Cache(rank, is_async)
        self._requests, self._breaches = cache.requests, cache.breaches
        self._writes, self._reads, self._chains = Writes(cache), Reads(cache), Chains(cache)
        self._contents = Contents(cache, book, has_alike_tokens)
        self._loads = Loads(cache, self._contents, self._chains, book) if book else None
        self._states = States(cache, book or Book())
        self._drafts = Drafts(cache, self._writes, self._reads, self._contents)
        self.situations = Situations(cache)

    @property
    def doubts(self) -> dict[int, str]:
        """The KV groups that it cannot vouch for, with the reason."""
        return self._breaches.doubts

    @property
    def is_astray(self) -> bool:
        """Whether it has lost track of the requests, and so judges no more steps."""
        return self._requests.is_astray

    def describe(self, dependencies: Mapping[str, Dependencies]) -> None:
        """By the names of requests that are yet to be admitted."""
        self._requests.describe(dependencies)

    def admit(self, request_id: str, known_tokens: Sequence[int], name: str | None = None) -> None:
        self._requests.admit(request_id, name or request_id, known_tokens, self._cache.step + 1)

    def preempt(self, request_id: str) -> None:
        if request := self._requests.live.get(request_id):
            self._chains.note_preemption(request)
            self.situations.note("preempted", request)
            request.restart()

    def finish(self, request_id: str) -> None:
        if request := self._requests.live.pop(request_id, None):
            self.situations.note("ended", request)

    def fail_loads(self, blocks: Ints) -> None:
        """A connector has reported that these hold nothing. Tell it before the ends that this brings."""
        spoilt = {}
        for request in self._requests.live.values():
            held = [slots // group.block_size for group, slots in request.holds.items()]
            if any(np.isin(each, blocks).any() for each in held):
                spoilt[request.number] = request.cached or 0
                request.has_failed_load = True
                self.situations.note("spoilt", request)
                request.ran.generated.clear()  # vLLM discards what was sampled
                request.restart()
        for shadow in self._cache.shadows.values():
            shadow.spoil(blocks, spoilt)
        if self._loads:
            self._loads.excuse(blocks)

    def take_events(self) -> list[Event]:
        events, self._cache.events = self._cache.events, []
        return list(dict.fromkeys(events))  # each group zeroes and copies the same blocks

    def step(self, batch: Batch | None, operations: Sequence[Operation], number: int = 0) -> list[Finding]:
        """Zeroes, copies, writes and then reads, as a worker does. A step of no tokens has no batch."""
        self._cache.step = max(number, self._cache.step + 1)
        self._cache.rows = []
        self._cache.tables = {read.group: read.block_table for read in _those(Read, operations)}
        for stale in _those(StaleInput, operations):
            self._report_stale(stale)
        for zero in _those(Zero, operations):
            self._writes.zero(zero)
        for copy in _those(Copy, operations):
            if self._writes.copy(copy):
                self._contents.copy(copy)
        if batch and (rows := self._requests.follow(batch, self._cache.step)):
            looks = {look.group: look for look in _those(Bytes, operations)}
            self._cache.rows, tokens = rows, _tokens(batch, rows)
            self._drafts.runs.follow_target(rows)
            for group, (slots, indices) in self._writes.write(_those(Write, operations), rows).items():
                if group in looks:
                    self._contents.write(looks[group], slots, tokens[indices], rows)
            for read in _those(Read, operations):
                self._compare(self._reads.contexts(read, rows), looks.get(read.group))
            self._use_states(_those(StateUse, operations), rows, tokens)
            self.situations.step(rows)
        return self._breaches.take()

    def draft(self, operations: Sequence[DraftPass | DraftContext]) -> list[Finding]:
        """One pass of the drafter, after the last step."""
        rows = self._cache.rows
        if rows and rows[0].owned is not None:
            for operation in operations:
                if isinstance(operation, DraftContext):
                    self._drafts.judge_context(operation, rows)
                else:
                    self._cache.tables[operation.group] = operation.block_table
                    self._compare(self._drafts.judge(operation, rows), operation.bytes_left)
        return self._breaches.take()

    def dummy_step(self, writes: Sequence[Write]) -> list[Finding]:
        """A step for no request, as an idle data-parallel rank runs. It may write only to the null block."""
        for write in writes:
            slots = write.slot_mapping
            if slots is not None and len(strays := slots[slots >= write.group.block_size]):
                what = f"{write.writer} writes {write.group.describe(strays[0])}, though no request is run."
                self._cache.breach("write-is-exclusive", "dummy-step", what, write, slot=strays[0])
        return self._breaches.take()

    def conclude_loads(self) -> list[Finding]:
        """The wrong loads that no connector has reported as failed."""
        if self._loads:
            self._loads.conclude()
        return self._breaches.take()

    def compare_outputs(self, outputs: Mapping[str, Sequence[int]]) -> tuple[list[Finding], int]:
        """Takes each request's output tokens. Also gives how many came out of steps that it never saw."""
        unseen = self._requests.compare_outputs(outputs)
        return self._breaches.take(), unseen

    def _compare(self, contexts: list[Context], look: Bytes | None) -> None:
        if self._loads and look:
            contexts = [self._loads.admit(look, context) for context in contexts]
        elif self._loads:  # without their bytes, nothing can be said of what may have been loaded
            contexts = [each.part(each.positions >= (each.request.cached or 0)) for each in contexts]
        contexts = [self._chains.check(context) for context in contexts]
        if look and look.is_sampled and contexts:
            self._contents.read(look, contexts)

    def _use_states(self, uses: list[StateUse], rows: list[Row], tokens: Ints) -> None:
        self._states.step(uses, rows, tokens)
        for use in uses:
            blocks = np.array([stored.block for stored in use.stored if stored.after is not None], dtype=int)
            if use.row < len(rows) and len(blocks):
                writes = np.zeros(len(blocks), dtype=ENTRY)
                writes["writer"], writes["step"] = rows[use.row].request.number, self._cache.step
                writes["position"] = rows[use.row].positions[-1]
                for shadow in self._cache.shadows.values():
                    shadow.lose_to_other_group(blocks, writes)

    def _report_stale(self, stale: StaleInput) -> None:
        what = (
            f"the graph reads the attention metadata's {stale.field} where it lay at the capture, and finds "
            f"{stale.held}. This step's has {stale.due}: it was not put in the buffer that the graph reads."
        )
        self._cache.breach("replay-reads-step", stale.field, what, stale)


def _those(kind: type[Kind], operations: Sequence[Operation]) -> list[Kind]:
    return [operation for operation in operations if isinstance(operation, kind)]


def _tokens(batch: Batch, rows: list[Row]) -> Ints:
    """The batch's, with those that an embedding stands for in place of its id."""
    tokens = batch.tokens.copy()
    for request, start, positions, _ in rows:
        embedded = request.dependencies.embedded[positions.start : positions.stop]
        tokens[start : start + len(embedded)] = embedded
    return tokens
