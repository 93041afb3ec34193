"""Hands each of torch's ops to the graph that is being captured."""

from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch._ops import HigherOrderOperator
from torch.utils._python_dispatch import TorchDispatchMode

from pytest_kvguard.virtual_gpu import streams, work
from pytest_kvguard.virtual_gpu.placement import ON_HOST, mark_new_as_hosts, place_of, tensors_in

_TORCH = ("aten", "mkldnn", "prims", "profiler")
_ALLOCATES = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
# The host needs a value of the device's, for itself or to size the result.
_WAITS = {
    "_local_scalar_dense", "_unique", "_unique2", "allclose", "argwhere", "bincount", "equal", "is_nonzero",
    "item", "masked_select", "nonzero", "nonzero_numpy", "unique_consecutive", "unique_dim",
}  # fmt: skip


class Recorder(TorchDispatchMode):
    """One for all graphs: a breakable capture ends one graph and begins the next inside a custom op."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._open_ops = 0

    def start(self) -> None:
        if not self._open_ops:
            self.__enter__()  # type: ignore[no-untyped-call]

    def stop(self) -> None:
        if not self._open_ops:
            self.__exit__(None, None, None)  # type: ignore[no-untyped-call]

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, graph = kwargs or {}, work.STATE.capture
        if isinstance(op, HigherOrderOperator):  # as Dynamo makes of a Triton launch
            return self._look_inside(op.py_kernels[DispatchKey.CompositeExplicitAutograd], args, kwargs)
        if graph is None or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        # A custom op in Python. vLLM's compiled ones have namespaces that start with `_`.
        if op.namespace not in _TORCH and not op.namespace.startswith("_"):
            return self._look_inside(op.redispatch, (DispatchKeySet(DispatchKey.CPU), *args), kwargs)
        with work.Unseen():
            given = list(tensors_in((args, kwargs)))
            if op._opname == "lift_fresh" or (given and all(place_of(each) in ON_HOST for each in given)):
                return _on_host(op, args, kwargs)
            if op._opname in _ALLOCATES:
                return graph.allocate(op(*args, **kwargs))
            if not _waits(op, args, kwargs):
                return (
                    graph.add(op, args, kwargs)
                    if not op._schema.is_mutable
                    else _write(graph, op, args, kwargs)
                )
        return streams.host_waits(str(op))

    def _look_inside(self, body: Any, args: Any, kwargs: Any) -> Any:
        """To record a custom op whole would run its Python again at each replay."""
        self._open_ops += 1
        try:
            with self:
                return body(*args, **kwargs)
        finally:
            self._open_ops -= 1


def _on_host(op: Any, args: Any, kwargs: Any) -> Any:
    """It runs now, and never again."""
    result = op(*args, **kwargs)
    mark_new_as_hosts(result)
    return result


def _waits(op: Any, args: Any, kwargs: Any) -> bool:
    name = op._opname
    if name in ("index", "index_put", "index_put_"):
        has_mask = any(index.dtype == torch.bool for index in tensors_in(args[1]))
        return has_mask and (name == "index" or args[2].numel() > 1)
    if name == "repeat_interleave":
        has_counts = len(args) == 1 or isinstance(args[1], Tensor)
        return has_counts and kwargs.get("output_size") is None
    return name in _WAITS


def _write(graph: Any, op: Any, args: Any, kwargs: Any) -> Any:
    schema = op._schema
    values = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
    written = [
        values.get(each.name) for each in schema.arguments if each.alias_info and each.alias_info.is_write
    ]
    if graph.owns_all(tensors_in(written)) or any(each.alias_info is None for each in schema.returns):
        return graph.add(op, args, kwargs)
    graph.add_unrun(op, args, kwargs, tensors_in(written))
    if len(schema.returns) > 1:
        return tuple(written)
    return written[0] if schema.returns else None
