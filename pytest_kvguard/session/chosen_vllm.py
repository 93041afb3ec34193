"""Follows --kvguard-vllm before any conftest can import vLLM."""

import contextlib
from pathlib import Path

import pytest

from pytest_kvguard import options
from pytest_kvguard.checkout import choice
from pytest_kvguard.domain.errors import SetupError

_IS_FOLLOWED = pytest.StashKey[bool]()


def follow(config: pytest.Config, typed: list[str]) -> None:
    """An empty or repeated option is refused later, with the others."""
    if len(typed) != 1 or not typed[0].strip() or _IS_FOLLOWED in config.stash:
        return
    config.stash[_IS_FOLLOWED] = True
    undo = contextlib.ExitStack()
    config.add_cleanup(undo.close)
    try:
        undo.enter_context(choice.using(typed[0]))
    except SetupError as error:
        raise pytest.UsageError(f"kvguard: {options.flag('vllm')}: {error}") from None


def skip_conftest_of_vllms_tests(config: pytest.Config) -> None:
    """With no paths pytest loads tests/conftest.py, which needs all that vLLM's own tests do."""
    parsed = config.known_args_namespace
    if not parsed.file_or_dir and (package := choice.package_around(config.invocation_params.dir)):
        parsed.file_or_dir = [str(Path(package, "__init__.py"))]
