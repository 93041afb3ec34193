"""Where the tensors lay that each piece of attention metadata was built from."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

from pytest_kvguard.support.addresses import Address
from pytest_kvguard.support.patching import around, need

_FIELDS = {"block_table": "block_table_tensor", "query_start_loc": "query_start_loc", "seq_lens": "seq_lens"}
Addresses = dict[str, Address]  # by the keys above


def common_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The common metadata, in a call of a builder's `build`."""
    return kwargs["common_attn_metadata"] if "common_attn_metadata" in kwargs else args[1]


class BuilderInputs:
    """A drafter updates those tensors in place between its passes, and builds none for a whole graph."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[weakref.ref[Any], Addresses]] = {}  # by the metadata's id

    def follow(self, builders: Iterable[Any]) -> None:
        for builder in builders:
            around(builder, "build", self._build)
            if hasattr(builder, "update_block_table"):
                around(builder, "update_block_table", self._reuse)

    def of(self, metadata: Any) -> Addresses | None:
        reference, addresses = self._known.get(id(metadata), (None, None))
        return addresses if reference and reference() is metadata else None

    def _build(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        common = common_of(args, kwargs)
        addresses = {name: Address.of(need(common, field)) for name, field in _FIELDS.items()}
        return self._note(original(*args, **kwargs), addresses)

    def _reuse(self, original: Callable[..., Any], metadata: Any, table: Any, slots: Any) -> Any:
        made = original(metadata, table, slots)
        addresses = self.of(metadata)
        return self._note(made, {**addresses, "block_table": Address.of(table)}) if addresses else made

    def _note(self, metadata: Any, addresses: Addresses) -> Any:
        if hasattr(metadata, "__weakref__"):
            key = id(metadata)
            self._known[key] = weakref.ref(metadata, lambda _: self._known.pop(key, None)), addresses
        return metadata
