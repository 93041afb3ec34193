"""Joins an engine to the user's terminal: its output as it comes, and its debugger's prompts."""

import contextlib
import select
import socket
import threading
from pathlib import Path
from typing import Protocol

from pytest_kvguard.support import logs

_AT_THE_PROMPT = threading.Lock()  # a case may have two engines, and one then waits for the other


class Terminal(Protocol):
    shows_output: bool

    def show(self, text: str) -> None: ...

    def ask(self, prompt: str) -> str:
        """A line, or nothing if nobody is there."""


class Console:
    def __init__(self, address: Path, log: Path, terminal: Terminal | None) -> None:
        self.address, self._log, self._terminal = address, log, terminal
        self._shown = 0  # bytes of the log
        self.listener = socket.socket(socket.AF_UNIX)
        self.listener.bind(str(address))
        self.listener.listen()

    def attend(self) -> bool:
        """Gives whether the user has held things up, which is then no stall."""
        self._show_output()
        if not select.select([self.listener], [], [], 0)[0]:
            return _AT_THE_PROMPT.locked()
        with _AT_THE_PROMPT, self.listener.accept()[0] as connection, connection.makefile("rb") as incoming:
            prompt = logs.printable(incoming.read().decode(errors="replace"))
            line = self._terminal.ask(prompt) if self._terminal else ""
            with contextlib.suppress(OSError):  # the next wait says how the engine ended
                connection.sendall(line.encode(errors="replace"))
        return True

    def close(self) -> None:
        self._show_output()
        self.listener.close()

    def _show_output(self) -> None:
        if not self._terminal or not self._terminal.shows_output:
            return
        with contextlib.suppress(FileNotFoundError), self._log.open("rb") as log:
            start = min(self._shown, self._log.stat().st_size)  # its middle may have been cut out
            log.seek(start)
            lines, newline, _ = log.read().rpartition(b"\n")
            self._shown = start + len(lines + newline)
            for line in lines.decode(errors="replace").splitlines():
                self._terminal.show(f"{logs.printable(line)}\n")
