"""vLLM's plain communicator on gloo, plus the uneven shares and experts' exchanges of its CUDA one."""

from typing import Any

import torch
from torch import Tensor
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase

from pytest_kvguard.domain.errors import MissingKernelError
from pytest_kvguard.virtual_gpu import launches
from pytest_kvguard.virtual_gpu.kernels import rules

_GATHER_AND_SCATTER = ("naive", "allgather_reducescatter")


class Communicator(DeviceCommunicatorBase):  # type: ignore[misc]
    """Each collective is one kernel, so that a graph records it whole."""

    all_reduce = launches.as_kernel(DeviceCommunicatorBase.all_reduce)
    reduce_scatter = launches.as_kernel(DeviceCommunicatorBase.reduce_scatter)
    gather = launches.as_kernel(DeviceCommunicatorBase.gather)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not self.use_all2all:
            return
        if self.all2all_backend not in _GATHER_AND_SCATTER:
            raise MissingKernelError(f"the all-to-all backend {self.all2all_backend}")
        from vllm.distributed.device_communicators.all2all import AgRsAll2AllManager

        self.all2all_manager = AgRsAll2AllManager(self.cpu_group)

    @launches.as_kernel
    def all_gather(self, input_: Tensor, dim: int = -1) -> Tensor:
        """gloo has no fp8."""
        plain = input_.view(torch.uint8) if input_.itemsize == 1 else input_
        gathered: Tensor = super().all_gather(plain.contiguous(), dim)
        return gathered.view(input_.dtype)

    @launches.as_kernel
    def all_gatherv(self, input_: Any, dim: int = 0, sizes: list[int] | None = None) -> Any:
        kernel = "all_gatherv"
        if not isinstance(input_, Tensor):
            return [self.all_gatherv(each, dim, sizes) for each in input_]
        rules.require_one_of(kernel, "dim", dim, [0])
        sizes = sizes or [len(input_)] * self.world_size
        rules.require_one_of(kernel, "the number of sizes", len(sizes), [self.world_size])
        rules.require_one_of(kernel, "this rank's size", sizes[self.rank_in_group], [len(input_)])
        padded = input_.new_zeros(1, max(sizes), *input_.shape[1:])
        padded[0, : len(input_)] = input_
        return torch.cat([part[:size] for part, size in zip(self.all_gather(padded, 0), sizes, strict=True)])

    @launches.as_kernel
    def reduce_scatterv(self, input_: Tensor, dim: int = -1, sizes: list[int] | None = None) -> Tensor:
        kernel, whole = "reduce_scatterv", input_.movedim(0, dim)
        sizes = sizes or [len(whole) // self.world_size] * self.world_size
        rules.require_one_of(kernel, "the number of sizes", len(sizes), [self.world_size])
        rules.require_one_of(kernel, "the sum of the sizes", sum(sizes), [len(whole)])
        total = self.all_reduce(whole.clone(memory_format=torch.contiguous_format))
        share: Tensor = total.split(sizes)[self.rank_in_group]
        return share.movedim(0, dim).clone(memory_format=torch.contiguous_format)

    def dispatch_router_logits(self, *args: Any, **kwargs: Any) -> Any:
        return self.all2all_manager.dispatch_router_logits(*args, **kwargs)

    def dispatch(self, *args: Any, **kwargs: Any) -> Any:
        return self.all2all_manager.dispatch(*args, **kwargs)

    def combine(self, *args: Any, **kwargs: Any) -> Any:
        return self.all2all_manager.combine(*args, **kwargs)
