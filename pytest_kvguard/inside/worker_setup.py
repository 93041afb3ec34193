"""What any worker that kvguard starts needs, under the probe or under a user's script."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pytest_kvguard.support.patching import after, around


def prepare(worker: Any, folder: Path) -> None:
    """Before it has a device."""
    if isinstance(address := getattr(worker, "distributed_init_method", None), str):
        # torch's TCP rendezvous listens on every interface, whatever address it is given.
        # It takes the path as it stands, so an escaped space would name another file.
        worker.distributed_init_method = f"file://{folder}/rendezvous-{zlib.crc32(address.encode())}"

    def on_model(_result: Any) -> None:
        if hasattr(worker.model_runner, "_dummy_sampler_run"):
            around(worker.model_runner, "_dummy_sampler_run", _with_numbers)

    after(worker, "load_model", on_model)


def _with_numbers(sample: Callable[..., Any], hidden_states: Any) -> Any:
    """A dummy step leaves rows unwritten. In the host's memory they may hold NaN, which has no greatest."""
    is_virtual = not hidden_states.is_cuda
    return sample(hidden_states=hidden_states.nan_to_num(0.0, 0.0, 0.0) if is_virtual else hidden_states)
