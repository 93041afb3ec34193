"""vLLM's op that copies blocks between the device and the host."""

import torch
from torch import Tensor

from pytest_kvguard.virtual_gpu import cudart, launches, streams
from pytest_kvguard.virtual_gpu.kernels import rules
from pytest_kvguard.virtual_gpu.kernels.registry import Kernels
from pytest_kvguard.virtual_gpu.placement import ON_HOST, place_of


@launches.on_host
def swap_blocks_batch(sources: Tensor, targets: Tensor, sizes: Tensor, _reads_early: bool = False) -> None:
    kernel, lists = "swap_blocks_batch", {"src_ptrs": sources, "dst_ptrs": targets, "sizes": sizes}
    for name, tensor in lists.items():
        rules.require(place_of(tensor) in ON_HOST, kernel, f"{name} must be on the host")
    rules.require_dtype(kernel, torch.int64, **lists)
    rules.require_shape(kernel, (len(sources),), **lists)
    rules.require_contiguous(kernel, **lists)
    cudart.copy(kernel, sources.tolist(), targets.tolist(), sizes.tolist(), streams.current())


def register(kernels: Kernels) -> None:
    kernels.op("_C_cache_ops::swap_blocks_batch", swap_blocks_batch)
