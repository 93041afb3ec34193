"""The only reader of vLLM's internals."""

import functools
import os

ENVIRONMENT_VARIABLE = "KVGUARD_PROBE"


def register() -> None:
    """vLLM calls this in each of its processes. It does nothing unless kvguard started the engine."""
    if config := os.environ.get(ENVIRONMENT_VARIABLE):
        _install_once(config)


@functools.cache
def _install_once(config: str) -> None:
    from pytest_kvguard.probe import hooks

    hooks.install(config)
