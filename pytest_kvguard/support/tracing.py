"""Notes which of vLLM's lines run in this process, for `kvguard reach` and the fuzzer."""

import linecache
import os
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import BaseModel

from pytest_kvguard.support import installation

if TYPE_CHECKING:
    from coverage import Coverage

VARIABLE = "KVGUARD_TRACING"
CASE_VARIABLE = "KVGUARD_CASE"
ON_IMPORT = ""  # the context of what a fork server runs, once for all its cases

_coverage: "Coverage | None" = None
_files: set[str] = set()
_taken: dict[str, set[int]] = {}
_GUIDE_THE_FUZZER = ("v1/core", "v1/worker", "v1/attention", "v1/*kv_offload", "distributed/kv_transfer")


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
        tracing = Tracing.model_validate_json(Path(os.environ[VARIABLE]).read_bytes())
        _files.update(tracing.files)
        _coverage = _started(tracing.files, str(tracing.data_file))
    _coverage.switch_context(os.environ.get(CASE_VARIABLE, ON_IMPORT))


def _started(include: list[str], data_file: str | None) -> "Coverage":
    from coverage import Coverage

    coverage = Coverage(data_file, data_suffix=bool(data_file), config_file=False, include=include)
    coverage.set_option("run:core", "ctrace")  # sys.monitoring tells of a line once, so only for one case
    coverage.set_option("run:disable_warnings", ["no-data-collected"])
    coverage.start()
    return coverage


def note(lines: Mapping[str, Sequence[int]]) -> None:
    """Those of a Triton kernel, which Python does not run."""
    if _coverage and _files:
        real = {os.path.realpath(file): numbers for file, numbers in lines.items()}
        _coverage.get_data().add_lines({file: real[file] for file in real.keys() & _files})


def save() -> None:
    """An engine's processes are killed, so each saves before it answers."""
    if _coverage and _files:
        _coverage.save()


def take_new_lines() -> list[str]:
    """Each goes by its text and that of the line before, which outlast an edit elsewhere in the file."""
    global _coverage
    vllm = installation.vllm_source()
    _coverage = _coverage or _started([f"{vllm}/{folder}/*" for folder in _GUIDE_THE_FUZZER], None)
    data, names = _coverage.get_data(), []
    for file in data.measured_files():
        new = set(data.lines(file) or ()) - _taken.setdefault(file, set())
        _taken[file] |= new
        for line in new:
            text = linecache.getline(file, line - 1) + linecache.getline(file, line)
            names.append(f"{Path(file).stem} {zlib.crc32(text.encode()):08x}")
    return names
