"""Reading and wrapping vLLM's objects, with errors that name what is missing."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from pytest_kvguard.domain.errors import SetupError


def need(owner: Any, *paths: str) -> Any:
    """The value at the first dotted path that exists."""
    for path in paths:
        try:
            return functools.reduce(getattr, path.split("."), owner)
        except AttributeError:
            continue
    name = getattr(owner, "__name__", type(owner).__name__)
    raise unrecognised(f"{name} has no attribute {' or '.join(paths)}")


def has(owner: Any, *names: str) -> bool:
    return all(hasattr(owner, name) for name in names)


def unrecognised(what: str) -> SetupError:
    return SetupError(
        f"kvguard does not recognise this vLLM: {what}. See docs/extending.md for how to support a fork."
    )


def attributes(owner: Any) -> dict[str, Any]:
    """What an object holds, in its dict or in slots. No property is run."""
    held = dict(getattr(owner, "__dict__", {}))
    for base in type(owner).__mro__:
        for name, value in vars(base).items():
            if inspect.ismemberdescriptor(value) and hasattr(owner, name):
                held[name] = getattr(owner, name)
    return held


def on_device(buffer: Any) -> Any:
    """vLLM wraps some tensors together with a copy on the host."""
    return getattr(buffer, "gpu", buffer)


def around(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Route calls of `owner.name` through `wrapper(original, *args, **kwargs)`."""
    original = need(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)


def after(owner: Any, name: str, callback: Callable[[Any], object]) -> None:
    """Hand each result of `owner.name` to `callback`."""

    def wrapper(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        callback(result)
        return result

    around(owner, name, wrapper)


def returns(value: Any = None) -> Callable[..., Any]:
    """A function that ignores its arguments."""
    return lambda *_args, **_kwargs: value
