"""Fingerprints the states of a group's layers, just before a forward pass and just after it."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pytest_kvguard.inside.ledger.operations import AttentionGroup, Part, Pass, StateUse, StoredState
from pytest_kvguard.inside.probe import cache_views, state_rows
from pytest_kvguard.inside.probe.host_copies import host_copy, unseen
from pytest_kvguard.inside.probe.state_rows import Place, Route

_AS_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


@dataclass(frozen=True)
class Views:
    """One part of the state, in each of a group's layers."""

    part: Part
    tensors: list[Tensor]  # a convolution's are (blocks, tokens, channels)
    drafts: int

    def fingerprints(self, places: set[Place], num_blocks: int) -> dict[Place, int]:
        """Each covers all the layers. A place outside the pool has none."""
        inside = [
            place for place in places if 0 < place.block < num_blocks and 0 <= place.offset <= self.drafts
        ]
        if not inside:
            return {}
        with unseen():
            sums = [
                _weighted_sums(torch.stack([self._at(each, place) for place in inside]))
                for each in self.tensors
            ]
            by_layer = host_copy(torch.stack(sums))
        return {place: hash(tuple(column)) for place, column in zip(inside, by_layer.T.tolist(), strict=True)}

    def _at(self, tensor: Tensor, place: Place) -> Tensor:
        state = tensor[place.block]
        if self.part == "recurrent":
            return state
        return state[place.offset : place.offset + len(state) - self.drafts]


def _weighted_sums(states: Tensor) -> Tensor:
    bits = states.flatten(1).view(_AS_INTEGERS[states.itemsize])
    return (bits * _odd_weights(bits.shape[1], states.device)).sum(1)


@functools.cache
def _odd_weights(count: int, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    weights = torch.randint(1 << 30, (count,), generator=generator, dtype=torch.int32, device="cpu")
    return (2 * weights + 1).to(device)


def views(layers: list[Any], drafts: int) -> list[Views] | None:
    """None unless each layer keeps convolutions and then at most one recurrent state."""
    convolutions, recurrent = [], []
    for layer in layers:
        parts = cache_views.states_of(layer)
        if len(parts) > 1 or parts[0].dim() > 3:
            recurrent.append(parts.pop())
        if any(part.dim() != 3 for part in parts):
            return None
        convolutions += [part if part.shape[1] < part.shape[2] else part.transpose(1, 2) for part in parts]
    found = [Views("convolution", convolutions, drafts), Views("recurrent", recurrent, drafts)]
    return [each for each in found if each.tensors]


class StatePass:
    """Make it once the runner has moved states into place, and before any layer runs."""

    def __init__(self, group: AttentionGroup, parts: list[Views], routes: state_rows.Routes) -> None:
        self._group = group
        self._parts = []
        for part in parts:
            own: list[Route] = getattr(routes, part.part)
            places = {route.start for route in own} | _stores(own)
            self._parts.append((part, own, part.fingerprints(places, group.num_blocks)))

    def uses(self, in_pass: Pass) -> list[StateUse]:
        """Call it once the layers have run, and before the runner moves states again."""
        uses = []
        for part, routes, before in self._parts:
            after = part.fingerprints(_stores(routes), self._group.num_blocks)
            for route in routes:
                stored = [
                    StoredState(place.block, tokens, before.get(place), after.get(place))
                    for tokens, place in route.stores.items()
                ]
                use = StateUse(
                    self._group,
                    in_pass,
                    part=part.part,
                    row=route.row,
                    tokens=route.tokens,
                    block=route.start.block,
                    starts_afresh=route.starts_afresh,
                    found=before.get(route.start),
                    accepted=route.accepted,
                    stored=tuple(stored),
                )
                uses.append(use)
        return uses


def _stores(routes: list[Route]) -> set[Place]:
    return {place for route in routes for place in route.stores.values()}
