"""Notes which of vLLM's lines run in this process, if `kvguard reach` asked for that."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import BaseModel

if TYPE_CHECKING:
    from coverage import Coverage

VARIABLE = "KVGUARD_TRACING"
CASE_VARIABLE = "KVGUARD_CASE"
ON_IMPORT = ""  # the context of what a fork server runs, once for all its cases

_coverage: "Coverage | None" = None
_files: set[str] = set()


class Tracing(BaseModel):
    """What to trace. Each process adds a suffix of its own to `data_file`."""

    data_file: Path
    files: list[str]


def start() -> None:
    """Or goes on, in a fork. From here the lines count for the case that the environment names."""
    global _coverage
    if VARIABLE not in os.environ:
        return
    if _coverage is None:
        _coverage = _started(Tracing.model_validate_json(Path(os.environ[VARIABLE]).read_bytes()))
    _coverage.switch_context(os.environ.get(CASE_VARIABLE, ON_IMPORT))


def _started(tracing: Tracing) -> "Coverage":
    from coverage import Coverage

    _files.update(tracing.files)
    coverage = Coverage(str(tracing.data_file), data_suffix=True, config_file=False, include=tracing.files)
    coverage.set_option("run:core", "ctrace")  # sys.monitoring tells of a line once, so only for one case
    coverage.set_option("run:disable_warnings", ["no-data-collected"])
    coverage.start()
    return coverage


def note(lines: Mapping[str, Sequence[int]]) -> None:
    """Those of a Triton kernel, which Python does not run."""
    if _coverage:
        real = {os.path.realpath(file): numbers for file, numbers in lines.items()}
        _coverage.get_data().add_lines({file: real[file] for file in real.keys() & _files})


def save() -> None:
    """An engine's processes are killed, so each saves before it answers."""
    if _coverage:
        _coverage.save()
