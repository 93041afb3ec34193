import contextlib
import time

import psutil
import pytest


@pytest.fixture(autouse=True)
def no_process_is_left(pytester):
    """Whatever a run starts inherits its working directory."""
    yield

    def survivors():
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process != psutil.Process() and process.cwd() == str(pytester.path):
                    found.append(process.cmdline())
        return found

    deadline = time.monotonic() + 10
    while survivors() and time.monotonic() < deadline:
        time.sleep(0.2)
    assert survivors() == []
