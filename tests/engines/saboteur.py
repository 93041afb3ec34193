"""A kernel hook that breaks an engine in the way that its seed picks."""

import os
import signal
import time

STAGES = [
    "init_device",
    "load_model",
    "determine_available_memory",
    "update_max_model_len",
    "initialize_from_config",
    "compile_or_warm_up_model",
    "execute_model",
]
STOPPED, HUNG, RAISES, MISSING_KERNEL, SUPPLIED_KERNEL = range(101, 106)


def register(kernels):
    import torch
    from vllm.v1.worker.gpu_worker import Worker

    for name in ("missing", "supplied"):
        torch.library.define(f"acme::{name}", "(Tensor x) -> Tensor")
    kernels.op("acme::supplied", lambda x: x + 1)

    def sabotage(name, seed):
        if seed == STAGES.index(name) + 1:
            os.kill(os.getpid(), signal.SIGKILL)
        if name == "compile_or_warm_up_model" and seed == RAISES:
            raise RuntimeError("a bug in warm-up")
        if name != "execute_model":
            return
        if seed == STOPPED:
            os.kill(os.getpid(), signal.SIGSTOP)
            time.sleep(600)
        elif seed == HUNG:
            time.sleep(600)
        elif seed in (MISSING_KERNEL, SUPPLIED_KERNEL):
            (torch.ops.acme.missing if seed == MISSING_KERNEL else torch.ops.acme.supplied)(torch.ones(1))

    def wrap(name, original):
        def wrapped(worker, *args, **kwargs):
            sabotage(name, worker.model_config.seed)
            return original(worker, *args, **kwargs)

        return wrapped

    for name in STAGES:
        setattr(Worker, name, wrap(name, getattr(Worker, name)))
