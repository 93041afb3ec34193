"""The bytes that have been written for each chain. It names no slot or rank, so two engines can share it."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from pytest_kvguard.domain.dependencies import Dependencies
from pytest_kvguard.inside.ledger.operations import Ints


class TokenOrigin(NamedTuple):
    name: str  # of the request
    position: int
    token: int
    chain: int
    dependencies: Dependencies


class StateOrigin(NamedTuple):
    name: str  # of the request
    length: int
    chain: int
    last_token: int
    block: int
    step: int
    dependencies: Dependencies


@dataclass
class Book:
    """Under a connector it must last as long as the store does. Fingerprints are as (slots, heads, sides)."""

    # Each is a fingerprint XOR its chain. A chain that is computed twice may round in two ways.
    pairs: set[int] = field(default_factory=set)
    chains: set[int] = field(default_factory=set)
    origins: dict[int, TokenOrigin] = field(default_factory=dict)  # by the fingerprint of one head's key
    # By group, part and fingerprint. A convolution sees only the last few tokens, so chains may share one.
    states: dict[tuple[str, str, int | None], list[StateOrigin]] = field(default_factory=dict)
    is_whole: bool = True  # false if the store may hold what was computed with no ledger looking on

    def add(self, fingerprints: Ints, origins: list[TokenOrigin]) -> None:
        chains = np.array([origin.chain for origin in origins], dtype=np.uint64)
        self.pairs.update(_pairs(fingerprints, chains))
        self.chains.update(chains.tolist())
        for head in fingerprints[:, :, 0].T.tolist():
            self.origins.update(zip(head, origins, strict=True))

    def knows(self, fingerprints: Ints, chains: Ints) -> Ints:
        """For each slot, head and side."""
        known = [pair in self.pairs for pair in _pairs(fingerprints, chains)]
        return np.array(known, dtype=bool).reshape(fingerprints.shape)

    def origin(self, fingerprints: Ints) -> TokenOrigin | None:
        """Of one slot."""
        return self.origins.get(int(fingerprints[0, 0]))

    def merge(self, other: "Book") -> None:
        self.pairs |= other.pairs
        self.chains |= other.chains
        self.origins |= other.origins
        for content, origins in other.states.items():
            self.states.setdefault(content, []).extend(origins)


def _pairs(fingerprints: Ints, chains: Ints) -> list[int]:
    pairs: list[int] = np.bitwise_xor(fingerprints, chains[:, None, None]).ravel().tolist()
    return pairs
