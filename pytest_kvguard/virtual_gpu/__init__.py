"""A virtual GPU on which the installed CUDA build of vLLM runs unmodified."""

import importlib.util
import os

from pytest_kvguard.domain.spec import BREAKABLE_GRAPHS

# Or glibc maps each large temporary, and faults it in, anew.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(256 << 20)}
# Each is read as a process starts, or as Triton and vLLM are imported.
ENVIRONMENT = {
    **KEEP_FREED_MEMORY,
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo",
    "GOMP_SPINCOUNT": "10000",  # on a busy machine, threads that spin for long starve each other
    "OMP_NUM_THREADS": "1",  # a thread pool does not survive a fork
    "OPENBLAS_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "TRITON_INTERPRET": "0",
    "VLLM_HAS_FLASHINFER_CUBIN": "1",  # or vLLM asks NVIDIA's server, and picks kernels by the answer
    "VLLM_LORA_DISABLE_PDL": "1",  # overlapped launches are inline PTX
    "VLLM_USE_DEEP_GEMM": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_FUSED_MOE_GROUPED_TOPK": "0",  # vLLM's own torch version of that router
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",  # workers inherit the device
}


def graph_variables(are_breakable: bool) -> dict[str, str]:
    """Breakable graphs need no compiler, and start seconds sooner. vLLM 0.24 reads this as it is imported."""
    return {BREAKABLE_GRAPHS: "1" if are_breakable else "0"}


def install(capability: tuple[int, int]) -> None:
    """Turn this process into a machine with such GPUs. It must not have imported torch or vLLM.

    Without vLLM, it is a GPU for torch and Triton alone.
    """
    os.environ.update(ENVIRONMENT)
    from pytest_kvguard.virtual_gpu import (
        cudart,
        device,
        extensions,
        gpu_paths,
        graphs,
        hand_overs,
        kernels,
        platform,
        pools,
        tensors,
        triton_cpu,
    )

    device.install(capability)
    del os.environ["CUDA_VISIBLE_DEVICES"]  # real GPUs are hidden by now, and vLLM parses this
    triton_cpu.install(capability)
    cudart.install()
    pools.install()
    graphs.install()
    if importlib.util.find_spec("vllm") is None:
        tensors.install()
        return
    extensions.load()
    platform.select()
    hand_overs.install()
    tensors.install()
    kernels.install()
    platform.stand_in_for_driver()
    gpu_paths.install()
