"""pdb in an engine's processes. They have no terminal, so it borrows pytest's, through a socket."""

import functools
import io
import os
import pdb
import socket
import sys
from collections.abc import Sequence
from typing import Any

from pytest_kvguard.domain.errors import NotRunError, SetupError
from pytest_kvguard.domain.findings import Finding
from pytest_kvguard.support import logs

_causes_shown: set[str] = set()
_AFTER_A_CRASH = "crash"


class _Console(io.StringIO):
    """Each prompt is one connection: what has been printed goes out, and a line comes back."""

    is_attended = True

    def readline(self, _size: int | None = -1, /) -> str:  # type: ignore[override]
        printed = self.getvalue()
        self.seek(self.truncate(0))
        with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as answer:
            connection.connect(os.environ[logs.CONSOLE_VARIABLE])
            connection.sendall(printed.encode(errors="backslashreplace"))
            connection.shutdown(socket.SHUT_WR)
            line = answer.read().decode()
        self.is_attended = bool(line)
        return line or "continue\n"


class _Debugger(pdb.Pdb):
    def canonic(self, filename: str) -> str:
        """A checkout is imported through links, and its user knows its own paths."""
        name = super().canonic(filename)
        return name if name.startswith("<") else _real_path(name)


_real_path = functools.cache(os.path.realpath)


@functools.cache
def _console() -> _Console:
    return _Console()


def _debugger(why: str) -> pdb.Pdb | None:
    """None if nobody could answer it."""
    console = _console()
    if logs.CONSOLE_VARIABLE not in os.environ or not console.is_attended:
        return None
    console.write(f"\nStopped in the engine's process {os.getpid()}. {why}\n")
    return _Debugger(stdin=console, stdout=console, nosigint=True)


def install() -> None:
    def at_breakpoint(*_args: Any, **_kwargs: Any) -> None:
        if debugger := _debugger("It has reached a breakpoint."):
            debugger.set_trace(sys._getframe(1))

    if os.environ.get("PYTHONBREAKPOINT") != "0":
        sys.breakpointhook = vars(pdb)["set_trace"] = at_breakpoint


def is_wanted() -> bool:
    return logs.PDB_VARIABLE in os.environ


def at_findings(findings: Sequence[Finding], worker: Any, scheduler_output: Any) -> None:
    """Once for each cause, with the step just run."""
    if not is_wanted():
        return
    if new := [finding for finding in findings if finding.cause not in _causes_shown]:
        _causes_shown.update(finding.cause for finding in new)
        in_worker("\n".join(map(str, new)), worker, worker.model_runner, scheduler_output)


def in_worker(why: str, worker: Any, runner: Any, scheduler_output: Any = None) -> None:
    if debugger := _debugger(f"It has `worker`, `runner` and `scheduler_output`.\n{why}"):
        debugger.set_trace()
    return  # pdb stops here, among those names


def in_scheduler(why: str, scheduler: Any, scheduler_output: Any) -> None:
    if debugger := _debugger(f"The workload is run again. It has `scheduler` and `scheduler_output`.\n{why}"):
        debugger.set_trace()
    return  # pdb stops here, among those names


def after_crash(error: BaseException) -> None:
    """Where it was raised. The same error then passes through other hooks."""
    if not is_wanted() or isinstance(error, SetupError | NotRunError) or _AFTER_A_CRASH in _causes_shown:
        return
    _causes_shown.add(_AFTER_A_CRASH)
    if debugger := _debugger(f"It has raised {type(error).__name__}: {error}"):
        debugger.reset()
        debugger.interaction(None, error.__traceback__)
