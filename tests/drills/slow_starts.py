"""A kernel hook that gives a virtual engine one trait of a real one, picked by its seed."""

import subprocess
import sys
import time
import traceback

COMPUTES, BUILDS, LOGS, SLEEPS, FORBIDS_SYNCS, SYNCS_ITSELF = range(1, 7)
TIMEOUT = 6
SLOW = 2.5 * TIMEOUT


def spin(seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        pass


def load_slowly(seed):
    if seed == COMPUTES:
        spin(SLOW)
    elif seed == BUILDS:
        subprocess.run([sys.executable, "-c", f"import slow_starts; slow_starts.spin({SLOW})"], check=True)
    elif seed == LOGS:
        for shard in range(int(SLOW)):
            print(f"loading shard {shard}", flush=True)
            time.sleep(1)
    elif seed == SLEEPS:
        time.sleep(600)


def forbid_syncs(worker_class):
    """vLLM's own check, with the warning that CUDA would give when kvguard reads a tensor back."""
    import warnings

    import torch
    from vllm.utils import gpu_sync_debug

    torch.cuda.get_sync_debug_mode = lambda: 0
    torch.cuda.set_sync_debug_mode = lambda mode: None
    gpu_sync_debug._SYNC_CHECK_MODE, gpu_sync_debug._sync_check_enabled = "error", True
    to_numpy = torch.Tensor.numpy

    def sync():
        warnings.warn(gpu_sync_debug._TORCH_SYNC_WARNING, stacklevel=1)

    def numpy(tensor, *args, **kwargs):
        if any(frame.name == "host_copy" for frame in traceback.extract_stack(limit=6)):
            print("the ledger waited for the device")
            sync()
        return to_numpy(tensor, *args, **kwargs)

    def execute(worker, *args):
        if worker.model_config.seed == SYNCS_ITSELF:
            sync()
        return worker_class.execute_model(worker, *args)

    torch.Tensor.numpy = numpy
    return gpu_sync_debug.with_gpu_sync_check(execute)


def register(kernels):
    import functools

    from vllm.v1.worker.gpu_worker import Worker

    load_model = Worker.load_model

    def load(worker, *args, **kwargs):
        seed = worker.model_config.seed
        load_slowly(seed)
        if seed in (FORBIDS_SYNCS, SYNCS_ITSELF):
            worker.execute_model = functools.partial(forbid_syncs(Worker), worker)
        return load_model(worker, *args, **kwargs)

    Worker.load_model = load
