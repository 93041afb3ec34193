"""`allocation-within-estimate`. A request is let in on an estimate. In a full pool, one too low crashes."""

from collections.abc import Callable, Iterator
from typing import Any

from pytest_kvguard.domain.steps import Lapse
from pytest_kvguard.inside.request_ids import request_name
from pytest_kvguard.support.patching import after, around

_ESTIMATE = "get_num_blocks_to_allocate"


class Allocations:
    def __init__(self, scheduler: Any) -> None:
        manager = scheduler.kv_cache_manager
        self._count_free = manager.block_pool.get_num_free_blocks
        self._latest: tuple[int, int] | None = None  # estimate, and the blocks that were free then
        self._lapses: list[Lapse] = []
        if hasattr(manager, "allocate_slots") and hasattr(manager.coordinator, _ESTIMATE):
            after(manager.coordinator, _ESTIMATE, self._note_estimate)
            around(manager, "allocate_slots", self._allocate)

    def begin(self) -> None:
        self._lapses = []

    def lapses(self) -> Iterator[Lapse]:
        yield from self._lapses

    def _note_estimate(self, blocks: Any) -> None:
        self._latest = (blocks, self._count_free()) if isinstance(blocks, int) else None

    def _allocate(self, original: Callable[..., Any], request: Any, *args: Any, **kwargs: Any) -> Any:
        self._latest = None
        blocks = original(request, *args, **kwargs)
        if blocks is not None:
            self._compare(request_name(request.request_id))
        return blocks

    def _compare(self, name: str) -> None:
        if self._latest is None or self._lapses:
            return
        estimate, free = self._latest
        if (taken := free - self._count_free()) > estimate:
            message = f"Request {name!r} took {taken} free blocks, where {_ESTIMATE} had said {estimate}."
            self._lapses.append(Lapse("allocation-within-estimate", message, request=name))
