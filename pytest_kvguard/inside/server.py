"""The fork server: imports once, stays single-threaded, and forks a supervised child for each client.

A client's connection is its child's lifeline. When it closes, for whatever reason, the supervisor
kills the child's whole process group.
"""

import contextlib
import ctypes
import faulthandler
import gc
import json
import os
import pkgutil
import select
import shutil
import signal
import socket
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import psutil

from pytest_kvguard.inside import debugger
from pytest_kvguard.support import logs, tracing
from pytest_kvguard.support.channel import RAISED, RESULT, Channel
from pytest_kvguard.support.patching import around
from pytest_kvguard.support.raised import Raised

if TYPE_CHECKING:  # children find these by name, so only here can mypy hold each to its protocol
    from pytest_kvguard.inside.conformance.service import Service as TrialService
    from pytest_kvguard.inside.serve_parser import ServeParser
    from pytest_kvguard.inside.service import EngineService
    from pytest_kvguard.models.reference import Reference
    from pytest_kvguard.support.services import Beat, EngineCalls, ParserCalls, ReferenceCalls, TrialCalls

    _engine: Callable[[Beat], EngineCalls] = EngineService
    _parser: Callable[[Beat], ParserCalls] = ServeParser
    _reference: Callable[[Beat], ReferenceCalls] = Reference
    _trials: Callable[[Beat], TrialCalls] = TrialService

IDLE_SECONDS = 600
_TRIM_SECONDS = 0.1
_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36


def main(listener_fd: int, folder: str, owner: int, capability: list[int] | None, preload: list[str]) -> None:
    _exit_with(psutil.Process(owner), Path(folder))
    _make_temporary_folders_in(folder)
    gc.disable()  # imports make little garbage, and collecting costs a fifth of their time
    debugger.install()
    failure = _prepare(capability, preload)
    gc.freeze()  # children then leave these pages shared
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    listener = socket.socket(fileno=listener_fd)
    while select.select([listener], [], [], IDLE_SECONDS)[0]:
        lifeline, _ = listener.accept()
        _fork(lambda: _supervise(listener, lifeline, failure))  # noqa: B023
        lifeline.close()


def _prepare(capability: list[int] | None, preload: list[str]) -> Raised | None:
    """If this fails, each child answers with the exception, and its case decides whose fault that is."""
    try:
        if capability:
            from pytest_kvguard import virtual_gpu

            tracing.start()
            virtual_gpu.install((capability[0], capability[1]))
        for name in preload:
            pkgutil.resolve_name(name)()
        tracing.save()
    except Exception as error:
        return _logged(error)
    return None


def _logged(error: Exception) -> Raised:
    with contextlib.suppress(OSError):  # a full disk
        traceback.print_exception(error)
    return Raised.of(error)


def _make_temporary_folders_in(folder: str) -> None:
    """Libraries remove theirs at exit, and these processes are killed. TMPDIR stays, for its build caches."""

    def mkdtemp(original: Callable[..., Any], suffix: Any = None, prefix: Any = None, dir: Any = None) -> Any:
        return original(suffix, prefix, dir or folder)

    around(tempfile, "mkdtemp", mkdtemp)


def _exit_with(owner: psutil.Process, folder: Path) -> None:
    """A timer rather than a thread, which could hold a lock across a fork."""

    def check(*_signal: Any) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            if owner.is_running() and owner.status() != psutil.STATUS_ZOMBIE:
                return
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)

    signal.signal(signal.SIGALRM, check)
    signal.siginterrupt(signal.SIGALRM, False)
    signal.setitimer(signal.ITIMER_REAL, 0.5, 0.5)


def _fork(work: Callable[[], None]) -> int:
    return os.fork() or _run_and_exit(work)


def _run_and_exit(work: Callable[[], None]) -> NoReturn:
    status = 1
    try:
        work()
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _supervise(listener: socket.socket, lifeline: socket.socket, failure: Raised | None) -> None:
    listener.close()
    os.setsid()
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, lambda *_signal: None)
    child_ended, wake = socket.socketpair()
    wake.setblocking(False)
    signal.set_wakeup_fd(wake.fileno())
    prctl = ctypes.CDLL(None).prctl
    prctl(_SET_CHILD_SUBREAPER, 1)
    _, descriptors, _, _ = socket.recv_fds(lifeline, 1, 2)
    if not descriptors:  # the client only wanted to know that the server is there
        return
    channel, log = descriptors

    def child() -> None:
        os.setpgid(0, 0)
        prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        lifeline.close()
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.close(log)
        _serve(Channel(socket.socket(fileno=channel)), failure)

    pid = _fork(child)
    os.close(channel)
    try:
        os.setpgid(pid, pid)
        lifeline.sendall(f"{pid}\n".encode())
        while not os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            ready = select.select([lifeline, child_ended], [], [], _TRIM_SECONDS)[0]
            if lifeline in ready:
                break
            if child_ended in ready:
                child_ended.recv(4096)
            logs.trim(log)
    finally:
        status = _kill_descendants(pid)
        logs.trim(log)
        with contextlib.suppress(OSError):
            lifeline.sendall(f"{status}\n".encode())


def _kill_descendants(pid: int) -> int:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    while strays := psutil.Process().children(recursive=True):  # those that left the group
        for stray in strays:
            with contextlib.suppress(psutil.NoSuchProcess):
                stray.kill()
        psutil.wait_procs(strays, timeout=1)
    return status


def _serve(channel: Channel, failure: Raised | None) -> None:
    """Runs the methods of one object on request."""
    service_name, environment = channel.receive()
    os.environ.update(environment)
    faulthandler.enable()
    service = None
    with contextlib.suppress(EOFError):
        while True:
            method, args, kwargs = channel.receive()
            if failure:
                channel.send((RAISED, failure))
                continue
            try:
                if service is None:
                    logs.dump_stacks_on_signal()
                    service = pkgutil.resolve_name(service_name)(channel.beat)
                reply = (RESULT, getattr(service, method)(*args, **kwargs))
            except Exception as error:
                reply = (RAISED, _logged(error))
                debugger.after_crash(error)
            tracing.save()
            channel.send(reply)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
    os._exit(0)
