"""Remembers what each CUDA graph was captured with, which is what its replays read."""

import weakref
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from pytest_kvguard.inside.probe.builder_inputs import Addresses, BuilderInputs
from pytest_kvguard.support.addresses import Address
from pytest_kvguard.support.patching import around, attributes, need

_DEEPEST_FIELD = 3


@dataclass
class Capture:
    """Addresses only: to hold a tensor would keep alive what vLLM lets go of."""

    is_whole: bool  # with attention in it, unlike a piece
    slot_mappings: dict[str, Address]  # by layer
    metadata: dict[str, dict[str, Address]]  # by layer, and then by field. Layers that share it share a dict
    model_inputs: dict[str, Address] = field(default_factory=dict)
    # By layer, if there is a drafter.
    builder_inputs: dict[str, Addresses | None] = field(default_factory=dict)

    def is_whole_for(self, layers: Collection[str]) -> bool:
        return self.is_whole and any(layer in self.metadata for layer in layers)

    @property
    def tokens(self) -> int:
        """How many a replay runs, padding included, or 0 if that is not known."""
        sized = self.model_inputs.get("positions") or next(iter(self.slot_mappings.values()), None)
        return sized.shape[-1] if sized else 0


@dataclass(frozen=True)
class Replay:
    graph: Any
    capture: Capture | None  # None if the probe did not see it made

    def reads(self, address: Address) -> bool | None:
        """None on a real GPU, whose graphs do not say."""
        only_reads = getattr(self.graph, "only_reads", None)
        return only_reads(address) if only_reads else None


class Graphs:
    """Make it before any capture: vLLM keeps the bound `replay` of some graphs."""

    def __init__(
        self, before_replay: Callable[[Replay], None], after_replay: Callable[[Replay], None]
    ) -> None:
        self.replays = 0
        self.builder_inputs = BuilderInputs()
        self._before_replay, self._after_replay = before_replay, after_replay
        self._latest: Capture | None = None
        self._captures: weakref.WeakKeyDictionary[Any, Capture | None] = weakref.WeakKeyDictionary()
        around(torch.cuda.CUDAGraph, "capture_end", self._end_capture)
        around(torch.cuda.CUDAGraph, "replay", self._replay)

    def has_whole_graph_of(self, layers: Collection[str]) -> bool:
        return any(capture and capture.is_whole_for(layers) for capture in self._captures.values())

    def enter_context(self, context: Any) -> None:
        """Any forward pass of start-up may be captured, whole or in pieces."""
        metadata, slots = need(context, "attn_metadata") or {}, need(context, "slot_mapping") or {}
        if not isinstance(metadata, dict) or not isinstance(slots, dict):
            self._latest = None  # that of several micro-batches
            return
        fields = {id(each): each for each in metadata.values()}
        addresses = {
            key: {path: Address.of(tensor) for path, tensor in tensor_fields(each).items()}
            for key, each in fields.items()
        }
        self._latest = Capture(
            is_whole=need(context, "cudagraph_runtime_mode.name") != "PIECEWISE",
            slot_mappings={layer: Address.of(each) for layer, each in slots.items() if each is not None},
            metadata={layer: addresses[id(each)] for layer, each in metadata.items()},
            builder_inputs={layer: self.builder_inputs.of(each) for layer, each in metadata.items()},
        )

    def follow_model(self, model: torch.nn.Module) -> Any:
        """Gives the hook's handle."""

        def note_inputs(_model: Any, _args: Any, kwargs: dict[str, Any]) -> None:
            if not torch.compiler.is_compiling() and self._latest:
                tensors = {name: each for name, each in kwargs.items() if isinstance(each, torch.Tensor)}
                self._latest.model_inputs = {name: Address.of(each) for name, each in tensors.items()}

        return model.register_forward_pre_hook(note_inputs, with_kwargs=True)

    def _end_capture(self, original: Callable[..., Any], graph: Any, *args: Any, **kwargs: Any) -> Any:
        self._captures[graph] = self._latest
        return original(graph, *args, **kwargs)

    def _replay(self, original: Callable[..., Any], graph: Any, *args: Any, **kwargs: Any) -> Any:
        self.replays += 1
        replay = Replay(graph, self._captures.get(graph))
        self._before_replay(replay)
        result = original(graph, *args, **kwargs)
        self._after_replay(replay)
        return result


def tensor_fields(metadata: Any) -> dict[str, torch.Tensor]:
    """By dotted path, such as `decode.seq_lens`."""
    return dict(_tensor_fields(metadata, "", _DEEPEST_FIELD))


def _tensor_fields(owner: Any, prefix: str, depth: int) -> Iterator[tuple[str, torch.Tensor]]:
    for name, value in attributes(owner).items():
        if isinstance(value, torch.Tensor):
            yield f"{prefix}{name}", value
        elif depth > 1 and hasattr(value, "__dataclass_fields__"):
            yield from _tensor_fields(value, f"{prefix}{name}.", depth - 1)
