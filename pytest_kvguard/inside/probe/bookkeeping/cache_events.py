"""`events-mirror-cache`. A router sends requests by what the KV events say is cached."""

import collections
from collections.abc import Callable, Iterator
from typing import Any

from pytest_kvguard.domain.steps import Lapse
from pytest_kvguard.inside.request_ids import request_name
from pytest_kvguard.support.patching import after, around

_RULE = "events-mirror-cache"
_CACHE_FOR_A_REQUEST = ("cache_full_blocks", "cache_partial_block")
_HELPERS = ("maybe_convert_block_hash", "get_block_hash")


class CacheEvents:
    def __init__(self, scheduler: Any) -> None:
        from vllm.v1.core import kv_cache_utils

        self._pool, self._hashing = scheduler.kv_cache_manager.block_pool, kv_cache_utils
        self._copies: collections.Counter[Any] = collections.Counter()  # stores less removals, by hash
        self._last_stored: set[Any] = set()  # a store may be told again, so a count can be too high
        self._lapses: list[Lapse] = []
        self._is_on = getattr(self._pool, "enable_kv_cache_events", False)
        self._is_on &= hasattr(self._pool, "kv_event_queue") and all(map(vars(kv_cache_utils).get, _HELPERS))
        if self._is_on:
            after(self._pool, "take_events", self._replay)
            for name in filter(dir(self._pool).__contains__, _CACHE_FOR_A_REQUEST):
                around(self._pool, name, self._cache)

    def begin(self) -> None:
        self._lapses = []

    def lapses(self) -> Iterator[Lapse]:
        if not self._is_on or self._pool.kv_event_queue:  # some are not yet told
            yield from self._lapses
            return
        held = {self._as_told(self._hashing.get_block_hash(key)): block for key, block in self._cached()}
        if untold := [block for told, block in held.items() if self._copies[told] < 1]:
            self._lapses.append(Lapse(_RULE, "A block is cached, and no event says so.", block=untold[0]))
        if gone := self._last_stored - held.keys():
            self._lapses.append(Lapse(_RULE, f"By the events {len(gone)} hashes are cached, that are not."))
        yield from self._lapses[:1]

    def _cached(self) -> Iterator[tuple[Any, int]]:
        further = getattr(self._pool, "cached_block_hashes_by_block", {})
        for block in self._pool.blocks:
            if block.block_hash:
                for key in (block.block_hash, *further.get(block.block_id, ())):
                    yield key, block.block_id

    def _as_told(self, block_hash: Any) -> Any:
        return self._hashing.maybe_convert_block_hash(block_hash)

    def _replay(self, events: list[Any]) -> None:
        for event in events:
            if not hasattr(event, "block_hashes"):  # all were cleared
                self._copies, self._last_stored = collections.Counter(), set()
            elif hasattr(event, "token_ids"):
                self._copies.update(event.block_hashes)
                self._last_stored.update(event.block_hashes)
            else:
                self._copies.subtract(event.block_hashes)
                self._last_stored.difference_update(event.block_hashes)

    def _cache(self, original: Callable[..., Any], request: Any, *args: Any, **kwargs: Any) -> Any:
        earlier = len(self._pool.kv_event_queue)
        result = original(request, *args, **kwargs)
        for event in self._pool.kv_event_queue[earlier:]:
            if hasattr(event, "token_ids") and not self._lapses and not self._describes(event, request):
                name = request_name(request.request_id)
                message = (
                    f"An event gives blocks of {name!r} another parent, or other tokens, than they have."
                )
                self._lapses.append(Lapse(_RULE, message, request=name))
        return result

    def _describes(self, event: Any, request: Any) -> bool:
        unit = getattr(self._pool, "hash_block_size", event.block_size)
        ends = {self._as_told(each): (index + 1) * unit for index, each in enumerate(request.block_hashes)}
        if not event.block_hashes or not ends.keys() >= set(event.block_hashes):
            return True  # older releases join several hashes for a larger block
        start = 0 if event.parent_block_hash is None else ends.get(event.parent_block_hash, -1)
        end = start + len(event.token_ids)
        edges = range(start + event.block_size, end + 1, event.block_size)
        are_at_edges = end in edges and all(ends[each] in edges for each in event.block_hashes)
        return start >= 0 and are_at_edges and list(event.token_ids) == list(request.all_token_ids[start:end])
