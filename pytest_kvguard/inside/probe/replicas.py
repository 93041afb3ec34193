"""What the probe does in a data-parallel replica."""

import importlib
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

from pytest_kvguard.inside.probe.watcher import StepWatcher
from pytest_kvguard.support.patching import around


def meet_in(folder: Path) -> None:
    """torch's TCP store listens on every interface. A file for each port takes its place."""
    from torch._C._distributed_c10d import FileStore

    def create(
        _original: Any, _host: str, port: int, _rank: int, size: int, timeout: timedelta, *_: Any, **__: Any
    ) -> Any:
        store = FileStore(str(folder / f"port-{port}"), size)
        store.set_timeout(timeout)
        return store

    around(importlib.import_module("torch.distributed.rendezvous"), "_create_c10d_store", create)


class IdleSteps:
    """Puts under the ledger the dummy steps that a replica runs while another has requests."""

    def __init__(self, watcher: StepWatcher) -> None:
        self._watcher = watcher
        self._is_watching = self._has_run = False

    def follow(self) -> None:
        around(self._watcher.worker, "execute_dummy_batch", self._execute)

    def _execute(self, original: Callable[[], None]) -> None:
        if self._is_watching:  # the watcher's own call
            self._has_run = True
            original()
            return
        self._is_watching, self._has_run = True, False
        try:
            self._watcher.dummy_step()
        finally:
            self._is_watching = False
        if not self._has_run:  # it has no ledger in this run, and the other replica still waits
            original()
