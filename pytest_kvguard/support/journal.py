"""What the probe is told, and the files through which it answers. Files outlive a failed start."""

import json
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.domain.findings import Finding
from pytest_kvguard.domain.snapshot import CoreState, State
from pytest_kvguard.support.raised import Raised as Raised

PROBE_VARIABLE = "KVGUARD_PROBE"
BackendKind = Literal["attention", "MLA prefill"]


class ProbeConfig(BaseModel, frozen=True):
    """What the probe is told, through an environment variable that vLLM's processes inherit."""

    folder: Path
    fault: str | None = None
    fault_rank: int | None = None
    fit: bool = False  # leave just enough memory for `fit_length`
    refit: bool = False
    fit_length: int | None = None
    spare_tokens: int | None = None  # caps the pool at one full-length request and this many more
    spare_blocks: int = 0  # and as many blocks more
    is_generated: bool = False  # the model is kvguard's own, so the probe gives it what its files cannot
    audits_memory: bool = False
    is_exact: bool = False  # a tiny model on the virtual GPU, whose kernels' rounding is known
    meeting_folder: Path | None = None  # where data-parallel replicas find each other


class BackendLoad(BaseModel):
    """vLLM imported a backend to consider it, or failed to."""

    kind: BackendKind
    name: str
    failure: Raised | None = None


class KernelFault(BaseModel):
    """A Triton kernel stopped on the virtual GPU."""

    rule: str
    message: str
    callers: str  # the end of Python's stack at the launch


class Entry(BaseModel):
    """One line of a journal. It sets one field."""

    state: State | None = None
    core: CoreState | None = None
    finding: Finding | None = None
    raised: Raised | None = None
    not_covered: str | None = None
    fault_fired: bool = False
    backend: BackendLoad | None = None
    missing_kernel: str | None = None
    failed_build: str | None = None
    kernel_fault: KernelFault | None = None


def write(folder: Path, writer: str, entry: Entry) -> None:
    with (folder / f"{writer}.jsonl").open("a", encoding="utf-8") as file:
        file.write(entry.model_dump_json(exclude_defaults=True) + "\n")


def _parse(line: bytes, path: Path) -> Entry:
    try:
        return Entry.model_validate(json.loads(line))
    except ValueError:
        raise SetupError(f"{path} is damaged, as when its disk fills up. Make room in TMPDIR.") from None


class Journal:
    """The reading side."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._offsets: dict[Path, int] = {}
        self._entries: list[Entry] = []

    def entries(self) -> list[Entry]:
        for path in sorted(self._folder.glob("*.jsonl")):
            with path.open("rb") as file:
                file.seek(self._offsets.get(path, 0))
                for line in file:
                    if line.endswith(b"\n"):  # a killed writer may leave half a line
                        self._entries.append(_parse(line, path))
                        self._offsets[path] = self._offsets.get(path, 0) + len(line)
        return self._entries

    def ranks(self) -> list[list[State]]:
        states = [entry.state for entry in self.entries() if entry.state]
        ranks = sorted({state.rank for state in states})
        return [[state for state in states if state.rank == rank] for rank in ranks]

    def core(self) -> CoreState:
        parts = [entry.core for entry in self.entries() if entry.core]
        return CoreState(
            **{
                name: [copy for part in parts for copy in getattr(part, name)]
                for name in CoreState.model_fields
            }
        )

    def findings(self) -> list[Finding]:
        return [entry.finding for entry in self.entries() if entry.finding]

    def first_raised(self) -> Raised | None:
        """One process's failure makes the others fail too."""
        failures = [entry.raised for entry in self.entries() if entry.raised]
        return min(failures, key=lambda raised: raised.at, default=None)

    def backend_loads(self) -> list[BackendLoad]:
        return [entry.backend for entry in self.entries() if entry.backend]

    def missing_kernels(self) -> list[str]:
        return [entry.missing_kernel for entry in self.entries() if entry.missing_kernel]

    def failed_builds(self) -> list[str]:
        return [entry.failed_build for entry in self.entries() if entry.failed_build]

    def kernel_faults(self) -> list[KernelFault]:
        return [entry.kernel_fault for entry in self.entries() if entry.kernel_fault]

    def not_covered(self) -> list[str]:
        return list(dict.fromkeys(entry.not_covered for entry in self.entries() if entry.not_covered))

    def fault_fired(self) -> bool:
        return any(entry.fault_fired for entry in self.entries())
