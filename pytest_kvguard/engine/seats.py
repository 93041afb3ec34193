"""What sets an engine apart from the others of its case."""

import contextlib
import socket
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Seat:
    name: str  # for findings and logs
    gpus: dict[str, str]  # the variables that point it at its share of the case's lease
    connector: dict[str, Any] = field(default_factory=dict)  # laid over its kv_transfer_config


@contextlib.contextmanager
def reserved_port() -> Iterator[int]:
    """While this holds it and does not listen, an engine can bind it, and the system gives it to no other."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((LOOPBACK, 0))
        yield holder.getsockname()[1]


def connector_variables(port: int) -> dict[str, str]:
    """They keep NIXL on this machine, whatever the caller's environment says."""
    return {
        "UCX_NET_DEVICES": "lo",
        "VLLM_NIXL_SIDE_CHANNEL_HOST": LOOPBACK,
        "VLLM_NIXL_SIDE_CHANNEL_PORT": str(port),
    }
