"""Runs a user's script in this process, on the virtual GPU, with no probe."""

import gc
import json
import os
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pytest_kvguard import virtual_gpu
from pytest_kvguard.domain.spec import BREAKABLE_GRAPHS, merge
from pytest_kvguard.support.journal import ProbeConfig
from pytest_kvguard.support.patching import around, need, returns

# vLLM's own choices are for 80 GiB and a GPU's speed. These stand in where a script makes none.
_STEP_TOKENS, _REQUESTS, _SPARE_TOKENS = 512, 64, 24_576
_CAPTURE_SIZES = [1, 4, 8, 16, 32, 64]


def main(capability: tuple[int, int], folder: Path, command: list[str]) -> None:
    gc.disable()  # as in the fork server, collecting would take much of an import's time
    _install(capability, folder)
    gc.freeze()
    gc.unfreeze = returns()
    gc.enable()
    sys.argv = command
    sys.path.insert(0, str(Path(command[0]).absolute().parent))
    runpy.run_path(command[0], run_name="__main__")


def _install(capability: tuple[int, int], folder: Path) -> None:
    virtual_gpu.install(capability)

    from vllm.engine.arg_utils import EngineArgs
    from vllm.v1.worker import worker_base

    from pytest_kvguard.inside import swallowed, worker_setup
    from pytest_kvguard.inside.probe import pool
    from pytest_kvguard.virtual_gpu import missing_ops

    def init_device(original: Callable[..., Any], wrapper: Any) -> Any:
        worker_setup.prepare(need(wrapper, "worker"), folder)
        return original(wrapper)

    def create_config(original: Callable[..., Any], arguments: Any, *args: Any, **kwargs: Any) -> Any:
        _fit_to_virtual_gpu(arguments)
        return original(arguments, *args, **kwargs)

    missing_ops.install()
    swallowed.install(folder)
    pool.install(ProbeConfig(folder=folder, spare_tokens=_SPARE_TOKENS))
    around(need(worker_base, "WorkerWrapperBase"), "init_device", init_device)
    around(EngineArgs, "create_engine_config", create_config)


def _fit_to_virtual_gpu(arguments: Any) -> None:
    from pytest_kvguard.virtual_gpu import platform
    from pytest_kvguard.virtual_gpu.graphs import dynamo

    _lay_over(arguments, platform.engine_arguments())
    compilation = arguments.compilation_config
    compiles_by_default = compilation.mode is None and os.environ.get(BREAKABLE_GRAPHS) == "0"
    if (compilation.mode or compiles_by_default) and not arguments.enforce_eager:
        dynamo.enable(compilation.backend)
    step_tokens = arguments.max_num_batched_tokens
    arguments.max_num_seqs = arguments.max_num_seqs or min(_REQUESTS, step_tokens or _REQUESTS)
    if not step_tokens and arguments.enable_chunked_prefill is not False:
        step_tokens = arguments.max_num_batched_tokens = max(_STEP_TOKENS, arguments.max_num_seqs)
    names = ("cudagraph_capture_sizes", "max_cudagraph_capture_size")
    if not any(getattr(owner, name, None) for owner in (arguments, compilation) for name in names):
        compilation.cudagraph_capture_sizes = [
            size for size in _CAPTURE_SIZES if size <= (step_tokens or size)
        ]


def _lay_over(config: Any, values: dict[str, Any]) -> None:
    for name, value in values.items():
        held = getattr(config, name)
        if not isinstance(value, dict) or held is None:
            setattr(config, name, value)
        elif isinstance(held, dict):
            setattr(config, name, merge(held, value))
        else:
            _lay_over(held, value)


if __name__ == "__main__":
    major, minor = json.loads(sys.argv[1])
    main((major, minor), Path(sys.argv[2]), sys.argv[3:])
