"""What the ledger is told of a step: the batch, and what was done to the cache."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from pytest_kvguard import kinds
from pytest_kvguard.domain.steps import Scheduled

Ints = NDArray[Any]
Floats = NDArray[Any]
# The target model's forward pass, run as code or replayed as one whole graph, or run on no request.
# Or else a drafter's.
Pass = Literal["target", "replay", "dummy step", "drafter's pass"]
Part = Literal["convolution", "recurrent"]  # of a state


@dataclass(frozen=True)
class Shard:
    """This rank's share of each request. Context-parallel ranks take `run` positions each, in turn."""

    rank: int = 0
    ranks: int = 1
    run: int = 1

    def owner(self, positions: Any) -> Any:
        return positions // self.run % self.ranks

    def own(self, positions: range) -> Ints:
        every = np.arange(positions.start, positions.stop)
        return every if self.ranks == 1 else every[self.owner(every) == self.rank]

    def places(self, own: Ints) -> Ints:
        """Where its own positions lie among those that it holds."""
        return own if self.ranks == 1 else own // (self.run * self.ranks) * self.run + own % self.run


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
    shard: Shard = Shard()
    writer_lines: tuple[str, ...] = ()  # of vLLM's function that writes its cache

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
    # By request id, and then by KV group: the blocks that the scheduler holds for it at this step, or -1.
    owned: Mapping[str, Sequence[Sequence[int]]] | None = None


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
    local_seq_lens: Ints | None = None  # under context parallelism: how many of those this rank holds
    common_prefix: int = 0  # cascade attention reads this many positions through the first row, for all


class Memory(Protocol):
    """The cache of one attention group's layers, as it is now."""

    layers: list[str]
    first_head: int  # among the whole model's KV heads
    is_layout_known: bool  # otherwise a slot's bytes may lie elsewhere than they are looked for

    def fingerprints(self, slots: Ints) -> Ints:
        """As (slots, layers, heads, sides). The sides are keys and values, or a latent alone."""


@dataclass(frozen=True)
class Bytes(Operation):
    """The forward pass has run, and the cache can be looked at."""

    memory: Memory
    slots_before: Ints  # those that the step was expected to write, in order
    before: Ints  # their fingerprints, from before it ran
    is_sampled: bool = True  # whether every slot that it read is to be compared
    has_weights: bool = True  # a model that has lost them may write anything, such as what was there


@dataclass(frozen=True)
class Attention:
    """What one layer's attention was asked and gave, as (tokens, heads, size)."""

    layer: str
    is_seen: Ints  # by token: whether the probe saw it pass
    queries: Floats
    outputs: Floats
    cached: Callable[[Ints], list[Floats]]  # those slots' keys and values, or their latents
    scale: float
    is_causal: bool
    rounding: float  # the relative error of one


@dataclass(frozen=True)
class DraftPass(Operation):
    """A drafter's layers write and read their own cache, for the requests of the step that has just run."""

    number: int  # among the step's passes
    slot_mapping: Ints
    block_table: Ints
    query_start_loc: Ints
    seq_lens: Ints
    # Other than `seq_lens` if one graph ran several passes. The slots and the attention are then the last's.
    final_lengths: Ints
    max_model_len: int
    bytes_left: Bytes
    tokens: Ints  # its input
    tokens_ahead: int  # a head on the target's hidden states takes each position's next token
    # A drafter that runs all its drafts at once first writes the step's tokens here, in the target's order.
    context_slots: Ints | None = None
    attention: tuple[Attention, ...] = ()  # of the layers in which it is plain


@dataclass(frozen=True)
class DraftContext(Operation):
    """In a step with no drafts, such a drafter still writes the step's tokens."""

    context_slots: Ints
    bytes_left: Bytes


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

    part: Part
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
class Unzeroed:
    """A block that still held something in a layer, once it should have been zeroed."""

    kv_group: int
    layer: str
    block: int


@dataclass(frozen=True)
class Zero(Operation):
    """Whole blocks are cleared before the forward pass."""

    blocks: Ints
    unzeroed: tuple[Unzeroed, ...] = ()
