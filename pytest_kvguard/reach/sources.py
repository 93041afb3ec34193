"""Line numbers hold only for the text that they were measured on, so a measurement keeps its digests."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.support import files

FILE = "reach.sha256"


def record(folder: Path, vllm: Path, traced: Iterable[Path]) -> None:
    files.write_atomically(folder / FILE, "".join(f"{_line(file, vllm)}\n" for file in traced))


def require_same(folder: Path, vllm: Path, traced: Iterable[Path]) -> None:
    recorded = set(files.read_text(folder / FILE).splitlines())
    for file in traced:
        if _line(file, vllm) not in recorded:
            raise SetupError(f"{folder} was measured on other code than {file} now holds, or not on it.")


def _line(file: Path, vllm: Path) -> str:
    """As sha256sum writes it."""
    return f"{hashlib.sha256(file.read_bytes()).hexdigest()}  {file.relative_to(vllm)}"
