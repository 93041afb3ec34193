"""`free-queue-intact`."""

from collections.abc import Iterator
from typing import Any

from pytest_kvguard.domain.steps import Lapse
from pytest_kvguard.support.patching import after, attributes, has

_WALKED_AT_EACH_STEP = 8  # links. Blocks leave at the head, and a later step may mend a link by chance


class FreeQueue:
    def __init__(self, scheduler: Any) -> None:
        self._pool = scheduler.kv_cache_manager.block_pool
        self._first: Lapse | None = None
        self._queue: Any = getattr(self._pool, "free_block_queue", None)
        head = getattr(self._queue, "fake_free_list_head", None)
        self._is_linked = has(head, "next_free_block", "prev_free_block") and has(
            self._queue, "num_free_blocks"
        )
        after(scheduler, "schedule", lambda _output: self._walk(_WALKED_AT_EACH_STEP))

    def begin(self) -> None:
        self._first = None

    def lapses(self) -> Iterator[Lapse]:
        self._walk(len(self._pool.blocks) + 1)
        if self._first:
            yield self._first

    def _walk(self, links: int) -> None:
        if not self._is_linked or self._first:
            return
        for name, marked in attributes(self._queue).items():  # such as where its cached blocks begin
            if (
                has(marked, "block_id", "next_free_block")
                and marked.block_id >= 0
                and not marked.next_free_block
            ):
                self._report(f"keeps a place in {name}, at a block that has left it", marked)
                return
        block, counted = self._queue.fake_free_list_head, self._queue.num_free_blocks
        for listed in range(links):
            following = block.next_free_block
            if following is None or following.prev_free_block is not block:
                self._report("has links that disagree", following)
            elif following.ref_cnt:
                self._report("holds a block that is in use", following)
            elif following.next_free_block is None and listed != counted:  # which is its tail
                self._report(f"links {listed} blocks, and counts {counted}")
            if self._first or following.next_free_block is None:
                return
            block = following

    def _report(self, what: str, block: Any = None) -> None:
        block_id = block.block_id if block and block.block_id >= 0 else None
        self._first = Lapse("free-queue-intact", f"The queue of free blocks {what}.", block=block_id)
