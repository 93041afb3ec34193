"""The lines that a run executed, in coverage.py's own data file. Each case is a context there."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from coverage import Coverage, CoverageData
from coverage.exceptions import CoverageException

from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.reach.statements import first_lines

DATA_FILE = ".coverage"


@dataclass(frozen=True)
class FileReach:
    """Statements go by their first lines."""

    statements: frozenset[int]
    missed: frozenset[int]


def combine(parts: Sequence[Path], into: Path, vllm: Path) -> None:
    """Another machine may have had its vLLM in another folder."""

    def moved(file: str) -> str:
        return str(vllm / file.rpartition(f"/{vllm.name}/")[2])

    whole = CoverageData(no_disk=True)
    try:
        for part in parts:
            data = CoverageData(part)
            data.read()
            whole.update(data, map_path=moved)
        stored = CoverageData(into)
        stored.erase()
        stored.update(whole)
    except CoverageException as error:
        raise SetupError(str(error)) from None


class Measured:
    def __init__(self, data_file: Path) -> None:
        self._coverage = Coverage(str(data_file), config_file=False)
        self._coverage.load()
        self._data = self._coverage.get_data()

    @property
    def contexts(self) -> set[str]:
        return self._data.measured_contexts()

    def of(self, file: Path) -> FileReach:
        try:
            _, statements, _, missed, _ = self._coverage.analysis2(str(file))
        except CoverageException as error:
            raise SetupError(str(error)) from None
        return FileReach(frozenset(statements), frozenset(missed))

    def contexts_by_statement(self, file: Path) -> dict[int, set[str]]:
        starts, found = first_lines(file.read_bytes()), dict[int, set[str]]()
        for line, contexts in self._data.contexts_by_lineno(str(file.resolve())).items():
            found.setdefault(starts.get(line, line), set()).update(contexts)
        return found
