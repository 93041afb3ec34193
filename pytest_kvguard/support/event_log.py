"""The files in which an engine's processes keep the events of the latest run. They outlive a crash."""

import functools
import hashlib
import inspect
import json
import shutil
from pathlib import Path
from types import CodeType
from typing import Any

from pydantic import TypeAdapter

from pytest_kvguard.domain.history import Event

SCHEDULER = "scheduler"


class EventLog:
    """The writing side. A file has one writer: the scheduler, or a rank."""

    def __init__(self, folder: Path, writer: str) -> None:
        self._path = _path(folder, writer)

    def clear(self) -> None:
        self._path.unlink(missing_ok=True)

    def add(self, events: list[Event]) -> None:
        if events:
            with self._path.open("a", encoding="utf-8") as file:
                print(json.dumps([vars(event) for event in events]), file=file)


def kept_folder(folder: Path, workload: str) -> Path:
    """The fuzzer's many schedules share one, since each is judged before the next runs."""
    name = "fuzz" if workload.startswith("fuzz ") else workload
    return folder / "events" / hashlib.sha256(name.encode(errors="replace")).hexdigest()[:12]


def keep(folder: Path, workload: str) -> None:
    """For a finding that is made after later runs."""
    kept = kept_folder(folder, workload)
    shutil.rmtree(kept, ignore_errors=True)
    kept.mkdir(parents=True)
    for path in folder.glob("*.events"):
        shutil.copy(path, kept)


def read(folder: Path, rank: int) -> list[Event]:
    """The scheduler's and that rank's, in order."""
    events, reader = [], TypeAdapter(list[Event])
    for path in (_path(folder, SCHEDULER), _path(folder, f"rank{rank}")):
        whole_lines = path.read_text(encoding="utf-8").split("\n")[:-1] if path.exists() else []
        for line in whole_lines:
            events += reader.validate_json(line)
    return sorted(events, key=lambda event: (event.step, event.phase))


def line_of(function: Any) -> tuple[str, ...]:
    """Where it is defined, if that is in Python."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return (line_in(code, code.co_firstlineno),) if code else ()


@functools.cache
def line_in(code: CodeType, number: int) -> str:
    _, in_vllm, inner = code.co_filename.rpartition("/vllm/")
    file = f"vllm/{inner}" if in_vllm else "/".join(Path(code.co_filename).parts[-2:])
    return f"{file}:{number} {code.co_name}"


def _path(folder: Path, writer: str) -> Path:
    return folder / f"{writer}.events"
