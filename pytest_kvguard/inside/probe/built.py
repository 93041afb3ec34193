"""What a metadata builder was given in one step, and what it made."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from pytest_kvguard.inside.ledger.operations import Ints
from pytest_kvguard.inside.probe.graphs import tensor_fields
from pytest_kvguard.inside.probe.host_copies import host_copy


@dataclass(frozen=True)
class Addressing:
    """What attention finds a batch's keys by."""

    block_table: Ints
    query_start_loc: Ints
    seq_lens: Ints
    slot_mapping: Ints | None
    dcp_local_seq_lens: Ints | None = None

    def with_changes(self, changes: dict[str, Ints]) -> Self:
        return dataclasses.replace(self, **changes)


class Built:
    def __init__(self, given: dict[str, Tensor | None]) -> None:
        """`given` has a tensor for each field of Addressing."""
        self._given = given
        copies: dict[str, Any] = {
            name: each if each is None else host_copy(each) for name, each in given.items()
        }
        self.addressing = Addressing(**copies)
        self.metadata: Any = None
        self.is_in_chunks = False
        self.common_prefix = 0

    @functools.cached_property
    def fields(self) -> dict[str, Tensor]:
        return tensor_fields(self.metadata)

    def passed_on_as(self, tensor: Tensor) -> str | None:
        """Which of the builder's inputs a field of the metadata is, if any."""
        for name, given in self._given.items():
            if (
                given is not None
                and given.data_ptr() == tensor.data_ptr()
                and given.stride() == tensor.stride()
            ):
                return name
        return None
