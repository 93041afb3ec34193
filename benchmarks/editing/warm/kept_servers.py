"""A pytest plugin whose fork servers outlive the run, and last as long as the benchmark that started it."""

import os
from pathlib import Path

from pytest_kvguard.engine import runtime
from pytest_kvguard.engine.servers import Servers


class _Kept(Servers):
    def __init__(self, _folder: Path, _owner: int) -> None:
        super().__init__(Path(os.environ["KEPT_SERVERS"]), os.getppid())

    def stop(self, name: str | None = None) -> None:
        if name:
            super().stop(name)


def pytest_configure() -> None:
    vars(runtime)["Servers"] = _Kept
