"""A child's log and stack dumps: kept small, and made safe to show."""

import contextlib
import faulthandler
import os
import re
import signal
import threading
from pathlib import Path

STACKS_VARIABLE = "KVGUARD_STACKS"
CONSOLE_VARIABLE = "KVGUARD_CONSOLE"  # the socket through which a debugger reaches the terminal
PDB_VARIABLE = "KVGUARD_PDB"
STACK_SIGNALS = (signal.SIGURG, signal.SIGUSR1)  # the first ends no process that lacks its handler
HEAD_BYTES = END_BYTES = 1 << 20
LIMIT_BYTES = 4 << 20
_CUT = b"\n[kvguard cut the middle out of this log]\n"
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_THREADS_SHOWN, _FRAMES_SHOWN = 16, 25


def printable(text: str) -> str:
    """Drops colours, and spells out whatever else a terminal would act on."""
    return _CONTROLS.sub(lambda control: ascii(control[0])[1:-1], _COLOURS.sub("", text))


def tail(log: Path, lines: int = 25) -> str:
    with contextlib.suppress(OSError), log.open("rb") as file:
        file.seek(max(log.stat().st_size - 65536, 0))
        last = file.read(65536).decode(errors="replace").splitlines()[-lines:]
        return "\n".join(printable(line)[:400] for line in last)
    return ""


def trim(log: int) -> None:
    """Keeps the head and the end of a log that is over the limit. All its writers must be appending."""
    with contextlib.suppress(OSError):  # a full disk
        if os.fstat(log).st_size > LIMIT_BYTES:
            os.utime(log)  # waits for a write that is under way, whose end the cut would otherwise take
            end = os.pread(log, END_BYTES, os.fstat(log).st_size - END_BYTES)
            os.ftruncate(log, HEAD_BYTES)
            os.write(log, _CUT + end)


def stacks_file(log: Path) -> Path:
    """Apart from the log, where an engine's own output could bury them."""
    return log.with_suffix(".stacks")


def dump_stacks_on_signal() -> None:
    """The first of `STACK_SIGNALS` that this process, or a fork of it, can answer makes it write its stacks.

    Python's handler holds the GIL, so no other thread moves meanwhile. faulthandler's also runs in a process
    that is stuck in native code, but crashes on a frame that another thread is just building.
    """
    path = os.environ.get(STACKS_VARIABLE)
    if not path:
        return
    file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    in_python, in_native_code = STACK_SIGNALS

    def dump(*_: object) -> None:
        faulthandler.unregister(in_native_code)
        for number in STACK_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        faulthandler.dump_traceback(file)

    if threading.current_thread() is threading.main_thread():
        signal.signal(in_python, dump)
    faulthandler.register(in_native_code, file)


def read_stacks(log: Path) -> str:
    """The innermost frames of each thread. A process's main thread comes last, so the last are kept."""
    try:
        dump = stacks_file(log).read_text(errors="replace")
    except OSError:
        return ""
    threads = [thread.strip().splitlines() for thread in re.split(r"(?m)^(?=Thread |Current thread )", dump)]
    shown = ["\n".join(thread[: 1 + _FRAMES_SHOWN]) for thread in threads if thread]
    return printable("\n".join(shown[-_THREADS_SHOWN:]))
