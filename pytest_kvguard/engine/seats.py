"""What sets an engine apart from the others of its case."""

import contextlib
import socket
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Seat:
    name: str  # for findings and logs
    gpus: dict[str, str]  # the variables that point it at its share of the case's lease
    connector: dict[str, Any] = field(default_factory=dict)  # laid over its kv_transfer_config
    replica: int = 0
    meeting_folder: Path | None = None  # which the replicas share
    case_id: str | None = None  # where the engine's own settings would give another


@contextlib.contextmanager
def reserved_port() -> Iterator[int]:
    """While this holds it and does not listen, an engine can bind it, and the system gives it to no other."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((LOOPBACK, 0))
        yield holder.getsockname()[1]


def replica_variables(replica: int, replicas: int) -> dict[str, str]:
    """Outside its server, vLLM takes data parallelism only from these."""
    return {
        "VLLM_DP_SIZE": str(replicas),
        "VLLM_DP_RANK": str(replica),
        "VLLM_DP_RANK_LOCAL": "0",  # it sees only its own GPUs
        "VLLM_DP_MASTER_IP": LOOPBACK,
        "VLLM_DP_MASTER_PORT": "1",  # nothing listens there: it names a file in the meeting folder
    }


def connector_variables(port: int) -> dict[str, str]:
    """They keep NIXL on this machine, whatever the caller's environment says."""
    return {
        "UCX_NET_DEVICES": "lo",
        "VLLM_NIXL_SIDE_CHANNEL_HOST": LOOPBACK,
        "VLLM_NIXL_SIDE_CHANNEL_PORT": str(port),
    }
