"""Carries a test's function into one of vLLM's processes, and its result back. Both cross as text."""

import base64
import pickle
import sys
import traceback
from collections.abc import Callable
from typing import Any

import cloudpickle

from pytest_kvguard.domain.errors import SetupError


class FunctionError(Exception):
    """A test's function raised inside the engine, which is unharmed. The message has its traceback."""


def pack(function: Callable[[Any], Any]) -> str:
    """The engine cannot import a test's module, so what the function uses of it goes along."""
    module = sys.modules.get(getattr(function, "__module__", ""))
    if module:
        cloudpickle.register_pickle_by_value(module)
    try:
        return _as_text(function)
    except (pickle.PicklingError, TypeError) as error:
        raise SetupError(f"The function cannot be sent to the engine: {error}") from None
    finally:
        if module:
            cloudpickle.unregister_pickle_by_value(module)


def run(argument: Any, packed: str) -> str:
    try:
        return _as_text((_from_text(packed)(argument), None))
    except Exception:
        return _as_text((None, traceback.format_exc()))


def result(packed: str) -> Any:
    value, failure = _from_text(packed)
    if failure:
        raise FunctionError(failure)
    return value


def _as_text(value: Any) -> str:
    return base64.b64encode(cloudpickle.dumps(value)).decode()


def _from_text(text: str) -> Any:
    return pickle.loads(base64.b64decode(text))
