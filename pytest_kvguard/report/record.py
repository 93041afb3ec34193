"""report.json."""

import platform
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from pytest_kvguard.checkout import identity
from pytest_kvguard.domain.deployment import Deployment
from pytest_kvguard.domain.record import CaseRecord
from pytest_kvguard.domain.verdict import OUTCOMES
from pytest_kvguard.support import files, installation

NO_ENGINE_RAN = "No engine ran, so nothing was checked."
NOT_ENDED = "This run has not ended: it is still going, or it was killed."
_LIMIT = 1024 * files.MEBIBYTE
_PACKAGES = ("vllm", "torch", "triton", "flashinfer-python", "transformers", "lm-eval", "pytest-kvguard")


class Report(BaseModel, serialize_by_alias=True):
    """One run, one shard of a run, or shards merged. Older reports have None for what they lack."""

    schema_version: Literal[1] = Field(alias="schema")
    environment: dict[str, Any]
    shard: tuple[int, int] | None = None
    matrix: str = ""  # a hash of the ids of the selected cases, in all the shards
    asks: str | None = None  # in a sharded run, likewise of the selected tests and what each asks
    seed: int | None = None
    waive: list[str] | None = None  # by the command line
    workloads: list[str] = []  # if the command line chose some
    planned: list[str] = []
    deselected: int = 0  # cases that -k, --lf or the like kept out of `planned`
    fault: str | None = None
    deployment: Deployment | None = None  # the line of --kvguard-serve
    warnings: list[str] = []
    problems: list[str] = []  # what turns the run red, apart from its cases
    cases: list[CaseRecord]

    @property
    def unfinished(self) -> list[str]:
        finished = {case.id for case in self.cases}
        return [case_id for case_id in self.planned if case_id not in finished]

    @property
    def is_red(self) -> bool:
        return bool(self.problems or self.unfinished) or any(case.is_red for case in self.cases)

    @property
    def totals(self) -> str:
        counts: dict[str, int] = dict.fromkeys(OUTCOMES, 0)
        for case in self.cases:
            counts[case.outcome] += 1
        counts |= {"unfinished": len(self.unfinished), "deselected": self.deselected}
        return ", ".join(f"{count} {name}" for name, count in counts.items() if count) or "no cases"

    @property
    def commit(self) -> str | None:
        """vLLM's, in short."""
        if not (commit := self.environment.get("vllm_commit")):
            return None
        return str(commit)[:9] + (
            " with uncommitted changes" if self.environment.get("vllm_uncommitted") else ""
        )

    @property
    def versions(self) -> dict[str, Any]:
        flags = ("vllm_tested", "vllm_uncommitted")
        return {
            name: value for name, value in self.environment.items() if name not in flags and value is not None
        }

    @property
    def setting(self) -> str:
        """The release and the devices, in one line."""
        line = f"vLLM {self.environment.get('vllm')}"
        if "vllm_uncommitted" in self.environment:  # a checkout
            line += f" at {self.commit}"
        if not self.environment.get("vllm_tested", True):
            line += " (a release that kvguard is untested on)"
        devices = sorted({case.device for case in self.cases if case.device})
        line += f" on {', '.join(devices) or 'no device'}"
        if self.fault:
            line += f", with the fault {self.fault} injected"
        return line


def environment() -> dict[str, Any]:
    return {
        **{name: installation.version(name) for name in _PACKAGES},
        **identity.describe(),
        "python": platform.python_version(),
        "vllm_tested": str(installation.vllm_release()) in installation.TESTED_RELEASES,
    }


def file_of(path: Path) -> Path:
    """A report may be named by its folder."""
    return path / "report.json" if path.is_dir() else path


def load(path: Path) -> Report:
    file = file_of(path)
    return files.parse(Report, files.read_text(file, _LIMIT), file)
