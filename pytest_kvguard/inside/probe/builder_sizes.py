"""Reads the block sizes and the buffers that an attention group and its metadata builder hold."""

import dataclasses
import inspect
from typing import Any

import torch

from pytest_kvguard.domain.snapshot import BlockSizeCopy, Buffer, Builder, Holds
from pytest_kvguard.inside.probe import declarations, known_builders, source
from pytest_kvguard.inside.probe.known_builders import Expected
from pytest_kvguard.support.patching import attributes, need, on_device

# Names that mean the same in any builder, unless the table of builders says otherwise.
_BLOCK_SIZES = ("block_size", "page_size")
_PAGE_LIST = "paged_kv_indices"


def read(where: str, attention: Any, builder: Any, config: Any) -> tuple[Builder, list[str]]:
    """The builder, and what it should hold but was not found to."""
    from vllm.platforms import current_platform

    name, backend = type(builder).__name__, backend_name(need(attention, "backend"))
    listed = known_builders.expected_of(type(builder), backend)
    declared = declarations.Declarations(builder)
    expected = listed or Expected()
    expected = dataclasses.replace(expected, unrelated=(*expected.unrelated, *declared.meanings))
    kernel_block_size = need(builder, "kv_cache_spec.block_size")
    sizes = _block_sizes(builder, expected) | declared.numbers(declarations.BLOCK_SIZE)
    buffers = _buffers(f"{where}.builder", builder, expected, need(config, "scheduler_config.max_num_seqs"))
    for path, (holds, size) in declared.buffers().items():
        buffers.append(Buffer(where=f"{where}.builder.{path}", size=size, holds=holds))

    absent = []
    if current_platform.is_cuda() or not expected.only_on_cuda:
        if expected.block_size and not sizes:
            absent.append(f"{name} has no {expected.block_size}, nor another copy of its block size")
        for attribute, holds in expected.buffers.items():
            if not any(buffer.holds == holds for buffer in buffers):
                absent.append(f"{name} has no buffer {attribute}, nor another that is used as it was")

    supported = _supported_sizes(attention, config)
    found = Builder(
        where=where,
        name=name,
        backend=backend,
        layers=list(need(attention, "layer_names")),
        kernel_block_size=kernel_block_size,
        supported_sizes=[size for size in supported if isinstance(size, int)],
        supported_multiples=[need(size, "base") for size in supported if not isinstance(size, int)],
        copies=[
            BlockSizeCopy(label="builder", where=f"{where}.builder.{path}", value=size, unit="kernel-block")
            for path, size in {"kv_cache_spec.block_size": kernel_block_size, **sizes}.items()
        ],
        buffers=buffers + kernel_block_tables(where, attention),
        is_known=declared.are_made or (listed is not None and type(builder).__module__.startswith("vllm.")),
        decode_threshold=getattr(builder, "reorder_batch_threshold", None) or 0,
        context_workspace=getattr(builder, "chunked_prefill_workspace_size", 0),
    )
    return found, absent


def backend_name(backend: Any) -> str:
    """The name that selects this class, which a plugin's own `get_name` need not be."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    for member in AttentionBackendEnum:
        try:
            if member.get_path() == f"{backend.__module__}.{backend.__qualname__}":
                return str(member.name)
        except ValueError:  # a slot for plugins that none has filled
            continue
    return str(need(backend, "get_name")())


def kernel_block_tables(where: str, attention: Any) -> list[Buffer]:
    """From vLLM 0.32, an attention group that splits blocks has a table for each microbatch to do it in."""
    return [
        Buffer(where=f"{where}.{name}", size=value.shape[-1], holds="columns")
        for name, value in attributes(attention).items()
        if _is_block_ids(value, ndim=3)
    ]


def _supported_sizes(attention: Any, config: Any) -> list[Any]:
    """Asks what vLLM selects by: from 0.35 the layers count too, and before that at most the spec."""
    from vllm.config import set_current_vllm_config

    ask = need(
        attention.backend, "get_supported_kernel_block_sizes_for_layers", "get_supported_kernel_block_sizes"
    )
    arguments = [need(attention, "kv_cache_spec"), attention.layer_names]
    taken = len(inspect.signature(ask).parameters)
    with set_current_vllm_config(config):
        return list(ask(*arguments[:taken]))


def _block_sizes(builder: Any, expected: Expected) -> dict[str, int]:
    sizes = {}
    for name in (*_BLOCK_SIZES, *source.copies_of_block_size(type(builder))):
        size = getattr(builder, name, None)
        if type(size) is int and name not in expected.unrelated:
            sizes[name] = size
    return sizes


def _buffers(where: str, builder: Any, expected: Expected, max_num_seqs: int) -> list[Buffer]:
    values = attributes(builder) | {name: getattr(builder, name, None) for name in expected.buffers}
    buffers = []
    for name, value in values.items():
        tensor = on_device(value)
        if not isinstance(tensor, torch.Tensor) or name in expected.unrelated:
            continue
        if holds := expected.buffers.get(name) or _holds(builder, name, tensor, max_num_seqs):
            buffers.append(Buffer(where=f"{where}.{name}", size=tensor.shape[-1], holds=holds))
    return buffers


def _holds(builder: Any, name: str, tensor: torch.Tensor, max_num_seqs: int) -> Holds | None:
    if name == _PAGE_LIST and _is_block_ids(tensor, ndim=1):
        return "pages"
    if not _is_block_ids(tensor, ndim=2):
        return None
    if source.is_assigned_table_rows(type(builder), name):
        return "whole-rows"
    rows, columns = tensor.shape
    is_placeholder = columns == 1 or rows < max_num_seqs
    return "columns" if "block_table" in name and not is_placeholder else None


def _is_block_ids(value: Any, ndim: int) -> bool:
    return (
        isinstance(value, torch.Tensor) and value.ndim == ndim and value.dtype in (torch.int32, torch.int64)
    )
