import contextlib
import json
import os
import shutil
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import psutil
import pytest
from machines import fake_driver, machine  # noqa: F401

from pytest_kvguard.engine.fake import FakeEngine
from pytest_kvguard.session.engines import ENGINE_MAKER

CACHE = Path.home() / ".cache"


def pytest_collection_modifyitems(items):
    """A slow test that starts last would leave the other workers idle."""
    items.sort(key=lambda item: item.get_closest_marker("slow") is None)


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
        return Ran(pytester.runpytest_subprocess("-p", "kvguard", *options, *arguments, timeout=1800), folder)

    return run


@pytest.fixture
def in_engines(request, monkeypatch):
    """Has each virtual engine call `register` of the named module, which lies beside the test."""

    def call(module):
        monkeypatch.setenv("PYTHONPATH", str(request.path.parent), prepend=os.pathsep)
        monkeypatch.setenv("KVGUARD_KERNELS", f"{module}:register")

    return call


@pytest.fixture
def faked(pytester, kvguard):
    """Runs pytest with the plugin in this process, on engines of the given subclass of FakeEngine."""

    def run(*arguments, engine=FakeEngine, report="report", plugins=()):
        class Plugin:
            def pytest_configure(self, config):
                config.stash[ENGINE_MAKER] = engine

        folder = pytester.path / (report or "")
        options = [f"--kvguard-report={folder}"] if report else []
        # pytester forgets the modules that a run imports, and numpy cannot be imported twice.
        with mock.patch("_pytest.pytester.SysModulesSnapshot.restore"):
            result = pytester.runpytest_inprocess(
                "-p", "kvguard", "--import-mode=importlib", *options, *arguments, plugins=[Plugin(), *plugins]
            )
        for name, module in list(sys.modules.items()):
            if str(vars(module).get("__file__")).startswith(str(pytester.path)):
                del sys.modules[name]
        return Ran(result, folder)

    return run


@pytest.fixture
def page():
    """Of a real browser. A script's error fails the test."""
    from playwright.sync_api import sync_playwright

    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not browser:
        pytest.skip("no Chromium on PATH")
    with sync_playwright() as playwright:
        opened, mistakes = playwright.chromium.launch(executable_path=browser).new_page(), []
        opened.on("pageerror", lambda error: mistakes.append(error))
        yield opened
    assert mistakes == []


@pytest.fixture(scope="session")
def gsm8k_data(tmp_path_factory):
    """The real data if KVGUARD_TEST_GSM8K names its folder, and otherwise sums made up in its format."""
    if real := os.environ.get("KVGUARD_TEST_GSM8K"):
        return Path(real).resolve()
    folder = tmp_path_factory.mktemp("sums")
    for split, thing in (("train", "plums"), ("test", "pears")):
        rows = [
            {
                "question": f"A crate holds {first} {thing}, and {more} are added. How many are there?",
                "answer": f"It holds {first} + {more} = {first + more} {thing}.\n#### {first + more}",
            }
            for first in range(2, 14)
            for more in range(5, 15)
        ]
        (folder / f"{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder


@pytest.fixture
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
