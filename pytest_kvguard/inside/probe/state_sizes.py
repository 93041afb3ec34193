"""The copies of a state group's block size. vLLM derives that size late, from the state's own."""

from typing import Any

from pytest_kvguard.domain.snapshot import BlockSizeCopy, Builder
from pytest_kvguard.inside.probe.builder_sizes import backend_name
from pytest_kvguard.support.patching import need


def block_sizes(runner: Any, config: Any) -> list[BlockSizeCopy]:
    """Those by which the worker finds a state's column. Without prefix caching there is only one column."""
    cache = need(config, "cache_config")
    if not need(cache, "enable_prefix_caching"):
        return []
    sizes = {"cache_config.mamba_block_size": need(cache, "mamba_block_size")}
    if copier := getattr(getattr(runner, "model_state", None), "_mamba_ctx", None):
        sizes["runner.model_state._mamba_ctx.block_size"] = need(copier, "block_size")
    return [
        BlockSizeCopy(label="state's block", where=where, value=size, unit="block")
        for where, size in sizes.items()
    ]


def builder(where: str, attention: Any, own: Any) -> Builder:
    size = need(own, "kv_cache_spec.block_size")
    place = f"{where}.builder.kv_cache_spec.block_size"
    return Builder(
        where=where,
        name=type(own).__name__,
        backend=backend_name(need(attention, "backend")),
        layers=list(need(attention, "layer_names")),
        kernel_block_size=size,
        supported_sizes=[],
        supported_multiples=[1],
        copies=[BlockSizeCopy(label="builder", where=place, value=size, unit="kernel-block")],
        buffers=[],
        is_selectable=False,
    )
