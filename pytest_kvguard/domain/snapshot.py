"""A worker's KV geometry as plain data."""

from collections.abc import Iterator
from typing import Literal

from pydantic import BaseModel

CREATED = "runner-created"
MODEL_LOADED = "model-loaded"
BLOCK_SIZE_CHOSEN = "block-size-chosen"
AUTO_FIT = "auto-fit"
KV_INITIALISED = "kv-initialised"
WARMED_UP = "warmed-up"
REFIT = "refit"
READY = "ready"

# "graphs": read only while graphs are captured. "own-limit": a drafter may stop short of the target.
LengthUse = Literal["read", "graphs", "unread", "own-limit"]
# A builder's buffer holds "columns" of the block table, or is assigned its "whole-rows" and so must be just
# as wide, or lists the kernel blocks of a whole batch, which FlashInfer calls "pages", or has an entry for
# each of the "rows" that attention is given.
Holds = Literal["requests", "batch-tokens", "request-tokens", "columns", "whole-rows", "pages", "rows"]


class SizeCopy(BaseModel):
    """One place that holds a size."""

    label: str
    where: str
    value: int


class BlockSizeCopy(SizeCopy):
    """A block is what the scheduler hands out. A kernel may take it as several smaller kernel blocks."""

    unit: Literal["block", "kernel-block"]


class LengthCopy(SizeCopy):
    """A copy of `max_model_len`."""

    use: LengthUse


class Buffer(BaseModel):
    """Something sized ahead of time, with how many of what it holds."""

    where: str
    size: int
    holds: Holds


class Missing(BaseModel):
    """Something that the probe expected and did not find, or could not read. It makes a gap."""

    reason: str
    group: int | None = None  # None if it concerns every group


class Table(BaseModel):
    """A block table: a row for each request, and a column for each of its blocks or kernel blocks."""

    where: str
    group: int
    width: int
    tokens_per_column: int


class Cache(BaseModel):
    """One layer's KV tensor, as a view of memory. Its blocks are kernel blocks."""

    layer: str
    shape: list[int]
    strides: list[int]  # in items
    dtype: str
    item_bytes: int
    spec_item_bytes: int
    storage: int  # the same number for views of the same allocation
    offset: int  # in bytes
    storage_bytes: int
    tokens_per_block: int
    blocks: int
    shared: bool = False  # the layer reads another's cache by design
    block_axis: int = 0
    # Kernel blocks from the start of one block to the next, where other layers' lie between. Otherwise 0.
    kernel_block_stride: int = 0


class Builder(BaseModel):
    """An attention metadata builder, which serves some of a group's layers."""

    where: str
    name: str
    backend: str
    layers: list[str]
    kernel_block_size: int
    supported_sizes: list[int]
    supported_multiples: list[int]
    copies: list[BlockSizeCopy]
    buffers: list[Buffer]
    drafts: bool = False  # it serves only a drafter, which picks its own backend
    is_selectable: bool = True  # false for a backend that comes with the model, as an indexer's does
    chunk: int = 0  # it gives attention a row for each chunk of this many positions, and not for each request
    is_known: bool = True  # false for a new one, of which kvguard cannot say what it should hold
    decode_threshold: int = 0  # it takes a query up to this long for a decode
    context_workspace: int = 0  # the cached tokens that its prefill gathers at once


class Group(BaseModel):
    """A KV cache group: layers that share a block table."""

    index: int
    kind: str  # a name from the table of kinds, or else that of vLLM's class
    addresses_tokens: bool = True  # false for a state, and for a kind that is not in the table
    block_size: int
    kernel_block_size: int
    table_width: int
    span: int = 0  # how many positions its attention reaches over, if that is limited
    layer_spans: dict[str, int] = {}  # what each layer takes it to be
    sliding_window: int | None = None
    draft_blocks: int = 0  # a state group holds one more for each draft
    context_parallel: int = 1
    has_layers: bool = True  # false on a pipeline stage that holds none of them
    caches: list[Cache] = []
    builders: list[Builder] = []
    copies: list[BlockSizeCopy] = []

    @property
    def holds_state(self) -> bool:
        return self.kind == "state"


class State(BaseModel):
    """One rank at one stage of start-up."""

    rank: int
    stage: str
    runner: str
    graphs: bool
    max_model_len: int
    block_size: int
    num_blocks: int | None
    max_num_seqs: int
    max_num_batched_tokens: int
    lengths: list[LengthCopy] = []
    block_counts: list[SizeCopy] = []
    tables: list[Table] = []
    buffers: list[Buffer] = []
    groups: list[Group] = []
    early_copies: list[BlockSizeCopy] = []  # in tables made before the groups exist
    missing: list[Missing] = []

    @property
    def backends(self) -> list[str]:
        """The attention backends that were selected for the target."""
        builders = [builder for group in self.groups for builder in group.builders]
        selected = [builder.backend for builder in builders if builder.is_selectable and not builder.drafts]
        return list(dict.fromkeys(selected))

    @property
    def first_attention_group(self) -> Group:
        with_builders = [group for group in self.groups if group.builders]
        known = [group for group in with_builders if group.addresses_tokens]
        return (known or with_builders or self.groups)[0]

    @property
    def kernel_block_size(self) -> int:
        group = self.first_attention_group
        return min((builder.kernel_block_size for builder in group.builders), default=group.kernel_block_size)

    def values(self) -> dict[str, str]:
        """Every value by the place that holds it, to compare stages, ranks and runs."""
        return {where: str(value) for where, value in self._values()}

    def _values(self) -> Iterator[tuple[str, object]]:
        yield "max_model_len", self.max_model_len
        yield "block_size", self.block_size
        copies: list[SizeCopy] = [*self.lengths, *self.block_counts, *self.early_copies]
        buffers = list(self.buffers)
        for group in self.groups:
            yield f"groups[{group.index}].block_size", group.block_size
            yield f"groups[{group.index}].kernel_block_size", group.kernel_block_size
            copies += group.copies
            for builder in group.builders:
                yield builder.where, builder.backend
                copies += builder.copies
                buffers += builder.buffers
            for cache in group.caches:
                yield cache.layer, f"{cache.dtype} {tuple(cache.shape)}, strides {tuple(cache.strides)}"
        yield from ((copy.where, copy.value) for copy in copies)
        yield from ((table.where, table.width) for table in self.tables)
        yield from ((buffer.where, buffer.size) for buffer in buffers)


class Snapshot(State):
    """The final state of rank 0, with every rank's final state and rank 0's stages in order."""

    ranks: list[State]
    stages: list[State]


class CoreState(BaseModel):
    """The copies that live outside the workers: in the scheduler and the front end."""

    lengths: list[LengthCopy] = []
    block_counts: list[SizeCopy] = []
    block_sizes: list[BlockSizeCopy] = []  # one for each group
