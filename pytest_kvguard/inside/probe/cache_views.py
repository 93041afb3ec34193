"""Reads the shape of a layer's KV tensor, and never its contents: its memory may be unmapped."""

from typing import Any

import torch

from pytest_kvguard.domain.snapshot import Cache
from pytest_kvguard.support.patching import attributes, need


class UnreadableCacheError(Exception):
    """A layer keeps its cache in a way that the geometry rules cannot judge."""


def tensor_of(layer: Any) -> torch.Tensor | None:
    """None unless the layer's cache is one tensor of blocks. A plugin may keep it in several."""
    cache = need(layer, "kv_cache")
    if isinstance(cache, list | tuple) and len(cache) == 1:
        cache = cache[0]
    return cache if isinstance(cache, torch.Tensor) and cache.ndim >= 3 else None


def states_of(layer: Any) -> list[torch.Tensor]:
    """A state layer's views of its page, such as the convolution's and then the recurrence's."""
    parts = need(layer, "kv_cache")
    return list(parts) if isinstance(parts, list | tuple) else [parts]


def block_axes(backend: Any, tensor: torch.Tensor) -> tuple[int, int]:
    """Which axes count blocks, and tokens within a block."""
    if hasattr(backend, "get_kv_cache_shape"):  # until vLLM 0.29, which gave all backends the order below
        blocks, tokens = 7919, 7 * 256
        shape = tuple(backend.get_kv_cache_shape(blocks, tokens, 1, 64))
        if len(shape) == tensor.ndim and blocks in shape and tokens in shape:
            return shape.index(blocks), shape.index(tokens)
    return 0, tensor.ndim - 2


def by_slot(backend: Any, tensor: torch.Tensor) -> torch.Tensor:
    """As (kernel blocks, tokens, ...)."""
    return tensor.movedim(block_axes(backend, tensor), (0, 1))


def tokens_per_row(spec: Any) -> Any:
    """Above 1 in a compressed cache. Older specs that cannot compress have neither attribute."""
    return getattr(spec, "tokens_per_state", getattr(spec, "compress_ratio", 1))


def _view(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride()


class Reader:
    """Reads one rank's caches, and numbers their storages in the order that it meets them."""

    def __init__(self, layers: dict[str, Any], num_blocks: int) -> None:
        self._layers, self._num_blocks = layers, num_blocks
        self._storages: dict[int, int] = {}

    def read(self, name: str, attention: Any) -> Cache:
        if name not in self._layers:
            raise UnreadableCacheError(f"the layer {name} is not in vLLM's forward context")
        tensor = tensor_of(self._layers[name])
        if tensor is None:
            held = type(self._layers[name].kv_cache).__name__
            raise UnreadableCacheError(f"the cache of {name} is a {held}, and not one tensor of blocks")
        spec = need(attention, "kv_cache_spec")
        block_axis, token_axis = block_axes(need(attention, "backend"), tensor)
        tokens_per_block = int(tensor.shape[token_axis] * tokens_per_row(spec))
        if tokens_per_block < 1:
            raise UnreadableCacheError(
                f"the cache of {name}, of shape {tuple(tensor.shape)}, holds no tokens"
            )
        per_block = need(spec, "block_size") // tokens_per_block
        cache = self._describe(name, tensor, need(spec, "dtype"), tokens_per_block, block_axis)
        cache.shared = self._is_shared(name, tensor)
        cache.kernel_block_stride = self._kernel_block_stride(name, attention, cache.blocks, per_block)
        return cache

    def read_state(self, name: str, attention: Any) -> list[Cache]:
        """One for each part of the state. They share a page, which may be padded."""
        spec = need(attention, "kv_cache_spec")
        parts = zip(states_of(self._layers[name]), need(spec, "dtypes"), strict=False)
        return [
            self._describe(f"{name}[{number}]", tensor, dtype, need(spec, "block_size"), block_axis=0)
            for number, (tensor, dtype) in enumerate(parts)
        ]

    def _describe(
        self, name: str, tensor: torch.Tensor, dtype: torch.dtype, tokens_per_block: int, block_axis: int
    ) -> Cache:
        storage = tensor.untyped_storage()
        return Cache(
            layer=name,
            shape=list(tensor.shape),
            strides=list(tensor.stride()),
            dtype=str(tensor.dtype).removeprefix("torch."),
            item_bytes=tensor.element_size(),
            spec_item_bytes=dtype.itemsize,
            storage=self._storages.setdefault(storage.data_ptr(), len(self._storages) + 1),
            offset=int(tensor.storage_offset()) * tensor.element_size(),
            storage_bytes=storage.nbytes(),
            tokens_per_block=tokens_per_block,
            blocks=tensor.shape[block_axis],
            block_axis=block_axis,
        )

    def _is_shared(self, name: str, tensor: torch.Tensor) -> bool:
        """A layer that shares a cache by design names the layer that owns it."""
        for value in attributes(self._layers[name]).values():
            if isinstance(value, str) and value != name and value in self._layers:
                owned = getattr(self._layers[value], "kv_cache", None)
                if isinstance(owned, torch.Tensor) and _view(owned) == _view(tensor):
                    return True
        return False

    def _kernel_block_stride(self, name: str, attention: Any, kernel_blocks: int, per_block: int) -> int:
        if hasattr(attention, "kernel_block_stride"):
            return int(attention.kernel_block_stride)
        # Older releases never put other layers' kernel blocks between a layer's own.
        if per_block > 1 and kernel_blocks > per_block * self._num_blocks:
            raise UnreadableCacheError(
                f"{name} spans more kernel blocks than the pool has, and its attention group has no "
                "kernel_block_stride to say which are its own"
            )
        return 0
