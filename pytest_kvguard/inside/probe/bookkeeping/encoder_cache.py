"""`encoder-cache-balances`."""

from collections.abc import Iterator
from typing import Any

from pytest_kvguard.domain.steps import Lapse
from pytest_kvguard.support.patching import has


class EncoderCache:
    def __init__(self, scheduler: Any) -> None:
        self._cache: Any = getattr(scheduler, "encoder_cache_manager", None)

    def begin(self) -> None:
        pass

    def lapses(self) -> Iterator[Lapse]:
        cache = self._cache
        if not has(cache, "cache_size", "num_free_slots", "num_freeable_slots", "freeable"):
            return
        within_reach = cache.num_free_slots + sum(cache.freeable.values())
        if not cache.cache_size == cache.num_freeable_slots == within_reach:
            yield Lapse(
                "encoder-cache-balances",
                f"With no request left, the encoder cache can free {within_reach} of its {cache.cache_size} "
                f"slots, and counts on {cache.num_freeable_slots}.",
            )
