"""One captured graph: its nodes, the memory that it owns, and the memory that it only points to."""

import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from pytest_kvguard.domain.errors import FreedInputError
from pytest_kvguard.support.addresses import Address
from pytest_kvguard.virtual_gpu import in_flight, pools, streams, work
from pytest_kvguard.virtual_gpu.graphs.recorder import Recorder
from pytest_kvguard.virtual_gpu.memory import DRIVER
from pytest_kvguard.virtual_gpu.placement import Place, borrow, place_of, tensors_in

_RECORDER = Recorder()


@dataclass(frozen=True)
class _Node:
    call: Callable[..., Any]
    args: Any
    kwargs: Any
    results: list[Tensor | None]  # where each lives, or None for one that is a view of an argument


@dataclass(frozen=True)
class _Input:
    """A storage from outside the graph."""

    storage: weakref.ref[UntypedStorage]
    borrowed: UntypedStorage
    first_use: str


class Graph:
    """A capture computes in the graph's own memory, to learn shapes, and spoils that memory when it ends."""

    def __init__(self, *_args: Any, **_kwargs: Any) -> None:
        self.reset()

    def reset(self) -> None:
        self._nodes: list[_Node] = []
        self._owned: dict[int, Tensor] = {}  # by the address of the storage, like the next two
        self._inputs: dict[int, _Input] = {}
        self._spans: dict[int, list[range]] = {}  # the bytes of each input that nodes are given
        self._written: set[int] = set()
        self._outputs: dict[range, Address] = {}  # the device's memory that nodes write, outside the graph
        self._pinned: list[Tensor] = []
        self._pool: pools.MemPool | None = None

    def pool(self) -> tuple[int, int]:
        return 0, 1

    def capture_begin(self, pool: Any = None, *_args: Any, **_kwargs: Any) -> None:
        streams.refuse_in_capture("another capture begins")
        self._pool = pools.with_id(pool)
        work.STATE.capture = self
        _RECORDER.start()

    def capture_end(self) -> None:
        work.STATE.capture = None
        _RECORDER.stop()
        with work.Unseen(), torch.inference_mode():
            for tensor in self._owned.values():
                _spoil(tensor)
            if self._pool:
                self._pool.adopt(tensor.untyped_storage() for tensor in self._owned.values())

    def replay(self) -> None:
        streams.refuse_in_capture("another graph is replayed")
        with work.Unseen(), torch.inference_mode():
            self._require_inputs()
            for tensor in self._pinned:
                if _base(tensor) in self._written:
                    in_flight.device_writes(tensor)
                else:
                    streams.reads(tensor, "a graph's replay")
            for node in self._nodes:
                result = node.call(*node.args, **node.kwargs)
                for home, value in zip(node.results, tensors_in(result), strict=False):
                    if home is not None:
                        torch._C.TensorBase.copy_(home, value)
            outputs = [address.tensor() for address in self._outputs.values()]
            streams.writes(*self._owned.values(), *tensors_in(outputs))

    def only_reads(self, address: Address) -> bool:
        """Whether a replay is given memory at that address, and does not compute it."""
        spans = self._spans.get(address.base, [])
        return address.base not in self._written and any(address.start in span for span in spans)

    def allocate(self, tensor: Tensor) -> Tensor:
        _spoil(tensor)
        self._owned[_base(tensor)] = tensor.detach()
        return tensor

    def owns_all(self, tensors: Iterable[Tensor]) -> bool:
        return all(_base(tensor) in self._owned for tensor in tensors)

    def add(self, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        result = call(*args, **kwargs)
        given = {_base(tensor) for tensor in tensors_in((args, kwargs))}
        results = [None if _base(tensor) in given else tensor.detach() for tensor in tensors_in(result)]
        made = [tensor for tensor in results if tensor is not None]
        is_op = isinstance(call, torch._ops.OpOverload)
        may_write = call._schema.is_mutable if is_op else bool(given)  # type: ignore[attr-defined]
        if made or may_write:
            self._nodes.append(_Node(call, *self._frozen_arguments(call, args, kwargs), results))
            self._owned |= {_base(tensor): tensor for tensor in made}
        return result

    def add_reference(self, call: Callable[..., Any], args: Any, kwargs: Any, written: list[Tensor]) -> Any:
        """It must run, to give its result a shape. What it is known to write outside is then put back."""
        outside = [(tensor, tensor.clone()) for tensor in written if _base(tensor) not in self._owned]
        result = self.add(call, args, kwargs)
        for tensor, before in outside:
            torch._C.TensorBase.copy_(tensor, before)
        self._note_written(written)
        return result

    def add_unrun(self, op: Any, args: Any, kwargs: Any, written: Iterable[Tensor]) -> None:
        """It writes memory from outside, which a capture leaves as it is."""
        self._nodes.append(_Node(op, *self._frozen_arguments(op, args, kwargs), []))
        self._note_written(written)

    def add_compiled(
        self, name: str, tensors: Mapping[str, Tensor], written: Collection[str], run: Callable[[], None]
    ) -> None:
        for argument, tensor in tensors.items():
            self._freeze(tensor, name, argument)
        self._nodes.append(_Node(run, (), {}, []))
        self._note_written(tensors[argument] for argument in written)
        # With none known, it stores through addresses that it loads, which may lie anywhere.
        if written and self.owns_all(tensors[argument] for argument in written):
            run()

    def _note_written(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            address = Address.of(tensor)
            self._written.add(address.base)
            if address.base not in self._owned and place_of(tensor) is Place.DEVICE:
                self._outputs[address.span] = address

    def _frozen_arguments(self, call: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        kernel = getattr(call, "__name__", "a kernel")
        return (
            [self._freeze(value, kernel, f"argument {index}") for index, value in enumerate(args)],
            {name: self._freeze(value, kernel, name) for name, value in kwargs.items()},
        )

    def _freeze(self, value: Any, kernel: str, argument: str) -> Any:
        if type(value) in (list, tuple):
            return type(value)(self._freeze(item, kernel, argument) for item in value)
        if not isinstance(value, Tensor):
            return value
        base, place = _base(value), place_of(value)
        if place is Place.PAGEABLE or not value.numel():  # the host reads it, and passes on scalars
            return value.clone()
        if base in self._owned:
            return value.detach()
        address = Address.of(value)
        if base not in self._inputs:
            described = f"{argument} of {kernel}, {value.dtype} {tuple(value.shape)}, at {work.caller()}"
            self._inputs[base] = _Input(address.storage, borrow(value.untyped_storage()), described)
        self._spans.setdefault(base, []).append(address.span)
        frozen = address.view_of(self._inputs[base].borrowed)
        if place is not Place.DEVICE:
            self._pinned.append(frozen)
        return frozen

    def _require_inputs(self) -> None:
        for base, each in self._inputs.items():
            storage = each.storage()
            # The extensible cache keeps its addresses, and makes new tensors over them.
            if (storage is None or storage.data_ptr() != base) and not DRIVER.has_reserved(base):
                raise FreedInputError(
                    f"A graph is replayed after its input was freed: {each.first_use}.\n"
                    "A graph keeps addresses and not tensors, so its inputs must be buffers that persist.",
                )


def _base(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _spoil(tensor: Tensor) -> None:
    """NaN as any float. An integer gets zero, which is safe as an index."""
    tensor.untyped_storage().fill_(0xFF if tensor.is_floating_point() else 0)  # type: ignore[attr-defined]
