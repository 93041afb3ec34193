"""`hash-index-intact`. A stale entry gives a wrong hit only once its block holds something else."""

from collections.abc import Callable, Iterator
from typing import Any

from pytest_kvguard.domain.steps import Lapse
from pytest_kvguard.support.patching import after, around, attributes, has

_RULE = "hash-index-intact"


def keys_by_block(pool: Any) -> Iterator[tuple[Any, int]]:
    """Each key that a block carries, with the block's id."""
    yield from ((block.block_hash, block.block_id) for block in pool.blocks if block.block_hash)
    # The record of their further keys is known by its shape, or a new name for it would look like their loss.
    for record in (each for each in attributes(pool).values() if isinstance(each, dict)):
        for block_id, keys in record.items():
            if isinstance(block_id, int) and isinstance(keys, set | list):
                yield from ((key, block_id) for key in keys if isinstance(key, bytes))


class HashIndex:
    def __init__(self, scheduler: Any) -> None:
        self._pool = scheduler.kv_cache_manager.block_pool
        self._index: Any = None
        self._inserted: set[Any] = set()  # in this run or the last, since a reset comes between them
        self._earlier: set[Any] = set()
        self._is_known = has(
            getattr(self._pool, "cached_block_hash_to_block", None), "insert", "get_one_block"
        )
        if self._is_known:
            self._follow()
            after(self._pool, "reset_prefix_cache", lambda _result: self._follow())

    def _follow(self) -> None:
        """Before vLLM 0.35, a reset makes a new index."""
        if self._index is not self._pool.cached_block_hash_to_block:
            self._index = self._pool.cached_block_hash_to_block
            around(self._index, "insert", self._insert)

    def begin(self) -> None:
        self._earlier, self._inserted = self._inserted, set()

    def lapses(self) -> Iterator[Lapse]:
        if not self._is_known:
            return
        carried = set(keys_by_block(self._pool))
        carrier_of = dict(carried)
        for key in carrier_of.keys() | self._inserted | self._earlier:
            found = self._index.get_one_block(key)
            if found is None and key in carrier_of:
                yield Lapse(
                    _RULE, "A block carries a hash by which it cannot be found.", block=carrier_of[key]
                )
                return
            if found is not None and (key, found.block_id) not in carried:
                yield Lapse(_RULE, "A hash leads to a block that does not carry it.", block=found.block_id)
                return

    def _insert(self, original: Callable[..., Any], key: Any, *args: Any, **kwargs: Any) -> Any:
        self._inserted.add(key)
        return original(key, *args, **kwargs)
