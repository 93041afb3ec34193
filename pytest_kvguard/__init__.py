"""kvguard catches silent KV-cache bugs in vLLM. Only the names in `__all__` are public."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pytest_kvguard.domain.schedule import Adapter, Request, Workload

__all__ = ["Adapter", "Request", "Workload"]

# Modules that an earlier release had elsewhere. Users' tests and installed entry points may name them.
_MOVED = {
    "cli": "tools.cli",
    "errors": "domain.errors",
    "examiner": "session.examiner",
    "faults": "inside.faults",
    "faults.catalogue": "matrix.faults",
    "files": "support.files",
    "findings": "domain.findings",
    "installation": "support.installation",
    "journal": "support.journal",
    "kv_engine": "session.kv_engine",
    "matrix.settings": "domain.settings",
    "patching": "support.patching",
    "probe": "inside.probe",
    "snapshot": "domain.snapshot",
    "virtual_gpu.shortcuts": "virtual_gpu.interpreter",
    "workloads.schedule": "domain.schedule",
}


class _MovedModules:
    """An import finder and loader."""

    def find_spec(self, name: str, *_where: Any) -> ModuleSpec | None:
        package, _, module = name.partition(".")
        return ModuleSpec(name, self) if package == __name__ and module in _MOVED else None  # type: ignore[arg-type]

    def create_module(self, _spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        moved_to = _MOVED[module.__name__.partition(".")[2]]
        sys.modules[module.__name__] = importlib.import_module(f"{__name__}.{moved_to}")


sys.meta_path.append(_MovedModules())


def __getattr__(name: str) -> Any:
    # Every pytest run imports this package, so nothing is loaded until it is asked for.
    if name in __all__:
        from pytest_kvguard.domain import schedule

        return getattr(schedule, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
