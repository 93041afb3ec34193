"""`events-mirror-cache`. A router sends requests by what the KV events say is cached."""

import collections
from collections.abc import Callable, Iterator
from typing import Any

from pytest_kvguard.domain.steps import Lapse
from pytest_kvguard.inside.probe.bookkeeping.hash_index import keys_by_block
from pytest_kvguard.inside.request_ids import request_name
from pytest_kvguard.support.patching import after, around, has

_RULE = "events-mirror-cache"
_CACHE_FOR_A_REQUEST = ("cache_full_blocks", "cache_partial_block")
Told = tuple[int | None, Any]  # a group, if events name one, and a hash


class CacheEvents:
    def __init__(self, scheduler: Any) -> None:
        from vllm.v1.core import kv_cache_utils

        pool = self._pool = scheduler.kv_cache_manager.block_pool
        self._hashing = kv_cache_utils
        self._copies: collections.Counter[Told] = collections.Counter()  # stores, less removals
        self._last_stored: set[Told] = set()  # a store may be told again, so a count can be too high
        self._hash_of: dict[str, Any] = {}  # by all else that an event says of a block
        self._lapses: list[Lapse] = []
        self._names_groups = self._were_taken = False
        self._is_on = (
            getattr(pool, "enable_kv_cache_events", False)
            and has(pool, "kv_event_queue", "take_events")
            and has(kv_cache_utils, "maybe_convert_block_hash", "get_block_hash", "get_group_id")
        )
        if self._is_on:
            after(pool, "take_events", self._replay)
            for name in _CACHE_FOR_A_REQUEST:
                if hasattr(pool, name):
                    around(pool, name, self._cache)

    def begin(self) -> None:
        self._lapses, self._were_taken, self._hash_of = [], False, {}

    def lapses(self) -> Iterator[Lapse]:
        if self._lapses or not self._is_on:
            yield from self._lapses
        elif self._pool.kv_event_queue and not self._were_taken:
            yield Lapse(_RULE, "The pool makes events, and nothing takes them.")
        else:
            self._pool.take_events()  # those since the last step
            yield from self._lapses or self._differences()

    def _differences(self) -> Iterator[Lapse]:
        held = dict(self._cached())
        if untold := [block for told, block in held.items() if self._copies[told] < 1]:
            yield Lapse(_RULE, "A block is cached, and no event says so.", block=untold[0])
        elif gone := self._last_stored - held.keys():
            yield Lapse(_RULE, f"By the events {len(gone)} hashes are cached, that are not.")

    def _cached(self) -> Iterator[tuple[Told, int]]:
        for key, block_id in keys_by_block(self._pool):
            group = self._hashing.get_group_id(key) if self._names_groups else None
            yield (group, self._as_told(self._hashing.get_block_hash(key))), block_id

    def _as_told(self, block_hash: Any) -> Any:
        return self._hashing.maybe_convert_block_hash(block_hash)

    def _replay(self, events: list[Any]) -> None:
        self._were_taken = True
        for event in events:
            group = getattr(event, "group_idx", None)
            told = [(group, each) for each in getattr(event, "block_hashes", ())]
            match type(event).__name__:
                case "BlockStored":
                    self._names_groups = group is not None
                    self._copies.update(told)
                    self._last_stored.update(told)
                    self._check_hashes_follow(event)
                case "BlockRemoved":
                    self._copies.subtract(told)
                    self._last_stored.difference_update(told)
                case "AllBlocksCleared":
                    self._copies, self._last_stored = collections.Counter(), set()
                    self._hash_of = {}

    def _check_hashes_follow(self, event: Any) -> None:
        """A router works out each hash for itself, from the block's parent, tokens and extra keys."""
        hashes, size = event.block_hashes, event.block_size
        if not has(event, "extra_keys", "lora_name") or len(event.token_ids) != len(hashes) * size:
            return  # an older release's, or one with gaps
        extra_keys = dict(enumerate(event.extra_keys or ()))
        ahead = dict(enumerate(getattr(event, "lookahead_token_ids", None) or ()))
        for index, own in enumerate(hashes):
            parent = hashes[index - 1] if index else event.parent_block_hash
            tokens = list(event.token_ids[index * size : (index + 1) * size])
            said = repr((parent, tokens, event.lora_name, extra_keys.get(index), ahead.get(index)))
            if self._hash_of.setdefault(said, own) != own and not self._lapses:
                message = "Events give two hashes to blocks with the same parent, tokens and extra keys."
                self._lapses.append(Lapse(_RULE, message))

    def _cache(self, original: Callable[..., Any], request: Any, *args: Any, **kwargs: Any) -> Any:
        earlier = len(self._pool.kv_event_queue)
        result = original(request, *args, **kwargs)
        for event in self._pool.kv_event_queue[earlier:]:
            if type(event).__name__ != "BlockStored" or self._lapses:
                continue
            if wrong := self._misdescribed(event, request):
                name = request_name(request.request_id)
                message = f"An event gives blocks of {name!r} {wrong} than they have."
                self._lapses.append(Lapse(_RULE, message, request=name))
        return result

    def _misdescribed(self, event: Any, request: Any) -> str | None:
        unit = getattr(self._pool, "hash_block_size", event.block_size)
        ends = {self._as_told(each): (index + 1) * unit for index, each in enumerate(request.block_hashes)}
        if not event.block_hashes or not ends.keys() >= set(event.block_hashes):
            return None  # older releases join several hashes for a larger block
        start = 0 if event.parent_block_hash is None else ends.get(event.parent_block_hash, -1)
        end = start + len(event.token_ids)
        edges = range(start + event.block_size, end + 1, event.block_size)
        are_at_edges = end in edges and all(ends[each] in edges for each in event.block_hashes)
        if start < 0 or not are_at_edges or list(event.token_ids) != list(request.all_token_ids[start:end]):
            return "another parent, or other tokens,"
        spans = [range(ends[each] - event.block_size, ends[each]) for each in event.block_hashes]
        return None if _has_due_keys(event, request, spans) else "other extra keys"


def _has_due_keys(event: Any, request: Any, spans: list[range]) -> bool:
    """One entry for each block, which names each image in it, and for the first block the salt."""
    if not hasattr(event, "extra_keys"):
        return True
    entries = event.extra_keys or [None] * len(spans)
    if len(entries) != len(spans):
        return False
    for span, entry in zip(spans, entries, strict=True):
        due = [request.cache_salt] if request.cache_salt and not span.start else []
        for image in request.mm_features or ():
            place = image.mm_position
            if place.offset < span.stop and span.start < place.offset + place.length:
                due.append(image.identifier)
        if not all(repr(each) in repr(entry) for each in due):
            return False
    return True
