"""The table of the kinds of KV group. A group of any other kind is a gap in every check."""

import importlib

from pytest_kvguard.kinds.kind import Kind

_MODULES = (
    "full",
    "sliding",
    "draft_window",
    "chunked_local",
    "state",
)
_KINDS: list[Kind] = [importlib.import_module(f"{__name__}.{module}").KIND for module in _MODULES]
KINDS = {kind.name: kind for kind in _KINDS}


def of_class(name: str) -> Kind | None:
    return next((kind for kind in KINDS.values() if name in kind.classes), None)


def why_unknown(name: str) -> str:
    known = ", ".join(known for kind in KINDS.values() for known in kind.classes)
    return f"its kind, {name}, is unknown to kvguard, which knows {known} (docs/extending.md)"
