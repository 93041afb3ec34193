"""Audits the scheduler's own records. A wrong one does harm only under a load that no workload may bring.

Each auditor is a net below the ledger, and passes over a vLLM that keeps its records in another way.
"""

from collections.abc import Iterator
from typing import Any, Protocol

from pytest_kvguard.domain.steps import Lapse
from pytest_kvguard.inside.probe.bookkeeping import (
    allocations,
    cache_events,
    encoder_cache,
    free_queue,
    hash_index,
    leftovers,
    publishing,
    stale_states,
    steps_in_flight,
)


class Auditor(Protocol):
    def begin(self) -> None: ...

    def lapses(self) -> Iterator[Lapse]:
        """Of the run, once it has drained."""


def attach(scheduler: Any) -> list[Auditor]:
    return [
        allocations.Allocations(scheduler),
        free_queue.FreeQueue(scheduler),
        hash_index.HashIndex(scheduler),
        encoder_cache.EncoderCache(scheduler),
        leftovers.Leftovers(scheduler),
        cache_events.CacheEvents(scheduler),
        publishing.Publishing(scheduler),
        steps_in_flight.StepsInFlight(scheduler),
        stale_states.StaleStates(scheduler),
    ]
