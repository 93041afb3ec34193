"""The parent's handle on a child process, which holds the deadline."""

import contextlib
import functools
import os
import pickle
import signal
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, cast

from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.engine import activity
from pytest_kvguard.engine.console import Console
from pytest_kvguard.engine.servers import Servers, ServerSpec
from pytest_kvguard.support import logs
from pytest_kvguard.support.channel import ALIVE, RAISED, Channel
from pytest_kvguard.support.raised import Raised
from pytest_kvguard.support.services import Calls, Service

_IMPORT_SECONDS = 600
_EXIT_SECONDS = 30
_LOOK_SECONDS = 1.0
_AFTER_FAILURE_SECONDS = 10  # vLLM waits five minutes for a pipeline stage that has raised
_DUMP_SECONDS = 1.0
_DUMP_TRIES = 4
_BUSY_TIMEOUTS = 12  # an endless loop is busy too


class ChildRaisedError(Exception):
    """A call raised an exception in the child, which is still there."""

    def __init__(self, raised: Raised) -> None:
        super().__init__(raised.text)
        self.raised = raised


class ChildLostError(Exception):
    """The child died or stopped answering, and is gone now."""

    def __init__(self, what: str, hung: bool, status: int | None = None, stacks: str = "") -> None:
        super().__init__(what)
        self.hung, self.status, self.stacks = hung, status, stacks


@dataclass(frozen=True)
class Deadline:
    """`timeout` is how long a child may go without a sign of progress, such as a beat or a compiler.

    While it is `starting`, computing, reading and logging are such signs too. Without a beat, they
    keep it alive for `longest` at most. Once a part of it `has_failed`, it is given only seconds.
    """

    timeout: float
    starting: bool = False
    longest: float | None = None
    has_failed: Callable[[], object] | None = None


class _Proxy:
    """Turns each call of a method into a message."""

    def __init__(self, send: Callable[..., Any]) -> None:
        self._send = send

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return functools.partial(self._send, method)


class Child(Generic[Calls]):
    """A process that a fork server made, and that runs one service."""

    def __init__(
        self,
        servers: Servers,
        spec: ServerSpec,
        service: Service[Calls],
        environment: dict[str, str],
        log: Path,
        console: Console | None = None,
    ) -> None:
        self.log, self._console = log, console
        self._closed = False
        logs.stacks_file(log).unlink(missing_ok=True)
        ours, theirs = socket.socketpair()
        self._channel = Channel(ours)
        with theirs, log.open("a+b") as log_file:
            descriptors = [theirs.fileno(), log_file.fileno()]
            # Twice, since a server may have been killed or gone idle just as we came.
            pid = self._fork(servers, spec, descriptors) or self._fork(servers, spec, descriptors)
        if not pid:
            self._channel.close()
            raise SetupError(f"The fork server did not start. Its log ends:\n{logs.tail(servers.log(spec))}")
        self.pid = pid
        with contextlib.suppress(OSError):  # if it is gone already, the first call says how
            self._channel.send(
                (service.name, {**environment, logs.STACKS_VARIABLE: str(logs.stacks_file(log))})
            )

    def _fork(self, servers: Servers, spec: ServerSpec, descriptors: list[int]) -> int | None:
        self._lifeline = servers.connect(spec)
        self._lifeline.settimeout(_IMPORT_SECONDS)
        self._news = self._lifeline.makefile("rb")
        try:
            socket.send_fds(self._lifeline, [b"!"], descriptors)
            return int(self._news.readline())
        except (OSError, ValueError) as error:
            if isinstance(error, TimeoutError):
                servers.stop(spec.name)
            self._news.close()
            self._lifeline.close()
            return None

    def service(self, deadline: Deadline) -> Calls:
        """Its methods run in the child, and may raise ChildRaisedError or ChildLostError."""
        return cast(Calls, _Proxy(functools.partial(self._call, deadline)))

    def _call(self, deadline: Deadline, method: str, /, *args: Any, **kwargs: Any) -> Any:
        try:
            self._channel.send((method, args, kwargs), deadline.timeout)
            kind = ALIVE
            while kind == ALIVE:
                self._await_message(deadline)
                kind, payload = self._channel.receive(deadline.timeout)
        except TimeoutError:
            raise self._hung(f"made no progress for {deadline.timeout:g} s") from None
        except (EOFError, ConnectionError, pickle.UnpicklingError):
            status = self.close()
            how = f"by {signal.Signals(-status).name}" if status and status < 0 else f"with status {status}"
            raise ChildLostError(f"was ended {how}", hung=False, status=status) from None
        if kind == RAISED:
            raise ChildRaisedError(payload)
        return payload

    def _await_message(self, deadline: Deadline) -> None:
        timeout, longest = deadline.timeout, deadline.longest or _BUSY_TIMEOUTS * deadline.timeout
        began = last_progress = time.monotonic()
        own_work = activity.Activity(self.pid, self.log) if deadline.starting else None
        listeners = [self._console.listener] if self._console else []
        while True:
            has_message = self._channel.wait(min(_LOOK_SECONDS, timeout / 4), *listeners)
            if self._console and self._console.attend():
                began = last_progress = time.monotonic()
            if has_message:
                return
            now = time.monotonic()
            is_building = activity.is_compiling() or activity.is_building_kernel(self.pid)
            if (own_work and own_work.has_advanced()) or is_building:
                last_progress = now
            is_waiting = now - last_progress >= min(_AFTER_FAILURE_SECONDS, timeout)
            if is_waiting and deadline.has_failed and deadline.has_failed():
                self.close()
                raise ChildLostError("waited for a part of it that had failed", hung=False)
            if now - last_progress >= timeout:
                raise TimeoutError
            if now - began >= longest:
                raise self._hung(f"was busy for {longest:g} s without getting anywhere")

    def _hung(self, what: str) -> ChildLostError:
        self._dump_stacks()
        self.close()
        with contextlib.suppress(OSError), self.log.open("ab") as log:
            log.write(b"\n" + logs.stacks_file(self.log).read_bytes())
        return ChildLostError(what, hung=True, stacks=logs.read_stacks(self.log))

    def _dump_stacks(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGCONT)  # a stopped process cannot answer
            in_python, in_native_code = logs.STACK_SIGNALS
            # Python leaves a signal that comes just before a blocking call unanswered until the next one.
            for _ in range(_DUMP_TRIES):
                os.killpg(self.pid, in_python)
                time.sleep(_DUMP_SECONDS / _DUMP_TRIES)
            os.killpg(self.pid, in_native_code)
            time.sleep(_DUMP_SECONDS)

    def kill(self) -> None:
        if not self._closed:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)

    def close(self) -> int | None:
        """Ends the child with all that it started, and gives its exit status."""
        if self._closed:
            return None
        self._closed = True
        try:
            self._lifeline.settimeout(_EXIT_SECONDS)
            self._lifeline.shutdown(socket.SHUT_WR)
            return int(self._news.readline())
        except (OSError, ValueError):  # the supervisor is gone too
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            return None
        finally:
            self._news.close()
            self._lifeline.close()
            self._channel.close()
