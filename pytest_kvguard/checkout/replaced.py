"""Which of a checkout's changes lie in Python that the virtual GPU replaces, and so never runs."""

import inspect
from pathlib import Path
from typing import Any

from pytest_kvguard.support import installation

_ORIGINALS: list[Any] = []


def note(original: Any) -> None:
    original = inspect.unwrap(original) if callable(original) else None
    is_python = inspect.isfunction(original) or inspect.isclass(original)
    if is_python and original.__module__.startswith("vllm."):
        _ORIGINALS.append(original)


def changed() -> list[str]:
    """The names of those whose text the installed wheel lacks."""
    package = installation.vllm_folder()
    wheel = (package / "_version.py").resolve().parent
    if wheel == installation.source_of(package):
        return []
    names = []
    for original in _ORIGINALS:
        file = Path(inspect.getfile(original))
        if file.is_relative_to(package) and not _holds(wheel / file.relative_to(package), original):
            names.append(f"{original.__module__}.{original.__qualname__}")
    return sorted(set(names))


def _holds(file: Path, original: Any) -> bool:
    return file.is_file() and inspect.getsource(original) in file.read_text(encoding="utf-8")
