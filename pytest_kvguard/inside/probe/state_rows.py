"""Reads a state layer's metadata as its kernels do: where each row takes its state from, and leaves it."""

import dataclasses
import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

from pytest_kvguard.inside.probe.host_copies import host_copy
from pytest_kvguard.support.patching import attributes, need

# Any of these marks a way of keeping state that is not followed.
_OTHER_WAYS = ("block_idx_last_scheduled_token", "recoverssm_commit", "write_pos_d")


class Place(NamedTuple):
    block: int
    offset: int = 0  # along a convolution's state, which has room for the drafts' tokens too


@dataclass(frozen=True)
class Route:
    """One row's way through one part of the state."""

    row: int
    tokens: int
    start: Place
    starts_afresh: bool
    stores: dict[int, Place]  # by how many of the row's tokens the state has then taken in
    accepted: int | None = None


class Routes(NamedTuple):
    convolution: list[Route]
    recurrent: list[Route]


def read(metadata: Any) -> Routes | None:
    """None for metadata that it does not know."""
    if any(getattr(metadata, name, None) is not None for name in _OTHER_WAYS):
        return None
    if hasattr(metadata, "non_spec_state_indices_tensor"):
        return _of_delta_rule(metadata)
    if hasattr(metadata, "has_initial_states_p"):
        lengths, has_state = _lengths(metadata.query_start_loc_p), _values(metadata.has_initial_states_p)
        return _of_decodes_then_prefills(metadata, lengths, has_state)
    if hasattr(metadata, "state_indices_tensor_p") and hasattr(metadata, "query_start_loc"):
        return _of_lightning(metadata)
    return None


def _values(tensor: Any) -> list[Any]:
    return [] if tensor is None else list(host_copy(tensor).tolist())


def _lengths(running_total: Any) -> list[int]:
    return [end - start for start, end in itertools.pairwise(_values(running_total))]


def _in_place(rows: list[int], lengths: list[int], blocks: list[int], has_state: list[bool]) -> list[Route]:
    return [
        Route(row, tokens, Place(block), not has, {tokens: Place(block)})
        for row, tokens, block, has in zip(rows, lengths, blocks, has_state, strict=False)
        if tokens
    ]


def _decodes(rows: list[int], blocks: list[int]) -> list[Route]:
    return _in_place(rows, [1] * len(rows), blocks, [True] * len(rows))


def _speculative(rows: list[int], lengths: list[int], blocks: list[list[int]], accepted: list[int]) -> Routes:
    """A state is kept after each token: side by side in the first block, or in a block of its own."""
    routes = Routes([], [])
    for row, tokens, own, count in zip(rows, lengths, blocks, accepted, strict=False):
        if not tokens:
            continue
        taken = range(min(tokens, len(own)))
        start = Place(own[count - 1] if 0 < count <= len(own) else -1)
        stores = {index + 1: Place(own[index]) for index in taken}
        routes.recurrent.append(Route(row, tokens, start, False, stores, count))
        stores = {index + 1: Place(own[0], index) for index in taken}
        routes.convolution.append(Route(row, tokens, Place(own[0], count - 1), False, stores, count))
    return routes


def _with_checkpoints(routes: list[Route], metadata: Any, rows: list[int]) -> list[Route]:
    """A prefill may also leave its state at a block's end, on the way."""
    held = attributes(metadata).values()
    checkpoint = next((each for each in held if hasattr(each, "checkpoint_offsets")), None)
    if checkpoint is None:
        return routes
    offsets, blocks = _values(checkpoint.checkpoint_offsets), _values(need(checkpoint, "state_indices"))
    more = {
        row: {offset: Place(block)}
        for row, offset, block in zip(rows, offsets, blocks, strict=False)
        if offset and block  # the null block stands for one that the scheduler does not want
    }
    return [dataclasses.replace(each, stores=more.get(each.row, {}) | each.stores) for each in routes]


def _of_lightning(metadata: Any) -> Routes:
    """Its layer empties the state of a prefill that is as long as its sequence."""
    lengths = _lengths(metadata.query_start_loc)[metadata.num_decodes :]
    totals = _values(metadata.seq_lens)[metadata.num_decodes :]
    has_state = [total > length for total, length in zip(totals, lengths, strict=False)]
    return _of_decodes_then_prefills(metadata, lengths, has_state)


def _of_decodes_then_prefills(metadata: Any, prefill_lengths: list[int], has_state: list[bool]) -> Routes:
    decodes = list(range(metadata.num_decodes))
    prefills = list(range(len(decodes), len(decodes) + metadata.num_prefills))
    blocks = _values(metadata.state_indices_tensor_d)
    if metadata.num_accepted_tokens is not None and metadata.query_start_loc_d is not None:
        lengths, accepted = _lengths(metadata.query_start_loc_d), _values(metadata.num_accepted_tokens)
        routes = _speculative(decodes, lengths, blocks, accepted)
    else:
        plain = _decodes(decodes, [own[0] if isinstance(own, list) else own for own in blocks])
        routes = Routes(plain, plain)
    rest = _in_place(prefills, prefill_lengths, _values(metadata.state_indices_tensor_p), has_state)
    rest = _with_checkpoints(rest, metadata, prefills)
    return Routes(routes.convolution + rest, routes.recurrent + rest)


def _of_delta_rule(metadata: Any) -> Routes:
    blocks = _values(metadata.non_spec_state_indices_tensor)
    is_speculative = _values(metadata.spec_sequence_masks) if metadata.num_spec_decodes else []
    rows = [row for row, flag in enumerate(is_speculative or [False] * len(blocks)) if not flag]
    routes = _speculative(
        [row for row, flag in enumerate(is_speculative) if flag],
        _lengths(metadata.spec_query_start_loc),
        _values(metadata.spec_state_indices_tensor),
        _values(metadata.num_accepted_tokens),
    )
    if not metadata.num_prefills:
        plain = _decodes(rows[: metadata.num_decodes], blocks)
        return Routes(routes.convolution + plain, routes.recurrent + plain)

    lengths = _lengths(metadata.non_spec_query_start_loc)
    convolution = recurrent = _in_place(rows, lengths, blocks, _values(metadata.has_initial_state))
    if getattr(metadata, "prefill_state_indices", None) is not None:  # the decodes in front go their own way
        count = metadata.num_decodes
        recurrent = _decodes(rows[:count], blocks) + _in_place(
            rows[count:],
            _lengths(metadata.prefill_query_start_loc),
            _values(metadata.prefill_state_indices),
            _values(metadata.prefill_has_initial_state),
        )
    return Routes(
        routes.convolution + _with_checkpoints(convolution, metadata, rows),
        routes.recurrent + _with_checkpoints(recurrent, metadata, rows),
    )
