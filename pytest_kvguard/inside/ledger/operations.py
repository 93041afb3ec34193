"""What the ledger is told of a step: the batch, and what was done to the cache."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from numpy.typing import NDArray

from pytest_kvguard import kinds
from pytest_kvguard.domain.steps import Scheduled

Ints = NDArray[Any]
# The target model's forward pass, run as code or replayed as one whole graph, or run on no request.
Pass = Literal["target", "replay", "dummy step"]


@dataclass(frozen=True, eq=False, kw_only=True)
class AttentionGroup:
    """The layers of a KV group that share a metadata builder. Two with equal sizes are still two."""

    where: str
    backend: str
    kv_group: int
    kind: str
    span: int
    num_blocks: int
    block_size: int
    kernel_block_size: int
    kernel_block_stride: int  # from one block's first kernel block to the next block's
    chunk: int = 0  # attention is given a row for each chunk of this many positions

    @property
    def holds_state(self) -> bool:
        return not kinds.KINDS[self.kind].addresses_tokens

    def first_read(self, position: int) -> int:
        return kinds.KINDS[self.kind].first_read(position, self.span)

    def describe(self, slot: Any) -> str:
        return f"slot {slot} (block {slot // self.block_size}, offset {slot % self.block_size})"


@dataclass(frozen=True)
class Batch:
    """What the runner gives the model, beside what the scheduler asked for."""

    request_ids: list[str]  # in the runner's order
    tokens: Ints
    positions: Ints
    scheduled: Mapping[str, Scheduled]  # by request id


@dataclass(frozen=True)
class Operation:
    group: AttentionGroup
    in_pass: Pass


@dataclass(frozen=True)
class Write(Operation):
    """Some of a group's layers store the batch's tokens. With no slot mapping they store nothing."""

    writer: str  # such as "layer model.layers.0.attn"
    slot_mapping: Ints | None


@dataclass(frozen=True)
class Read(Operation):
    """Attention reads each request's context."""

    block_table: Ints
    query_start_loc: Ints
    seq_lens: Ints


@dataclass(frozen=True)
class StoredState:
    """A place where a state layer leaves the state, with fingerprints of what was there and what is."""

    block: int
    tokens: int  # of the row's, that the state has taken in
    before: int | None  # both are None outside the pool
    after: int | None


@dataclass(frozen=True)
class StateUse(Operation):
    """One row of a state layer's batch, for one part of its state."""

    part: Literal["convolution", "recurrent"]
    row: int
    tokens: int
    block: int  # where it takes the state from, if it takes one
    starts_afresh: bool
    found: int | None  # the fingerprint of what is there
    accepted: int | None  # under speculation, the count by which it picks among the last step's states
    stored: tuple[StoredState, ...]


@dataclass(frozen=True)
class StaleInput(Operation):
    """A graph reads a field of the metadata where it was at the capture, and this step's differs."""

    field: str
    held: str
    due: str


@dataclass(frozen=True)
class Copy(Operation):
    """Whole blocks are copied before the forward pass."""

    sources: Ints
    destinations: Ints


@dataclass(frozen=True)
class Zero(Operation):
    """Whole blocks are cleared before the forward pass."""

    blocks: Ints
