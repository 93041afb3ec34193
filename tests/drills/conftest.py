import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture
def command(pytester, kvguard):
    """Runs `kvguard` in the test's folder."""

    def run(*arguments, folder=pytester.path):
        words = [sys.executable, "-P", "-m", "pytest_kvguard", *map(str, arguments)]
        return subprocess.run(words, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    return run


@pytest.fixture
def vllm_source():
    return Path(os.environ["KVGUARD_TEST_VLLM_SOURCE"])
