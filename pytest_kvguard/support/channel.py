"""Messages between pytest and a child, over a private socket pair."""

import multiprocessing.connection
import pickle
import socket
import time
from typing import Any

RESULT, RAISED, ALIVE = "result", "raised", "alive"


class Channel:
    """One end. Messages are pickled, since both ends are kvguard's."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._incoming = connection.makefile("rb")
        self._last_beat = 0.0

    def send(self, message: Any, timeout: float | None = None) -> None:
        self._connection.settimeout(timeout)
        self._connection.sendall(pickle.dumps(message))

    def receive(self, timeout: float | None = None) -> Any:
        self._connection.settimeout(timeout)
        return pickle.load(self._incoming)

    def wait(self, seconds: float, *others: socket.socket) -> bool:
        """Whether a message, or the end of the channel, came within that time. `others` may cut it short."""
        self._connection.setblocking(False)
        if self._incoming.peek(1):
            return True
        return self._connection in multiprocessing.connection.wait([self._connection, *others], seconds)

    def beat(self) -> None:
        """Tells the parent that work is moving, which restarts its deadline."""
        if time.monotonic() - self._last_beat > 0.2:
            self._last_beat = time.monotonic()
            self.send((ALIVE, None))

    def close(self) -> None:
        self._incoming.close()
        self._connection.close()
