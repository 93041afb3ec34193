"""Builds the virtual GPU with a watch on each reference, for a fork server to preload.

It logs which references are registered and which are called. Each call must also suit the signature of
the real function that the reference replaced. Compiled ops need no such check: torch holds their schemas.
"""

import functools
import inspect
import os
import pkgutil
import sys
from typing import NoReturn

from pytest_kvguard import virtual_gpu


def _log(line):
    with open(os.environ["SPY_LOG"], "a") as file:  # noqa: PTH123
        print(line, file=file)


def _is_reference(stand_in):
    """The others stand in for the driver, or only refuse."""
    only_refuses = getattr(stand_in, "__annotations__", {}).get("return") is NoReturn
    return "virtual_gpu.kernels" in getattr(stand_in, "__module__", "") and not only_refuses


def _watched(reference, real=None):
    name = f"{reference.__module__}:{reference.__qualname__}"  # it may stand under several of vLLM's names
    _log(f"registered {name}")

    @functools.wraps(reference)
    def call(*args, **kwargs):
        _log(f"called {name}")
        if real:
            inspect.signature(real).bind(*args, **kwargs)
        return reference(*args, **kwargs)

    return call


def _watch(name, reference, real):
    if inspect.isclass(reference):
        methods = {
            method: _watched(getattr(reference, method), getattr(real, method))
            for method in ("__init__", "plan", "run")
            if hasattr(real, method) and inspect.isfunction(getattr(reference, method, None))
        }
        return type(reference.__name__, (reference,), methods)
    if inspect.isfunction(reference):
        watched = _watched(reference, real)
        if name.endswith(":flex_attention_compiled"):  # its trials go straight to it, as they need no vLLM
            setattr(sys.modules[reference.__module__], reference.__name__, watched)
        return watched
    launch = _watched(reference[(1,)], real.fn)  # a Triton kernel

    class Launcher:
        def __getitem__(self, _grid):
            return launch

    return Launcher()


def install():
    import torch

    from pytest_kvguard.virtual_gpu.kernels.registry import Kernels

    plain_op, plain_replace = Kernels.op, Kernels.replace

    def op(kernels, name, reference):
        namespace, short_name = name.split("::")
        if hasattr(getattr(torch.ops, namespace), short_name):
            plain_op(kernels, name, _watched(reference) if _is_reference(reference) else reference)

    def replace(kernels, name, reference, **options):
        try:
            real = pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            return
        if name.endswith(":flashinfer_xqa_batch_decode_with_kv_cache"):  # a lazy import that takes anything
            real = pkgutil.resolve_name("flashinfer.decode:xqa_batch_decode_with_kv_cache")
        watched = _watch(name, reference, real) if _is_reference(reference) else reference
        plain_replace(kernels, name, watched, **options)

    Kernels.op, Kernels.replace = op, replace
    virtual_gpu.install(tuple(map(int, os.environ["SPY_CAPABILITY"].split())))
