"""What is done to an idle engine: it is drained, reset, put to sleep, or given other weights."""

import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pytest_kvguard.domain.spec import NIXL_CONNECTORS
from pytest_kvguard.inside.client import Client
from pytest_kvguard.inside.core import Core
from pytest_kvguard.inside.lockstep import Lockstep
from pytest_kvguard.inside.workers import Workers

PATIENCE_SECONDS = 20  # for transfers, which take time and not steps
POLL_SECONDS = 0.002
_RESET_SECONDS = 5


class NotDrainedError(RuntimeError):
    """Blocks are still held although no request is running."""


class Upkeep:
    def __init__(
        self,
        llm: Any,
        core: Core,
        workers: Workers,
        client: Client,
        beat: Callable[[], None],
        store: Path | None,
        lockstep: Lockstep,
    ) -> None:
        """`store` is a connector's folder, if it is kvguard's own."""
        self._engine, self._core, self._workers, self._beat = llm.llm_engine, core, workers, beat
        self._client, self._store, self._lockstep = client, store, lockstep
        connector = self._engine.vllm_config.kv_transfer_config
        self.has_connector = connector is not None
        self._has_store = self.has_connector and connector.kv_connector not in NIXL_CONNECTORS
        self._pool_blocks: int | None = None
        self._weights = 0

    @property
    def is_store_kept(self) -> bool:
        """Whether a reset leaves a connector's store as it is."""
        return self._has_store and not self._store and not self._core.can_empty_store()

    def limit_pool(self, blocks: int | None) -> None:
        if blocks != self._pool_blocks:
            self._core.hold_blocks_back(blocks)
            self._pool_blocks = blocks

    def drain(self, seconds: float = PATIENCE_SECONDS) -> None:
        """A step in flight, or a transfer, may still hold the blocks of a request that has ended."""
        deadline = time.monotonic() + seconds
        while self._core.has_work() and time.monotonic() < deadline:
            self._let_it_work()
        self._lockstep.wait_for_others()

    def reset(self) -> None:
        self.limit_pool(None)  # vLLM refuses while any block is held
        deadline = time.monotonic() + _RESET_SECONDS
        while not self._engine.reset_prefix_cache(reset_connector=self.has_connector):
            if time.monotonic() > deadline:
                raise NotDrainedError(
                    "The prefix cache cannot be reset: blocks are still held, with no request running."
                )
            self._let_it_work()
        if self._client.has_sent_images:  # or a cold prefill would be given the embeddings that it checks
            self._engine.reset_encoder_cache()
            self._engine.reset_mm_cache()
        self._lockstep.wait_for_others()
        if self._store:
            shutil.rmtree(self._store, ignore_errors=True)
            self._store.mkdir()

    def sleep(self, level: int) -> None:
        """The second level discards the weights too, so they are loaded again."""
        self.limit_pool(None)
        self._engine.sleep(level=level)
        self._beat()
        if level == 1:
            self._engine.wake_up()
            return
        self._engine.wake_up(["weights"])
        self._workers.reload(self._weights)
        self._engine.wake_up(["kv_cache"])

    def reload(self, weights: int) -> None:
        """vLLM leaves the reset to whoever reloads."""
        self._workers.reload(weights)
        self._weights = weights
        self._beat()
        self.reset()

    def use_weights(self, weights: int) -> None:
        if weights != self._weights:
            self.reload(weights)

    def _let_it_work(self) -> None:
        self._beat()
        if self._core.is_shared:
            self._engine.step()
        if self.has_connector or not self._core.is_shared:
            time.sleep(POLL_SECONDS)
