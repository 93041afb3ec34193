"""What any worker that kvguard starts needs, under the probe or under a user's script."""

import functools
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
        runner = worker.model_runner
        if hasattr(runner, "_dummy_sampler_run"):
            around(runner, "_dummy_sampler_run", _with_numbers)
        if hasattr(runner, "sample"):
            around(runner, "sample", functools.partial(_sample, runner))

    after(worker, "load_model", on_model)


def _sample(runner: Any, sample: Callable[..., Any], hidden_states: Any, *args: Any, **kwargs: Any) -> Any:
    """A warm-up may run in the null block, whose rows a state layer leaves out."""
    if getattr(getattr(runner, "block_tables", None), "redirect_writes_to_null_block", False):
        hidden_states = _numbers(hidden_states)
    return sample(hidden_states, *args, **kwargs)


def _with_numbers(sample: Callable[..., Any], hidden_states: Any) -> Any:
    return sample(hidden_states=_numbers(hidden_states))


def _numbers(hidden_states: Any) -> Any:
    """A dummy step leaves rows unwritten. In the host's memory they may hold NaN, which has no greatest."""
    return hidden_states if hidden_states.is_cuda else hidden_states.nan_to_num(0.0, 0.0, 0.0)
