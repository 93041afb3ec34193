"""vLLM's kernels that write the KV cache, gather from it, and merge partial attention."""

import pkgutil

import torch
from torch import Tensor

from pytest_kvguard.inside.conformance.lab import (
    FP8,
    LENGTHS,
    Lab,
    Outputs,
    Pages,
    close,
    exact,
    ints,
    starts,
    unwritten,
)

_OPS = "vllm._custom_ops"
_STORED = {"fp8": FP8, "fp8_e5m2": "float8_e5m2"}
_PADDING = 3  # tokens past the end of the slot mapping, as under a CUDA graph


def slot_mapping(pages: Pages, dtype: str = "int64") -> Tensor:
    """One request's slots, with every seventh token marked as padding."""
    return ints([-1 if at % 7 == 3 else slot for at, slot in enumerate(pages.slots(1))], dtype)


def _scale(value: float) -> Tensor:
    return ints(value, "float32")


def _as_given(cache: Tensor) -> Tensor:
    """vLLM hands an fp8 cache over as bytes."""
    return cache.view(torch.uint8) if cache.itemsize == 1 else cache


def reshape_and_cache_flash(
    lab: Lab, dtype: str = "bfloat16", layout: str = "NHD", slots_dtype: str = "int64", kind: str = "auto"
) -> Outputs:
    pages = lab.pages(16)
    cache, slots = pages.cache(2, 128, dtype=_STORED.get(kind, dtype)), slot_mapping(pages, slots_dtype)
    if layout == "HND":
        cache = cache.transpose(1, 2).contiguous().transpose(1, 2)
    key, value = (lab.normal(len(slots) + _PADDING, 2, 64, dtype=dtype) for _ in range(2))
    halves, scales = _as_given(cache).chunk(2, dim=-1), (_scale(1 / 256), _scale(1 / 4))  # keys saturate
    lab.call(f"{_OPS}:reshape_and_cache_flash", key, value, *halves, slots, kind, *scales)
    return {"cache": exact(cache)}


def concat_and_cache_mla(
    lab: Lab, dtype: str = "bfloat16", slots_dtype: str = "int64", kind: str = "auto"
) -> Outputs:
    pages = lab.pages(32)
    cache = (
        pages.packed_latents() if kind == "fp8_ds_mla" else pages.cache(576, dtype=_STORED.get(kind, dtype))
    )
    slots = slot_mapping(pages, slots_dtype)
    latent, rotary = (lab.normal(len(slots) + _PADDING, size, dtype=dtype) for size in (512, 64))
    lab.call(f"{_OPS}:concat_and_cache_mla", latent, rotary, _as_given(cache), slots, kind, _scale(1 / 4))
    return {"cache": exact(cache)}


def gather(
    lab: Lab,
    dequantises: bool,
    skipped: tuple[int, ...] | None = None,
    size: int = 576,
    out_dtype: str = "bfloat16",
    table_dtype: str = "int32",
    kind: str = "auto",
) -> Outputs:
    pages = lab.pages(16)
    counts = [length - skip for length, skip in zip(LENGTHS, skipped or (0, 0, 0), strict=True)]
    out = unwritten(sum(counts), size, dtype=out_dtype)
    cache = _as_given(pages.cache(size, dtype=_STORED.get(kind, "bfloat16")))
    common = (cache, out, pages.table(table_dtype), starts(counts))
    first = ints(skipped) if skipped else None
    if dequantises:
        owners = ints([request for request, count in enumerate(counts) for _ in range(count)])
        kernel = f"{_OPS}:gather_and_maybe_dequant_cache"
        lab.call(kernel, *common, owners, sum(counts), kind, _scale(1 / 4), first)
    else:
        lab.call(f"{_OPS}:cp_gather_cache", *common, len(counts), first)
    return {"out": exact(out)}


def gather_packed(lab: Lab) -> Outputs:
    pages, out = lab.pages(64), unwritten(sum(LENGTHS), 576, dtype="bfloat16")
    kernel = f"{_OPS}:cp_gather_and_upconvert_fp8_kv_cache"
    lab.call(kernel, pages.packed_latents(), out, pages.table(), starts(LENGTHS[:-1]), len(LENGTHS))
    return {"out": exact(out)}


def swap_blocks(lab: Lab, lists_device: str = "cpu", missing_sizes: int = 0) -> Outputs:
    """A request's pages go to the host and come back, on a stream of their own as under an offloader."""
    pages = lab.pages(16)
    cache, owned = pages.cache(2, 64, dtype="bfloat16"), pages.owned[0]
    host, loaded = (torch.zeros(len(owned), *cache.shape[1:], dtype=cache.dtype) for _ in range(2))
    host, loaded = host.pin_memory(), loaded.to("cuda")
    sizes = [host[0].nbytes] * (len(owned) - missing_sizes)
    torch.cuda.synchronize()
    for sources, targets in (([cache[page] for page in owned], list(host)), (list(host), list(loaded))):
        addresses = ([block.data_ptr() for block in blocks] for blocks in (sources, targets))
        lists = [ints(each, "int64", lists_device) for each in (*addresses, sizes)]
        with torch.cuda.stream(torch.cuda.Stream()):
            lab.call(_swap_blocks_batch, *lists)
    return {"host": exact(host), "loaded": exact(loaded)}


def _swap_blocks_batch(*lists: torch.Tensor) -> None:
    """It is registered for the host's tensors alone, so it is torch's dispatcher that refuses others."""
    try:
        pkgutil.resolve_name(f"{_OPS}:swap_blocks_batch")(*lists)
    except NotImplementedError as error:
        if "from the 'CUDA' backend" in str(error):
            raise RuntimeError("It has no kernel for lists on the device.") from None
        raise


def merge_attn_states(lab: Lab, empty_lse: float | None = None, with_context: int | None = None) -> Outputs:
    tokens, heads, size, dtype = 21, 16, 128, "bfloat16"
    prefix, suffix = (lab.normal(tokens, heads, size, dtype=dtype) for _ in range(2))
    prefix_lse, suffix_lse = (lab.normal(heads, tokens) for _ in range(2))
    if empty_lse is not None:
        prefix[5], prefix_lse[:, 5] = 0, empty_lse
    out, lse = unwritten(tokens, heads, size, dtype=dtype), unwritten(heads, tokens, dtype="float32")
    lab.call(f"{_OPS}:merge_attn_states", out, prefix, prefix_lse, suffix, suffix_lse, lse, with_context)
    return {"out": close(out), "lse": close(lse)}
