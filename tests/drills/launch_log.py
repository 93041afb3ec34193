"""A kernel hook that prints the name of each Triton kernel, the first time that it is launched."""

import functools


def register(_kernels):
    from triton.runtime.jit import JITFunction

    announce, run = functools.cache(lambda name: print(f"launched {name}", flush=True)), JITFunction.run

    def announced(function, *args, **kwargs):
        if not kwargs.get("warmup"):
            announce(function.fn.__name__)
        return run(function, *args, **kwargs)

    JITFunction.run = announced
