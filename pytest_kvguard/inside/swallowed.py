"""Notes in the journal what vLLM catches, and then carries on from or reports only in outline."""

import contextlib
import functools
import os
import pkgutil
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pytest_kvguard.domain.errors import KernelBuildError, KernelFaultError, MissingKernelError
from pytest_kvguard.inside import debugger
from pytest_kvguard.support import journal, logs
from pytest_kvguard.support.journal import BackendKind, BackendLoad, Entry, KernelFault
from pytest_kvguard.support.patching import around
from pytest_kvguard.support.raised import Raised

# For each kind of backend, the enum that imports one, and the class that judges a configuration.
_BACKEND_CLASSES: dict[BackendKind, tuple[str, str]] = {
    "attention": (
        "vllm.v1.attention.backends.registry:AttentionBackendEnum",
        "vllm.v1.attention.backend:AttentionBackend",
    ),
    "MLA prefill": (
        "vllm.v1.attention.backends.mla.prefill.registry:MLAPrefillBackendEnum",
        "vllm.v1.attention.backends.mla.prefill.base:MLAPrefillBackend",
    ),
}
_SEPARATE_CORE = "vllm.v1.engine.core:EngineCoreProc"
_CALLERS_SHOWN = 6
Note = Callable[[Entry], None]


@functools.cache
def install(folder: Path) -> None:
    """Once in a process, whose forks inherit it. It only adds evidence, so what vLLM lacks is passed over."""

    def note(entry: Entry) -> None:
        journal.write(folder, f"process{os.getpid()}", entry)

    logs.dump_stacks_on_signal()
    _watch_missing_kernels(note)
    _watch_device(note)
    for kind, (registry, base) in _BACKEND_CLASSES.items():
        if _has(registry, "get_class"):
            _watch_imports(pkgutil.resolve_name(registry), kind, note)
        if _has(base, "validate_configuration"):
            _watch_validation(pkgutil.resolve_name(base), kind, note)
    for method in ("__init__", "run_busy_loop"):
        if _has(_SEPARATE_CORE, method):
            _watch_failures(pkgutil.resolve_name(_SEPARATE_CORE), method, note)


def _has(owner: str, method: str) -> bool:
    with contextlib.suppress(ImportError, AttributeError):
        return hasattr(pkgutil.resolve_name(owner), method)
    return False


def _watch_missing_kernels(note: Note) -> None:
    note_once = functools.cache(lambda kernel: note(Entry(missing_kernel=kernel)))

    def create(original: Callable[..., None], error: Exception, kernel: str) -> None:
        note_once(kernel)
        original(error, kernel)

    around(MissingKernelError, "__init__", create)


def _watch_device(note: Note) -> None:
    noted: set[str] = set()

    def failed_build(original: Callable[..., None], error: Exception, message: str) -> None:
        original(error, message)
        with contextlib.suppress(OSError):  # a full disk may be why it failed
            note(Entry(failed_build=message))

    def fault(original: Callable[..., None], error: KernelFaultError, message: str) -> None:
        original(error, message)
        if error.rule not in noted:  # a race comes back at every step
            noted.add(error.rule)
            note(Entry(kernel_fault=KernelFault(rule=error.rule, message=message, callers=_callers())))

    around(KernelBuildError, "__init__", failed_build)
    around(KernelFaultError, "__init__", fault)


def _callers() -> str:
    """Without the layers between vLLM and a kernel."""
    frames = [
        (frame, line)
        for frame, line in traceback.walk_stack(None)
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in ("pytest_kvguard", "torch", "triton")
    ]
    return "".join(traceback.StackSummary.extract(iter(frames), limit=_CALLERS_SHOWN).format()).rstrip()


def _watch_imports(registry: Any, kind: BackendKind, note: Note) -> None:
    def get_class(original: Callable[..., Any], backend: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            loaded = original(backend, *args, **kwargs)
        except Exception as error:
            note(Entry(backend=BackendLoad(kind=kind, name=backend.name, failure=Raised.of(error))))
            raise
        note(Entry(backend=BackendLoad(kind=kind, name=backend.name)))
        return loaded

    around(registry, "get_class", get_class)


def _watch_validation(base: Any, kind: BackendKind, note: Note) -> None:
    """A backend may import more as it judges a configuration."""
    original = getattr(base.validate_configuration, "__func__", None)
    if original is None:  # not a class method
        return

    @functools.wraps(original)
    def validate(backend: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(backend, *args, **kwargs)
        except (ImportError, OSError) as error:
            note(Entry(backend=BackendLoad(kind=kind, name=backend.get_name(), failure=Raised.of(error))))
            raise

    base.validate_configuration = classmethod(validate)


def _watch_failures(core: Any, method: str, note: Note) -> None:
    """Of a separate core, the front end says only that it failed."""

    def watched(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except Exception as error:
            note(Entry(raised=Raised.of(error)))
            debugger.after_crash(error)
            raise

    around(core, method, watched)
