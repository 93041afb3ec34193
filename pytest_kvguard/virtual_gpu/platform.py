"""Makes vLLM choose its own CUDA platform, worker and runner."""

import contextlib
import dataclasses
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from pytest_kvguard.support.patching import around, need, returns
from pytest_kvguard.virtual_gpu import cudart, launches, placement, transfers, work
from pytest_kvguard.virtual_gpu.device import DEVICE_COUNT
from pytest_kvguard.virtual_gpu.kernels.registry import Kernels
from pytest_kvguard.virtual_gpu.memory import DRIVER

_COMMUNICATOR = "pytest_kvguard.virtual_gpu.communicator.Communicator"
_GDN = "vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn"


def select() -> None:
    import triton.backends

    triton.backends.backends["nvidia"].driver.is_active = staticmethod(returns(True))

    import vllm.platforms

    vllm.platforms.resolve_current_platform_cls_qualname = returns("vllm.platforms.cuda.NonNvmlCudaPlatform")
    vllm.platforms._current_platform = None

    from vllm.platforms import cuda

    platform = need(cuda, "CudaPlatformBase")
    platform.dispatch_key = "CPU"
    platform.dist_backend = "gloo"
    platform.get_device_communicator_cls = classmethod(returns(_COMMUNICATOR))
    platform.current_device = staticmethod(returns(placement.DEVICE))  # the number 0 would name a real GPU
    platform.set_device = classmethod(returns())  # it makes a tensor there, even from a number
    platform.device_count = classmethod(returns(DEVICE_COUNT))
    platform.is_arch_support_pdl = classmethod(returns(False))  # overlapped launches are inline PTX
    # After the dispatch key, under which this import registers ops; before the sleep allocator's import.
    Kernels().replace("vllm.distributed.device_communicators.cuda_wrapper:CudaRTLibrary", cudart.Library)


def stand_in_for_driver() -> None:
    kernels = Kernels()
    replace = kernels.replace
    replace("vllm.utils.torch_utils:get_accelerator_view_from_cpu_tensor", transfers.mapped_view)
    mapped_view = staticmethod(transfers.mapped_view)
    replace("vllm.platforms.cuda:CudaPlatformBase.get_accelerator_view_from_cpu_tensor", mapped_view)
    kernels.op("_C::weak_ref_tensor", lambda tensor: tensor.view_as(tensor))
    replace("vllm.utils.vmm_driver:get_vmm_driver", returns(DRIVER))
    replace("vllm.utils.vmm_driver:vmm_unavailable_reason", returns())
    replace("vllm.utils.extensible_tensor:torch", _TorchWithGpuDevices(), everywhere=False)
    replace("vllm.v1.attention.ops.cp_common:symm_mem_available", False)  # so ranks use plain collectives
    shared_memory = need(torch.cuda.get_device_properties(0), "shared_memory_per_block_optin")
    replace("vllm._custom_ops:get_max_shared_memory_per_block_device_attribute", returns(shared_memory))
    # A fresh interpreter would have no GPU, and would import vLLM all over again.
    in_process = launches.on_host(lambda inspect: inspect())
    replace("vllm.model_executor.models.registry:_run_in_subprocess", in_process)
    # These only compile kernels for a GPU ahead of their first use, or watch for late ones.
    replace("vllm.utils.jit_monitor:activate", returns())
    replace("vllm.model_executor.warmup.kernel_warmup:cutedsl_warmup", returns())
    replace("vllm.model_executor.warmup.kernel_warmup:_warmup_ll_bf16_router_gemm", returns())
    # vLLM has a Triton port of this kernel, so the way that it addresses states stays vLLM's own.
    port = launches.on_host(lambda: pkgutil.resolve_name(f"{_GDN}:fused_gdn_decode_post_conv_mtp_triton"))
    replace(f"{_GDN}:fused_mtp_decode_impl", port)
    # Its programs wait for one another, and here they run in turn. vLLM then takes its torch version.
    replace("vllm.v1.sample.ops.topk_topp_triton:is_supported", launches.on_host(returns(False)))
    _plan_warm_up_only()
    _capture_without_nccl()
    _receive_on_host()


def _plan_warm_up_only() -> None:
    """Each backend still works out which kernels it would compile, since that can stop a real engine."""

    def without_compiling(original: Callable[[Any], None], registry: Any) -> None:
        for kernel in need(registry, "_registrations"):
            kernel.compile = kernel.compile_many = returns()
        original(registry)

    with contextlib.suppress(ImportError, AttributeError):  # older releases have none
        registry = pkgutil.resolve_name("vllm.model_executor.warmup.jit_warmup:JitWarmupRegistry")
        around(registry, "warmup", without_compiling)


def _receive_on_host() -> None:
    """A separate core decodes its requests in a thread, where no function mode marks what is made."""

    def decode(original: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
        tensor = original(*args, **kwargs)
        is_marked = placement.place_of(tensor) in placement.ON_HOST
        return tensor if is_marked else placement.mark(tensor, placement.Place.PAGEABLE)

    decoder = pkgutil.resolve_name("vllm.v1.serial_utils:MsgpackDecoder")
    if hasattr(decoder, "_decode_tensor"):
        around(decoder, "_decode_tensor", decode)


def _capture_without_nccl() -> None:
    def without_communicator(original: Callable[..., Any], group: Any, *args: Any) -> Iterator[Any]:
        """vLLM insists on NCCL's as a capture begins, only to reach its custom all-reduce."""
        with contextlib.ExitStack() as stack:
            with mock.patch.object(group, "device_communicator", None):
                context = stack.enter_context(original(group, *args))
            stack.enter_context(mock.patch.object(work.STATE, "is_rehearsing", True))
            yield context

    coordinator = pkgutil.resolve_name("vllm.distributed.parallel_state:GroupCoordinator")
    around(coordinator, "graph_capture", contextlib.contextmanager(without_communicator))


class _GpuDevice(str):
    type = "cuda"
    index = 0  # type: ignore[assignment]

    def __new__(cls, *_args: Any) -> "_GpuDevice":
        return super().__new__(cls, "cuda")


class _TorchWithGpuDevices:
    """torch, for the one module that insists on a device whose type is "cuda"."""

    device = _GpuDevice

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


def engine_arguments() -> dict[str, Any]:
    """What an engine needs here: vLLM's own torch versions of norms and activations."""
    from vllm.config import kernel

    ops = [field.name for field in dataclasses.fields(need(kernel, "IrOpPriorityConfig"))]
    return {
        "disable_custom_all_reduce": True,
        "compilation_config": {"custom_ops": ["none"], "backend": "eager"},
        "kernel_config": {
            "enable_flashinfer_autotune": False,
            "moe_backend": "triton",
            "ir_op_priority": {op: ["native"] for op in ops},
        },
    }
