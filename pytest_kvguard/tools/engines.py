"""Engines for a command that runs outside pytest."""

import contextlib
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from pytest_kvguard.domain.ask import RunSettings
from pytest_kvguard.domain.engine import Engine
from pytest_kvguard.engine.choice import engine_for
from pytest_kvguard.engine.runtime import Runtime
from pytest_kvguard.matrix.case import Case

EngineMaker = Callable[[Case, RunSettings], Engine]


@contextlib.contextmanager
def maker(device: str) -> Iterator[EngineMaker]:
    runtime = Runtime(Path(tempfile.mkdtemp(prefix="kvguard-")), RunSettings(device=device))

    def make_engine(case: Case, settings: RunSettings) -> Engine:
        runtime.settings = settings
        return engine_for(case, runtime)

    try:
        yield make_engine
    finally:
        runtime.close()
        runtime.servers.stop()
        shutil.rmtree(runtime.folder, ignore_errors=True)
