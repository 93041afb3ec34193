"""Reads one forward pass of the target model: its inputs, and what each layer writes and reads through."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from pytest_kvguard.domain.steps import Scheduled
from pytest_kvguard.inside.ledger.operations import (
    AttentionGroup,
    Batch,
    Bytes,
    Ints,
    Operation,
    Pass,
    Read,
    Write,
)
from pytest_kvguard.inside.probe import state_rows
from pytest_kvguard.inside.probe.attention_groups import Followed
from pytest_kvguard.inside.probe.built import Addressing, Built
from pytest_kvguard.inside.probe.graphs import Replay
from pytest_kvguard.inside.probe.host_copies import host_copy
from pytest_kvguard.inside.probe.replayed import Replayed
from pytest_kvguard.inside.probe.states import StatePass
from pytest_kvguard.support.patching import need

Inputs = Callable[[], tuple[list[str], Any, Any]]
_METADATA = "the attention metadata"


class ForwardPass:
    """Each tensor is copied to the host when it is handed over, so a step that crashes can be checked.

    A dummy step has nothing scheduled.
    """

    def __init__(self, followed: list[Followed], inputs: Inputs, scheduled: Mapping[str, Scheduled]) -> None:
        self._followed, self._inputs, self._scheduled = followed, inputs, scheduled
        self._batch: Batch | None = None
        self._has_entered_context = self._has_unknown_replay = False
        self._built: dict[AttentionGroup, Built] = {}
        self._slot_mappings: dict[str, Ints | None] = {}  # by layer
        self._metadata: dict[str, Any] = {}  # by layer
        self._replayed = Replayed()
        self._states: dict[AttentionGroup, StatePass] = {}
        self._before: dict[AttentionGroup, tuple[Ints, Ints]] = {}  # slots, and their fingerprints

    @property
    def batch(self) -> Batch | None:
        if self._batch is None:
            return None
        replayed, count = self._replayed.model_inputs, self._tokens
        return dataclasses.replace(
            self._batch,
            tokens=replayed.get("input_ids", self._batch.tokens)[:count],
            positions=replayed.get("positions", self._batch.positions)[:count],
        )

    @property
    def _tokens(self) -> int:
        return sum(scheduled.tokens for scheduled in self._scheduled.values())

    def has_built(self, group: AttentionGroup) -> bool:
        return group in self._built

    def has_seen(self, followed: Followed) -> bool:
        """Whether both its reads and its writes are known."""
        built = self._built.get(followed.group)
        if built is None:
            return False
        if followed.states:
            return followed.group in self._states
        if followed.group.chunk and not built.is_in_chunks:
            return False
        return built.addressing.slot_mapping is not None or bool(self._layer_writes(followed, "target"))

    def has_seen_layers(self, followed: Followed) -> bool:
        """Whether each layer read a known graph's buffers, or metadata that was built in this step."""
        if self._has_unknown_replay:
            return False
        if followed.group in self._replayed.addressings:
            return True
        built = {id(built.metadata) for built in self._built.values()}
        return all(
            layer in self._metadata and id(self._metadata[layer]) in built for layer in followed.layers
        )

    def before_build(self, group: AttentionGroup, common: Any, block_table: Any, slot_mapping: Any) -> None:
        if self._batch is None:
            self._leave_out_trimmed_drafts(need(common, "query_start_loc"))
            self._read_inputs()
        given = {name: need(common, name) for name in ("query_start_loc", "seq_lens")}
        if group.shard.ranks > 1:
            given["dcp_local_seq_lens"] = need(common, "dcp_local_seq_lens")
        self._built[group] = Built({**given, "block_table": block_table, "slot_mapping": slot_mapping})
        self._look_before(group)

    def _leave_out_trimmed_drafts(self, query_start_loc: Any) -> None:
        """The scheduler may set room aside for drafts that the worker then finds it does not have."""
        if not any(each.drafts for each in self._scheduled.values()):
            return
        trimmed = dict(self._scheduled)
        for request_id, count in zip(
            self._inputs()[0], np.diff(host_copy(query_start_loc)).tolist(), strict=False
        ):
            asked = trimmed.get(request_id)
            if asked and asked.tokens - asked.drafts <= count < asked.tokens:
                trimmed[request_id] = dataclasses.replace(
                    asked, tokens=count, drafts=asked.drafts - asked.tokens + count
                )
        self._scheduled = trimmed

    def _look_before(self, group: AttentionGroup) -> None:
        """New blocks have been zeroed and copied by now, and no layer has run."""
        memory = next(followed.memory for followed in self._followed if followed.group is group)
        slots = self._built[group].addressing.slot_mapping
        if memory and slots is not None:
            self._before[group] = memory.of_pool_slots(slots)

    def after_build(self, group: AttentionGroup, metadata: Any, offered_prefix: int) -> None:
        """`offered_prefix` is what the builder was told that all requests share. It may not use it."""
        built = self._built[group]
        built.metadata = metadata
        if getattr(metadata, "use_cascade", False):
            built.common_prefix = offered_prefix

    @property
    def has_cascade(self) -> bool:
        return any(
            built.common_prefix and self._pass_of(group) == "target" for group, built in self._built.items()
        )

    @property
    def has_fast_prefill(self) -> bool:
        counts = (getattr(built.metadata, "num_logits_indices", None) for built in self._built.values())
        return any(count is not None and count < self._tokens for count in counts)

    def bytes_left(self, followed: Followed, is_sampled: bool) -> list[Bytes]:
        """Call it once the layers have run."""
        if not followed.memory:
            return []
        nothing = np.zeros(0, dtype=np.int64)
        slots, before = self._before.get(followed.group, (nothing, nothing))
        return [
            Bytes(followed.group, self._pass_of(followed.group), followed.memory, slots, before, is_sampled)
        ]

    def _pass_of(self, group: AttentionGroup) -> Pass:
        return "replay" if group in self._replayed.addressings else "target"

    def split_into_chunks(self, group: AttentionGroup, common: Any, block_table: Any) -> None:
        """What attention is really given: a row for each chunk."""
        built = self._built[group]
        given = {name: need(common, name) for name in ("query_start_loc", "seq_lens")}
        changes = {name: host_copy(each) for name, each in {**given, "block_table": block_table}.items()}
        built.addressing, built.is_in_chunks = built.addressing.with_changes(changes), True

    def after_reuse(self, group: AttentionGroup, metadata: Any) -> None:
        """Metadata that is copied from another group's may have kept that one's table."""
        built, table = self._built[group], getattr(metadata, "block_table", None)
        if isinstance(table, torch.Tensor) and table.shape == built.addressing.block_table.shape:
            built.addressing = built.addressing.with_changes({"block_table": host_copy(table)})

    def enter_context(self, context: Any) -> None:
        """Layers take their slot mapping and metadata from here. Any later context is a drafter's."""
        if self._has_entered_context or (self._scheduled and not self._built):
            return
        metadata, slot_mappings = need(context, "attn_metadata"), need(context, "slot_mapping")
        if not self._scheduled:
            metadata, slot_mappings = metadata or {}, slot_mappings or {}
        if not isinstance(metadata, dict) or not isinstance(slot_mappings, dict):
            return  # an encoder's, or that of several micro-batches
        self._has_entered_context = True
        self._read_inputs()
        self._metadata = dict(metadata)
        self._read_states()
        copies: dict[object, Ints] = {}  # layers share a few tensors
        for followed in self._followed:
            for layer in followed.writers:
                tensor = slot_mappings.get(layer)
                if tensor is None:
                    self._slot_mappings[layer] = None
                    continue
                view = (tensor.data_ptr(), tensor.shape, tensor.stride())
                if view not in copies:
                    copies[view] = host_copy(tensor)
                self._slot_mappings[layer] = copies[view]

    def before_replay(self, replay: Replay) -> None:
        capture = replay.capture
        if capture is None:
            self._has_unknown_replay = True
            return
        layers = {*capture.metadata, *capture.slot_mappings}
        if layers and not any(layers.intersection(followed.layers) for followed in self._followed):
            return  # a drafter's
        self._read_inputs()
        self._read_states()
        self._replayed.add(replay, capture, self._built, self._followed)

    def operations(self, followed: Followed, has_run: bool) -> list[Operation]:
        """`has_run` is false if the step crashed, and so may have left its states half written."""
        group = followed.group
        in_pass = self._pass_of(group)
        stale = [each for each in self._replayed.stale if each.group is group]
        if followed.states:
            return [*stale, *self._states[group].uses(in_pass)] if has_run else [*stale]
        addressings = self._replayed.addressings.get(group) or self._given_to_layers(followed)
        writes = self._layer_writes(followed, in_pass)
        slots = addressings[0].slot_mapping
        if slots is not None and (followed.may_write_through_metadata or not writes):
            writes.append(Write(group, in_pass, _METADATA, slots))
        # A whole graph was captured with no common prefix.
        prefix = self._built[group].common_prefix if in_pass == "target" else 0
        reads = [
            Read(
                group,
                in_pass,
                each.block_table,
                each.query_start_loc,
                each.seq_lens,
                each.dcp_local_seq_lens,
                prefix,
            )
            for each in addressings
        ]
        return [*stale, *writes, *reads]

    @property
    def has_seen_slot_mappings(self) -> bool:
        return bool(self._slot_mappings or self._replayed.slot_mappings) and not self._has_unknown_replay

    def dummy_writes(self) -> list[Write]:
        return [write for followed in self._followed for write in self._layer_writes(followed, "dummy step")]

    def _layer_writes(self, followed: Followed, in_pass: Pass) -> list[Write]:
        """One for each slot mapping in use."""
        by_layer = self._slot_mappings | self._replayed.slot_mappings
        writes: dict[int, Write] = {}
        for layer in followed.writers:
            if layer in by_layer and id(slots := by_layer[layer]) not in writes:
                writes[id(slots)] = Write(followed.group, in_pass, f"layer {layer}", slots)
        return list(writes.values())

    def _given_to_layers(self, followed: Followed) -> list[Addressing]:
        """Its own builder's, and another's if a layer is given that one's metadata."""
        own = self._built[followed.group]
        given = {id(self._metadata[layer]) for layer in followed.layers if layer in self._metadata}
        given.discard(id(own.metadata))
        others = [built for built in self._built.values() if id(built.metadata) in given]
        return [built.addressing for built in (own, *others)]

    def _read_states(self) -> None:
        for followed in self._followed:
            if not followed.states or followed.group in self._states or followed.group not in self._built:
                continue
            own = self._built[followed.group].metadata
            given = [self._metadata.get(layer, own) for layer in followed.layers]
            # A layer that is handed another group's metadata is the one to look at.
            metadata = next((each for each in given if each is not own), own)
            routes = state_rows.read(metadata)
            if routes and (routes.convolution or routes.recurrent):
                self._states[followed.group] = StatePass(followed.group, followed.states, routes)

    def _read_inputs(self) -> None:
        if self._scheduled:
            request_ids, tokens, positions = self._inputs()
            tokens, positions = host_copy(tokens[: self._tokens]), host_copy(positions[: self._tokens])
            self._batch = Batch(request_ids, tokens, positions, self._scheduled)
