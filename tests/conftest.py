import json
import os
from dataclasses import dataclass
from pathlib import Path

import pytest

CACHE = Path.home() / ".cache"


@dataclass
class Ran:
    """A finished `pytest -p kvguard`."""

    result: pytest.RunResult
    folder: Path

    @property
    def status(self):
        return self.result.ret

    @property
    def text(self):
        return "\n".join(self.result.outlines + self.result.errlines)

    @property
    def report(self):
        return json.loads((self.folder / "report.json").read_text())

    @property
    def cases(self):
        return {case["id"]: case for case in self.report["cases"]}


@pytest.fixture
def kvguard(pytester, monkeypatch):
    """Runs pytest with the plugin in an empty folder."""
    # pytester moves HOME, and the models need not be made or fetched again.
    for variable, folder in (("KVGUARD_CACHE", "kvguard"), ("HF_HOME", "huggingface")):
        monkeypatch.setenv(variable, os.environ.get(variable, str(CACHE / folder)))

    def run(*arguments, report="report"):
        folder = pytester.path / (report or "")
        options = [f"--kvguard-report={folder}"] if report else []
        return Ran(pytester.runpytest_subprocess("-p", "kvguard", *options, *arguments, timeout=900), folder)

    return run


@pytest.fixture(scope="session")
def gsm8k_data():
    """The folder named by KVGUARD_TEST_GSM8K, or None for the hub's copy."""
    folder = os.environ.get("KVGUARD_TEST_GSM8K")
    return Path(folder).resolve() if folder else None
