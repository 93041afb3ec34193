"""Keeps vLLM on its GPU code path where, on seeing a CPU tensor, it would silently take another."""

import contextlib
import importlib
import pkgutil
import sys
from collections.abc import Callable
from types import FrameType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.support.patching import around
from pytest_kvguard.virtual_gpu.placement import ON_HOST, place_of

CUDA = torch.device("cuda")

_SEE_A_CUDA_DEVICE = frozenset({
    # These skip the copy of an output that is on the CPU. The blocking one that follows hides every race.
    "vllm.v1.outputs",
    "vllm.v1.worker.gpu.sample.output",
    # These work out a state's place in another way.
    "vllm.v1.attention.backends.mamba2_attn",
    "vllm.v1.attention.backends.short_conv_attn",
})  # fmt: skip
# The packages that address the cache. Elsewhere `is_cuda` only picks a quicker kernel for some arithmetic.
_SEE_CUDA_TENSORS = (
    "vllm.model_executor.layers.mamba.",
    "vllm.models.kimi_k3.nvidia.ops.kda_conv",
    "vllm.v1.attention.backends.",
    "vllm.v1.kv_offload.",
    "vllm.v1.worker.mamba_utils",
)
_COPIES_BLOCKS = "copy_kv_cache_blocks_inplace"  # by a Triton kernel, and on a CPU by torch
_INDEXER = "vllm.model_executor.layers.sparse_attn_indexer"
_STATE_BUILDERS = (
    "vllm.v1.attention.backends.gdn_attn:GDNAttentionMetadataBuilder",
    "vllm.v1.attention.backends.mamba2_attn:Mamba2AttentionMetadataBuilder",
)


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def sees_cuda_device(caller: FrameType) -> bool:
    return _module(caller) in _SEE_A_CUDA_DEVICE or caller.f_code.co_name == _COPIES_BLOCKS


def _is_cuda(tensor: Tensor) -> bool:
    if not _module(sys._getframe(1)).startswith(_SEE_CUDA_TENSORS):
        return False
    with torch._C.DisableTorchFunction():
        return place_of(tensor) not in ON_HOST


def _with_cuda_device(create: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    given = [CUDA if isinstance(each, torch.device) else each for each in args]
    create(*given, **kwargs | ({"device": CUDA} if "device" in kwargs else {}))


def _with_cuda_logits(check: Callable[..., None], logits: Tensor, *args: Any) -> None:
    check(SimpleNamespace(device=CUDA, dtype=logits.dtype), *args)


def install() -> None:
    Tensor.is_cuda = property(_is_cuda)  # type: ignore[assignment]
    for builder in _STATE_BUILDERS:
        around(pkgutil.resolve_name(builder), "__init__", _with_cuda_device)
    with contextlib.suppress(ImportError, SetupError):  # older releases have no such check
        around(importlib.import_module(_INDEXER), "_assert_cutedsl_dcp_merge_supported", _with_cuda_logits)
