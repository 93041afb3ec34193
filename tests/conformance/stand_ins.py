"""What plays the real GPU in a rehearsal. Each hook runs in a fork of the virtual GPU."""

import contextlib
import dataclasses
import os

import torch

from pytest_kvguard.domain.errors import KernelRuleError
from pytest_kvguard.inside.conformance.calls import (
    cache,
    flash_attention,
    flex,
    mla,
    model_ops,
)
from pytest_kvguard.inside.conformance.lab import Pages
from pytest_kvguard.support.patching import around, returns


def _with_late_copies():
    def copy(original, target, source, non_blocking=False):
        if non_blocking and source.is_pinned():
            return pending.append((target, source))
        return original(target, source)

    def synchronize():
        while pending:
            torch.Tensor.copy_(*pending.pop())

    pending = []
    around(torch.Tensor, "copy_", copy)
    vars(torch.cuda).update(synchronize=synchronize, _sleep=returns())


def right():
    _with_late_copies()


def one_wrong_token():
    """The newest token of the longest request holds what its neighbour does."""

    def spoilt(original, pages, *entry, dtype):
        values = original(pages, *entry, dtype=dtype)
        *_, neighbour, newest = pages.slots(0)
        values.flatten(0, 1)[newest] = values.flatten(0, 1)[neighbour]
        return values

    around(Pages, "cache", spoilt)


def _fail(error):
    def kernel(*_args, **_kwargs):
        raise error

    return kernel


def wrong_in_many_ways():
    """Each kernel has a fault of its own, and CUDA's graphs run as they are captured."""

    def lenient(original, *args, **settings):
        return original(*args, **{**settings, "slots_dtype": "int64"})

    def ignores_schedule(original, *args, **settings):
        return original(*args, **{**settings, "scheduled_for": None})

    def drops_queries(original, *args, max_query=None, **settings):
        out = original(*args, **settings)["out"]
        out.values[max_query or len(out.values) :] = 0
        return {"out": out}

    def widened(original, *args, **settings):
        return {"out": dataclasses.replace(original(*args, **settings)["out"], dtype="float32")}

    def fails_as(on_illegal):
        def call(original, lab, **settings):
            with contextlib.suppress(KernelRuleError):
                return original(lab, **settings)
            return lab.call(on_illegal)

        return call

    around(cache, "reshape_and_cache_flash", lenient)
    around(cache, "gather", fails_as(os.abort))
    around(flex, "paged", fails_as(_fail(TypeError("unexpected keyword argument"))))
    around(flash_attention, "paged", drops_queries)
    around(mla, "flash_mla", ignores_schedule)
    around(model_ops, "concat_mla_q", widened)
    cache.concat_and_cache_mla = lambda lab, **_: lab.call(_fail(RuntimeError("pages must hold 64 tokens")))
    model_ops.concat_mla_k = lambda lab: lab.call(os.abort)
    model_ops.token_logprobs = lambda lab: lab.call("vllm.no_such_module:kernel")
    _with_late_copies()
    torch.cuda.graph = lambda _graph: contextlib.nullcontext()
