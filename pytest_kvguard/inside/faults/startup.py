"""Faults in a worker's geometry."""

import importlib
import importlib.util
import inspect
import math
from collections.abc import Callable
from typing import Any

from pytest_kvguard.inside.probe import groups
from pytest_kvguard.inside.probe.watcher import StepWatcher
from pytest_kvguard.support.patching import after, around

Fired = Callable[[], None]
_PLACEHOLDER = 16
_TABLE_CLASSES = (
    ("vllm.v1.worker.gpu.block_table", "BlockTables"),
    ("vllm.v1.worker.block_table", "MultiGroupBlockTable"),
)
_WIDTH_ARGUMENTS = ("max_num_blocks_per_group", "max_num_blocks")


def _change_tables(change: Callable[[dict[str, Any], str], None]) -> None:
    """Hands `change` the arguments that either runner builds its tables from, and the key of the widths."""

    def build(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(original).bind(*args, **kwargs)
        arguments = bound.arguments
        widths = next(name for name in _WIDTH_ARGUMENTS if name in bound.signature.parameters)
        if not arguments.get(widths):  # the first runner may leave its tables to work them out
            arguments[widths] = [
                math.ceil(arguments["max_model_len"] / size) for size in arguments["block_sizes"]
            ]
        change(arguments, widths)
        return original(*bound.args, **bound.kwargs)

    for module, name in _TABLE_CLASSES:
        if importlib.util.find_spec(module):
            around(getattr(importlib.import_module(module), name), "__init__", build)


def block_size_mismatch(_watcher: StepWatcher, fired: Fired) -> None:
    def keep_placeholder(arguments: dict[str, Any], widths: str) -> None:
        sizes = arguments["block_sizes"]
        if any(size > _PLACEHOLDER for size in sizes):
            fired()
            arguments[widths] = [
                math.ceil(width * size / _PLACEHOLDER)
                for width, size in zip(arguments[widths], sizes, strict=True)
            ]
            for name in {"block_sizes", "kernel_block_sizes"} & arguments.keys():
                arguments[name] = [_PLACEHOLDER] * len(sizes)

    _change_tables(keep_placeholder)


def narrow_table(_watcher: StepWatcher, fired: Fired) -> None:
    def narrow(arguments: dict[str, Any], widths: str) -> None:
        fired()
        pairs = zip(arguments[widths], arguments["block_sizes"], strict=True)
        arguments[widths] = [max(width - max(128 // size, 1), 1) for width, size in pairs]

    _change_tables(narrow)


def stale_length(watcher: StepWatcher, fired: Fired) -> None:
    def deafen(_result: Any) -> None:
        around(watcher.worker.model_runner, "update_max_model_len", lambda *_args: fired())

    after(watcher.worker, "load_model", deafen)


def unsupported_kernel_block(_watcher: StepWatcher, fired: Fired) -> None:
    from vllm.v1.worker import utils

    def never_split(original: Callable[..., int], block_size: int, *args: Any, **kwargs: Any) -> int:
        if original(block_size, *args, **kwargs) != block_size:
            fired()
        return block_size

    around(utils, "select_common_block_size", never_split)


def aliased_layers(watcher: StepWatcher, fired: Fired) -> None:
    def alias(_result: Any) -> None:
        layers = groups.layers(watcher.worker.vllm_config)
        attention = next(groups.builders(watcher.worker.model_runner)).attention
        first, *others = attention.layer_names
        if others:
            fired()
            layers[others[0]].kv_cache = layers[first].kv_cache

    after(watcher.worker, "initialize_from_config", alias)
    if hasattr(watcher.worker, "extend_kv_cache"):  # which binds the layers anew
        after(watcher.worker, "extend_kv_cache", alias)
