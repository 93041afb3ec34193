"""Makes transformers round keys and values as a quantised cache does."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import transformers
from torch import Tensor

from pytest_kvguard.domain.engine import Rounding
from pytest_kvguard.domain.errors import SetupError

Round = Callable[[Tensor], Tensor]

_E4M3, _E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
# A generated model's scales are powers of two near this one, and so all round alike.
_SCALE = 1 / 8


def _fp8(values: Tensor, scale: Tensor | float = _SCALE, dtype: torch.dtype = _E4M3) -> Tensor:
    largest = torch.finfo(dtype).max
    return ((values.float() / scale).clamp(-largest, largest).to(dtype).float() * scale).to(values.dtype)


def _scales(values: Tensor, largest: float) -> Tensor:
    return (values.float().abs().amax(-1, keepdim=True) / largest).clamp(min=1e-6)


def _fp8_by_head(values: Tensor) -> Tensor:
    return _fp8(values, _scales(values, torch.finfo(_E4M3).max))


def _integers_by_head(values: Tensor, largest: int) -> Tensor:
    scales = _scales(values, largest)
    return ((values.float() / scales).round() * scales).to(values.dtype)


_ROUNDS: dict[str, Round] = {
    "fp8": _fp8,
    "fp8_e4m3": _fp8,
    "fp8_inc": _fp8,
    "fp8_e5m2": functools.partial(_fp8, dtype=_E5M2),
    "fp8_ds_mla": _fp8,  # its own scales are powers of two as well
    "fp8_per_token_head": _fp8_by_head,
    "int8_per_token_head": functools.partial(_integers_by_head, largest=127),
}
# Formats whose names start so have three or four bits. `_COARSE` is no copy of them, but loses about as much.
_COARSE_FAMILIES = ("int4", "mxfp4", "nvfp4", "octave", "turboquant", "ultraquant")
_COARSE = functools.partial(_integers_by_head, largest=7)


def round_for(cache: str) -> Round:
    """To guess at four bits for an unknown format would pass off a real error as its noise."""
    if cache in _ROUNDS:
        return _ROUNDS[cache]
    if cache.startswith(_COARSE_FAMILIES):
        return _COARSE
    raise SetupError(
        f"kvguard does not know how a cache in {cache!r} rounds, so it has no reference for its logprobs. "
        f"Leave that check out, or use one of {', '.join(_ROUNDS)}."
    )


@contextlib.contextmanager
def applied(model: Any, rounding: Rounding | None) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if rounding:
            narrow = round_for(rounding.cache)
            latents = [module for name, module in model.named_modules() if name.endswith(".kv_a_layernorm")]
            for norm in latents:
                stack.enter_context(norm.register_forward_hook(lambda _norm, _inputs, latent: narrow(latent)))
            stack.enter_context(_rounding_attention(narrow, rounding, bool(latents), _tower(model)))
        yield


def _tower(model: Any) -> set[Any]:
    """The modules that encode images. They have no cache."""
    config = getattr(model.config, "vision_config", None)
    return {module for module in model.modules() if config and getattr(module, "config", None) is config}


def _rounding_attention(narrow: Round, rounding: Rounding, has_latents: bool, tower: set[Any]) -> Any:
    functions = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS

    def attend(
        name: str, module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        original = sdpa if name == "sdpa" else sys.modules[type(module).__module__].eager_attention_forward
        if module in tower:
            return original(module, query, key, value, *args, **kwargs)
        if rounding.has_fp8_query:
            query = _fp8(query)
        if not has_latents:
            key, value = narrow(key), narrow(value)
        elif rounding.cache != "fp8_ds_mla":  # which keeps the rotary key as it is
            plain, rotary = key.tensor_split([module.qk_nope_head_dim], dim=-1)
            key = torch.cat([plain, narrow(rotary)], dim=-1)
        return original(module, query, key, value, *args, **kwargs)

    sdpa = functions["sdpa"]
    wrapped = {name: functools.partial(attend, name) for name in ("eager", "sdpa")}
    return mock.patch.dict(transformers.AttentionInterface._global_mapping, wrapped)
