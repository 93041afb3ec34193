"""kvguard catches silent KV-cache bugs in vLLM. Only the names in `__all__` are public."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pytest_kvguard.workloads.schedule import Request, Workload

__all__ = ["Request", "Workload"]


def __getattr__(name: str) -> Any:
    # Every pytest run imports this package, so nothing is loaded until it is asked for.
    if name in __all__:
        from pytest_kvguard.workloads import schedule

        return getattr(schedule, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
