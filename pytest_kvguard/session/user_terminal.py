"""pytest's terminal, as an engine's console needs it."""

import contextlib
import sys
import warnings
from typing import Any

import pytest

_QUIT = ("q", "quit", "exit")


class UserTerminal:
    def __init__(self, config: pytest.Config) -> None:
        self.shows_output = config.getoption("capture", None) in ("no", "tee-sys")
        self._capture: Any = config.pluginmanager.getplugin("capturemanager")
        self._is_worker = hasattr(config, "workerinput")

    def show(self, text: str) -> None:
        print(text, end="", file=sys.stderr, flush=True)  # a worker's stdout is its channel

    def ask(self, prompt: str) -> str:
        line = "" if self._is_worker else self._read(prompt)
        if not line:
            warning = "An engine stopped in the debugger, and went on: that takes a terminal, and no -n."
            warnings.warn(pytest.PytestWarning(warning), stacklevel=1)
        if line.strip() in _QUIT:
            pytest.exit("The debugger was quit.")
        return line

    def _read(self, prompt: str) -> str:
        with contextlib.ExitStack() as stack:
            if self._capture:
                self._capture.suspend(in_=True)
                stack.callback(self._capture.resume)
            print(prompt, end="", flush=True)
            return sys.stdin.readline()
