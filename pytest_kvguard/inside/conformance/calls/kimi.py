"""Kimi K3's MLA kernels, which join keys or queries and write the cache."""

import torch
from torch import Tensor

from pytest_kvguard.inside.conformance.calls.cache import slot_mapping
from pytest_kvguard.inside.conformance.lab import FP8, Lab, Outputs, exact, ints, unwritten

_HEADS, _PAGE = 16, 64


def _call(lab: Lab, name: str, *arguments: Tensor | int | None) -> None:
    lab.call_op(f"fused_kimi_k3_mla_{name}", *arguments)


def _factors(*values: float) -> list[Tensor]:
    return [ints([value], "float32") for value in values]


def _inputs(lab: Lab, tokens: int, *shapes: tuple[int, ...]) -> list[Tensor]:
    return [lab.normal(tokens, *shape, dtype="bfloat16") for shape in shapes]


def prefill(lab: Lab, dtype: str = "bfloat16") -> Outputs:
    pages = lab.pages(_PAGE)
    cache, slots = pages.cache(576, dtype=dtype), slot_mapping(pages)
    *inputs, v = _inputs(lab, len(slots), (_HEADS, 192), (_HEADS, 128), (64,), (512,), (_HEADS, 128))
    outs = [unwritten(len(slots), _HEADS, size, dtype=dtype) for size in (192, 192, 128)]
    if dtype == FP8:
        arguments = (*inputs, v, *outs, cache, slots, *_factors(16, 8, 4, 2))
        _call(lab, "qkv_quant_kv_cache_fp8_insert", *arguments, _PAGE, None, None)
        return {"cache": exact(cache), "joined": exact(torch.cat([out.float() for out in outs], dim=-1))}
    _call(lab, "key_concat_kv_cache_insert", *inputs, outs[1], cache, slots, _PAGE, None, None)
    return {"cache": exact(cache), "keys": exact(outs[1])}


def decode(lab: Lab, dtype: str = "bfloat16") -> Outputs:
    pages = lab.pages(_PAGE)
    cache, slots = pages.cache(576, dtype=dtype), slot_mapping(pages)
    inputs = _inputs(lab, len(slots), (_HEADS, 512), (_HEADS, 64), (512,), (64,))
    query = unwritten(len(slots), _HEADS, 576, dtype=dtype)
    name, factors = ("fp8_insert", _factors(16, 2)) if dtype == FP8 else ("insert", [])
    _call(lab, f"decode_q_concat_kv_cache_{name}", *inputs, query, cache, slots, *factors, _PAGE, None, None)
    return {"cache": exact(cache), "query": exact(query)}


def context(lab: Lab, dtype: str = "bfloat16") -> Outputs:
    plain, rotary, v = _inputs(lab, 21, (_HEADS, 128), (64,), (_HEADS, 128))
    keys, values = (unwritten(21, _HEADS, size, dtype=dtype) for size in (192, 128))
    if dtype == FP8:
        _call(lab, "kv_concat_quant_fp8", plain, rotary, v, keys, values)
        return {"keys": exact(keys), "values": exact(values)}
    _call(lab, "kv_concat", plain, rotary, keys)
    return {"keys": exact(keys)}
