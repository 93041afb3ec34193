"""Lets torch.compile trace a model, so that vLLM cuts it into piecewise graphs as it does by default."""

import contextlib
import functools
import os
import pkgutil
import weakref
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from pytest_kvguard.domain.errors import NotRunError
from pytest_kvguard.support.patching import around, returns
from pytest_kvguard.virtual_gpu import tensors

_WRAPPER = "vllm.compilation.wrapper:TorchCompileWithNoGuardsWrapper"
_traced: weakref.WeakSet[Any] = weakref.WeakSet()


def enable(backend: str) -> None:
    """For this process and its forks. Dynamo traces, and no compiler follows it."""
    from vllm.platforms import current_platform

    if backend not in ("", "eager"):
        raise NotRunError(f"torch.compile's backend {backend} needs a real GPU")
    if os.environ.pop("TORCHDYNAMO_DISABLE", None) is None:
        return  # a script's earlier engine has enabled it
    os.environ["VLLM_DISABLE_COMPILE_CACHE"] = "1"  # a real GPU's run must never find these
    torch._dynamo.config.disable = False
    type(current_platform).simple_compile_backend = "eager"
    vars(torch.cuda).update(get_rng_state=returns(torch.get_rng_state()), set_rng_state=returns())
    for module in (torch.cuda, torch.accelerator):
        for name, value in list(vars(module).items()):
            if callable(value) and not isinstance(value, type) and _is_ours(value):
                setattr(module, name, _distinct(value))
    wrapper = pkgutil.resolve_name(_WRAPPER)
    for name in ("__call__", "aot_compile"):
        around(wrapper, name, _call_compiled)


def _is_ours(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith("pytest_kvguard")


def _distinct(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo knows torch's functions by identity, so no two names may share a stand-in."""
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


def _call_compiled(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """Dynamo must not trace the virtual GPU's own code. vLLM has it trace a model once, at its first call."""
    with contextlib.ExitStack() as stack:
        if torch.overrides._get_current_function_mode():
            stack.enter_context(torch.overrides._pop_mode_temporarily())
        if model not in _traced:
            _traced.add(model)
            tracing = stack.enter_context(contextlib.ExitStack())
            tracing.enter_context(_torch_as_shipped())
            stack.enter_context(_after_tracing(tracing.close))  # that call goes on to run the model
        return original(model, *args, **kwargs)


@contextlib.contextmanager
def _after_tracing(action: Callable[[], None]) -> Iterator[None]:
    callbacks = torch._dynamo.callback.callback_handler
    callback = callbacks.register_end_callback(lambda _compilation: action())
    try:
        yield
    finally:
        callbacks.remove_end_callback(callback)


@contextlib.contextmanager
def _torch_as_shipped() -> Iterator[None]:
    wrapped = [*((torch, name) for name in (*tensors.FACTORIES, "bmm")), (torch.nn.functional, "linear")]
    with contextlib.ExitStack() as stack:
        for owner, name in wrapped:
            stack.enter_context(mock.patch.object(owner, name, getattr(owner, name).__wrapped__))
        for name, method in list(vars(torch.Tensor).items()):
            if _is_ours(method):
                stack.enter_context(mock.patch.object(torch.Tensor, name, getattr(torch._C.TensorBase, name)))
        torch._dynamo.trace_rules.clear_lru_cache()  # it may have taken the stand-ins for torch's own
        yield
