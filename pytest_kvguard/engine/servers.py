"""Finds or starts fork servers. All of a run's xdist workers share them through one folder."""

import contextlib
import hashlib
import json
import os
import socket
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil
from filelock import FileLock

from pytest_kvguard.support import installation

SYNC_CHECK = "VLLM_GPU_SYNC_CHECK"
# Libraries that keep their builds under HOME, unless these say otherwise.
_CACHE_VARIABLES = ("FLASHINFER_WORKSPACE_BASE", "TILELANG_CACHE_DIR", "TRITON_HOME", "VLLM_CACHE_ROOT")


@dataclass(frozen=True)
class ServerSpec:
    """All that is frozen at import. With nothing to preload, a child starts as a fresh process would."""

    capability: tuple[int, int] | None = None
    preload: tuple[str, ...] = ()
    environment: tuple[tuple[str, str], ...] = ()

    @property
    def name(self) -> str:
        return "server-" + hashlib.sha256(repr(self).encode()).hexdigest()[:12]


def environment() -> dict[str, str]:
    """vLLM's CI image makes any wait for the device within a step a crash, and that is no KV bug."""
    return _caches_outside_home() | {name: value for name, value in os.environ.items() if name != SYNC_CHECK}


def _caches_outside_home() -> dict[str, str]:
    """FlashInfer cannot even be imported if it has nowhere to write."""
    home = Path.home()
    usual = home / ".cache" if os.path.lexists(home / ".cache") else home
    if os.access(f"{usual}/.", os.W_OK):
        return {}
    return {name: str(installation.cache_folder().absolute() / name.lower()) for name in _CACHE_VARIABLES}


class Servers:
    """A run's fork servers, one for each ServerSpec."""

    def __init__(self, folder: Path, owner: int) -> None:
        """They exit when the process `owner` does."""
        self._folder, self._owner = folder, owner
        self._started: list[subprocess.Popen[bytes]] = []

    def log(self, spec: ServerSpec) -> Path:
        return self._folder / f"{spec.name}.log"

    def connect(self, spec: ServerSpec) -> socket.socket:
        """Returns at once. A server that is still importing answers when it is done."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(FileLock(self._folder / f"{spec.name}.lock"))
            folder = os.open(self._folder, os.O_RDONLY)
            stack.callback(os.close, folder)
            address = f"/proc/self/fd/{folder}/{spec.name}.socket"  # a socket's path may be only 107 bytes
            connection = socket.socket(socket.AF_UNIX)
            if connection.connect_ex(address):
                with socket.socket(socket.AF_UNIX) as listener:
                    Path(address).unlink(missing_ok=True)
                    listener.bind(address)
                    listener.listen(128)
                    connection.connect(address)
                    self._start(spec, listener)
            return connection

    def _start(self, spec: ServerSpec, listener: socket.socket) -> None:
        arguments = {
            "listener_fd": listener.fileno(),
            "folder": str(self._folder),
            "owner": self._owner,
            "capability": spec.capability,
            "preload": spec.preload,
        }
        with self.log(spec).open("wb") as log:
            server = subprocess.Popen(
                # -P: a vllm/ folder in the working directory must not shadow the installed one.
                [sys.executable, "-P", "-u", "-m", "pytest_kvguard.inside.server", json.dumps(arguments)],
                env=environment() | dict(spec.environment),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )
        self._started.append(server)
        (self._folder / f"{spec.name}.pid").write_text(str(server.pid))

    def stop(self, name: str | None = None) -> None:
        """Stops one server, or all."""
        for record in self._folder.glob(f"{name or 'server-*'}.pid"):
            with contextlib.suppress(psutil.Error, ValueError):
                server = psutil.Process(int(record.read_text()))
                if any(json.dumps(str(self._folder)) in argument for argument in server.cmdline()):
                    server.kill()
        if name is None:
            for started in self._started:
                started.kill()  # a full disk may have left it with no record
                started.wait()
