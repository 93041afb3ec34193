"""A worker's part in a hand-over: it gives or takes the record of bytes, and notes a refused handshake."""

import base64
import json
import pickle
from collections.abc import Callable
from typing import Any

from pytest_kvguard.inside.probe.watcher import StepWatcher
from pytest_kvguard.support.patching import around
from pytest_kvguard.support.raised import Raised

_HANDSHAKE = "_nixl_handshake"


class HandOvers:
    def __init__(self, watcher: StepWatcher) -> None:
        self._watcher = watcher
        self._failed_handshake: Raised | None = None

    def follow_handshakes(self) -> None:
        """vLLM shakes hands on a thread, and only logs what goes wrong there."""
        from vllm.distributed import kv_transfer

        if not kv_transfer.has_kv_transfer_group():
            return
        worker = getattr(kv_transfer.get_kv_transfer_group(), "connector_worker", None)
        if hasattr(worker, _HANDSHAKE):
            around(worker, _HANDSHAKE, self._shake_hands)

    def failed_handshake(self) -> str:
        return self._failed_handshake.model_dump_json() if self._failed_handshake else ""

    def give_book(self) -> str:
        return base64.b64encode(pickle.dumps(self._watcher.book)).decode()

    def take_books(self, books_json: str) -> None:
        """Those of all the prefiller's ranks, since its heads may be dealt otherwise."""
        assert self._watcher.book is not None
        for packed in json.loads(books_json):
            self._watcher.book.merge(pickle.loads(base64.b64decode(packed)))

    def spoil_blocks(self, blocks_json: str) -> None:
        self._watcher.junk.fill_blocks(json.loads(blocks_json))

    def _shake_hands(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except Exception as error:
            self._failed_handshake = self._failed_handshake or Raised.of(error)
            raise
