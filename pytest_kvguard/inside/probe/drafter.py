"""Reads a drafter's forward passes, which run while the worker samples."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pytest_kvguard.inside.ledger.operations import (
    Attention,
    AttentionGroup,
    Bytes,
    DraftContext,
    DraftPass,
    Ints,
)
from pytest_kvguard.inside.probe import groups, runners
from pytest_kvguard.inside.probe.attention_groups import DRAFTS_AT_ONCE, Followed
from pytest_kvguard.inside.probe.attention_taps import Tap
from pytest_kvguard.inside.probe.builder_inputs import Addresses, BuilderInputs
from pytest_kvguard.inside.probe.graphs import Capture, Replay
from pytest_kvguard.inside.probe.host_copies import host_copy
from pytest_kvguard.support.addresses import Address
from pytest_kvguard.support.patching import need

# Of the first pass: a draft model's, any other drafter's, and that of the first runner.
_TOKEN_BUFFERS = ("expanded_input_ids", "input_buffers.input_ids", "input_ids")
_CONTEXT_SLOTS = "_context_slot_mappings"
_Fingerprints = tuple[Ints, Ints]  # slots, and those of each


class UnseenPassError(Exception):
    """The drafter ran, through tensors that the probe cannot find."""


@dataclass
class _Seen:
    """One attention group's part of a pass."""

    followed: Followed
    slots: Address
    addresses: Addresses
    values: dict[str, Ints]
    before: _Fingerprints
    final_lengths: Ints


def builders(worker: Any) -> list[Any]:
    """The runner's, whose metadata a drafter's first pass may reuse, and the drafter's own."""
    drafter = runners.drafter(worker.model_runner, worker.vllm_config)
    if not hasattr(drafter, "model"):
        return []
    own = [each for listed in getattr(drafter, "attn_groups", []) for each in listed]
    own += getattr(drafter, "draft_attn_groups", [])
    found = [each.builder for each in groups.builders(worker.model_runner)]
    found += [builder for attention in own for builder in attention.metadata_builders[:1]]
    return list({id(builder): builder for builder in found}.values())


class Drafting:
    """One step's passes. Each is handed to `judge` once it has run, and before the next changes the cache."""

    def __init__(
        self,
        worker: Any,
        followed: list[Followed],
        inputs: BuilderInputs,
        taps: Mapping[str, Tap],
        judge: Callable[[Sequence[DraftPass | DraftContext]], None],
        is_sampled: bool,
        has_weights: bool,
    ) -> None:
        self._followed, self._inputs, self._taps, self._judge = followed, inputs, taps, judge
        config, self._is_sampled, self._has_weights = worker.vllm_config, is_sampled, has_weights
        self._max_model_len = need(config, "model_config.max_model_len")
        method, self._drafter = (
            need(config, "speculative_config.method"),
            runners.drafter(worker.model_runner, config),
        )
        self._tokens_ahead = int(method not in ("draft_model", DRAFTS_AT_ONCE))
        self._token_buffer = need(self._drafter, *_TOKEN_BUFFERS)
        self.passes = 0
        self.unseen: str | None = None
        self._context: Any = None
        self._running: list[_Seen] = []
        # Such a drafter writes the step's tokens before its pass begins.
        self._before_context: dict[AttentionGroup, _Fingerprints] = {}
        if method == DRAFTS_AT_ONCE and hasattr(self._drafter, _CONTEXT_SLOTS):
            mappings = host_copy(need(self._drafter, "block_tables.slot_mappings"))
            self._before_context = {
                each.group: _look(each, mappings[each.group.kv_group]) for each in followed
            }
        elif method == DRAFTS_AT_ONCE:
            self.unseen = "the probe cannot find the slots to which the drafter writes the step's tokens"

    def enter_context(self, context: Any) -> None:
        slots, metadata = need(context, "slot_mapping"), need(context, "attn_metadata")
        if context is self._context or not metadata:  # a connector makes one with no metadata
            return
        self._context = context
        self.finish()
        with self._noting_unseen():
            if not isinstance(slots, dict) or not isinstance(metadata, dict):
                raise UnseenPassError("it runs in micro-batches")
            layers = [followed.layers[0] for followed in self._followed]
            mappings = {layer: Address.of(slots[layer]) for layer in layers if slots.get(layer) is not None}
            self._start(mappings, {layer: self._inputs.of(metadata.get(layer)) for layer in layers})

    def before_replay(self, replay: Replay) -> None:
        from vllm.forward_context import is_forward_context_available

        if replay.capture is None:
            self.unseen = "the drafter replays a graph whose capture the probe did not see"
        if not (capture := self._whole(replay)):
            return
        if not is_forward_context_available():  # or else the pass is the one that has just begun
            self.finish()
        with self._noting_unseen():
            self._start(capture.slot_mappings, capture.builder_inputs)

    def after_replay(self, replay: Replay) -> None:
        """One graph may hold all the later passes. Its buffers are left as the last of them had them."""
        if self._whole(replay) and self.passes:
            with self._noting_unseen():
                for seen in self._running:
                    seen.values["slot_mapping"] = _values(seen.slots)
                    seen.final_lengths = _values(seen.addresses["seq_lens"])

    def finish(self) -> None:
        running, self._running = self._running, []
        if running and not self.unseen:
            with self._noting_unseen():
                self._judge([self._operation(seen) for seen in running])
                self.passes += 1

    def close(self) -> None:
        self.finish()
        if self._before_context and not (self.passes or self.unseen):
            self._judge([self._context_alone(followed) for followed in self._followed])

    def _context_slots(self, group: AttentionGroup) -> Ints:
        row = need(self._drafter, "draft_kv_cache_group_ids").index(group.kv_group)
        return host_copy(need(self._drafter, _CONTEXT_SLOTS)[row])

    def _context_alone(self, followed: Followed) -> DraftContext:
        group = followed.group
        left = self._bytes_left(followed, self._before_context[group])
        return DraftContext(group, "drafter's pass", self._context_slots(group), left)

    def _bytes_left(self, followed: Followed, before: _Fingerprints) -> Bytes:
        assert followed.memory is not None
        return Bytes(
            followed.group, "drafter's pass", followed.memory, *before, self._is_sampled, self._has_weights
        )

    def _whole(self, replay: Replay) -> Capture | None:
        capture = replay.capture
        return capture if capture and capture.is_whole_for(self._followed[0].layers) else None

    def _start(self, mappings: dict[str, Address], inputs: dict[str, Addresses | None]) -> None:
        self._running = []
        for tap in self._taps.values():
            tap.clear()
        for followed in self._followed:
            layer, group = followed.layers[0], followed.group
            if layer not in mappings or not (addresses := inputs.get(layer)):
                raise UnseenPassError(f"the slots or the table of {layer} come from no builder that it knows")
            values = {
                name: _values(each) for name, each in {**addresses, "slot_mapping": mappings[layer]}.items()
            }
            values["tokens"] = host_copy(self._token_buffer)
            if group in self._before_context:
                values["context_slots"] = self._context_slots(group)
            slots = values["slot_mapping"]
            if self.passes:  # only the first pass is judged by its bytes
                slots = slots[:0]
            before = self._before_context.get(group) or _look(followed, slots)
            self._running.append(
                _Seen(followed, mappings[layer], addresses, values, before, values["seq_lens"])
            )

    def _operation(self, seen: _Seen) -> DraftPass:
        return DraftPass(
            seen.followed.group,
            "drafter's pass",
            **seen.values,
            final_lengths=seen.final_lengths,
            number=self.passes,
            tokens_ahead=self._tokens_ahead,
            max_model_len=self._max_model_len,
            bytes_left=self._bytes_left(seen.followed, seen.before),
            attention=tuple(self._attention(seen)),
        )

    def _attention(self, seen: _Seen) -> Iterator[Attention]:
        memory, tokens = seen.followed.memory, int(seen.values["query_start_loc"].max())
        for layer, tap in self._taps.items():
            if not (memory and memory.is_layout_known and layer in memory.layers):
                continue
            attention = tap.read(layer, memory, tokens)
            may_be_prefill = tap.is_latent and not self.passes
            if not (attention.is_seen.any() or may_be_prefill):
                raise UnseenPassError(f"it saw no query reach the backend of {layer}")
            yield attention

    @contextlib.contextmanager
    def _noting_unseen(self) -> Iterator[None]:
        try:
            yield
        except UnseenPassError as error:
            self.unseen = f"the probe cannot read a pass of the drafter: {error}"


def _look(followed: Followed, slots: Ints) -> _Fingerprints:
    assert followed.memory is not None
    return followed.memory.of_pool_slots(slots)


def _values(address: Address) -> Ints:
    if (tensor := address.tensor()) is None:
        raise UnseenPassError("a tensor that it was built from has been freed")
    return host_copy(tensor)
