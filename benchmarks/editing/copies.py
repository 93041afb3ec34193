"""Runs cases on an edited copy of vLLM."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_kvguard.domain.findings import errors
from pytest_kvguard.reach import areas, sources
from pytest_kvguard.report import record
from pytest_kvguard.report.text import first_line
from pytest_kvguard.support import installation

FOUND, CRASHED, SURVIVED, UNREACHED = OUTCOMES = (
    "Caught by a finding",
    "Only a crash, hang or error",
    "Survived",
    "Never reached",
)
_STALL_SECONDS = 60
_WARM = Path(__file__).with_name("warm")


@dataclass(frozen=True)
class Ending:
    outcome: str
    green: Sequence[str] = ()  # the cases that ran and were not red
    case: str = ""  # the red one
    why: str = ""
    seconds: float = 0
    is_doubtful: bool = False  # an error or a hang, which the machine may have caused


def require_whole_and_green(reached: Path) -> None:
    """Of the output of `kvguard reach`."""
    vllm, report = installation.vllm_folder().resolve(), record.load(reached)
    sources.require_same(
        reached, vllm, [file for each in areas.files_by_area(vllm).values() for file in each]
    )
    if report.is_red or report.deselected or report.shard:
        raise SystemExit(f"{reached} must be of a whole suite that was green: {report.totals}.")


class Copy:
    """Of the installed vLLM, made of links. An edited file takes its link's place."""

    def __init__(self, folder: Path, suite: str, reached: Path | None = None) -> None:
        """`reached` has the suite's report with no edit, whose known failures are then not taken for news."""
        self._folder, self._suite = folder.absolute(), suite
        unedited = record.load(reached).cases if reached else []
        self._usual = {(case.id, each.cause, each.workload) for case in unedited for each in case.findings}
        self._original, self._package = installation.vllm_folder(), self._folder / "vllm"
        shutil.rmtree(self._package, ignore_errors=True)
        shutil.copytree(self._original, self._package, copy_function=os.symlink)
        self._servers = tempfile.mkdtemp(prefix="kvguard-")  # they remove it when this process ends

    def run(
        self,
        edits: Mapping[str, bytes],
        cases: Sequence[str],
        options: Sequence[str] = ("-x",),
        is_warm: bool = False,
    ) -> Ending:
        """Of the suite's cases, those that are named, or else all.

        A warm run imports nothing anew. Its edits must keep each function's first line and free variables,
        and lie in code that no import runs.
        """
        started, report = time.monotonic(), self._folder / "report"
        command = [sys.executable, "-P", "-m", "pytest", "-p", "kvguard", "-p", "no:cacheprovider", *options]
        command += [
            f"--kvguard-suite={self._suite}",
            "--kvguard-device=virtual",
            f"--kvguard-report={report}",
        ]
        command += [f"--kvguard-timeout={_STALL_SECONDS}", *(f"--kvguard-case={case}" for case in cases)]
        folders = [str(self._folder), *filter(None, [os.environ.get("PYTHONPATH")])]
        if is_warm:
            command += ["-p", "kept_servers"]
            folders.append(str(_WARM))
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(folders), "KEPT_SERVERS": self._servers}
        with self._edited(edits), (self._folder / "pytest.log").open("wb") as log:
            status = subprocess.run(command, env=environment, stdout=log, stderr=log).returncode
        if status not in (0, 1):
            raise SystemExit(f"pytest ended with status {status}. See {log.name}.")
        ending = _ending(record.load(report), self._usual, round(time.monotonic() - started, 1))
        if ending.outcome == SURVIVED and (left_out := set(cases) - set(ending.green)):
            raise SystemExit(f"{', '.join(left_out)} did not run. See {log.name}.")
        if edits and ending.is_doubtful and self.run({}, [ending.case], is_warm=is_warm).outcome != SURVIVED:
            raise SystemExit(f"{ending.case} is red with no edit too. See {log.name}.")
        return ending

    @contextlib.contextmanager
    def _edited(self, edits: Mapping[str, bytes]) -> Iterator[None]:
        for name, source in edits.items():
            self._remove(name)
            (self._package / name).write_bytes(source)
        try:
            yield
        finally:
            for name in edits:
                self._remove(name)
                (self._package / name).symlink_to(self._original / name)

    def _remove(self, name: str) -> None:
        """With its bytecode, which Python would trust for an edit of the same size in the same second."""
        file = self._package / name
        for each in (file, *file.parent.glob(f"__pycache__/{file.stem}.*")):
            each.unlink()


def _ending(report: record.Report, usual: Container[tuple[str, str, str | None]], seconds: float) -> Ending:
    red = next((case for case in report.cases if case.is_red), None)
    # A run of nothing but guards that hold is red for having started no engine.
    are_all_refused = {case.outcome for case in report.cases} == {"unsupported"}
    if red is None and report.is_red and not are_all_refused:
        raise SystemExit(f"A run is red, and none of its cases is: {' '.join(report.problems)}")
    green = [case.id for case in report.cases if not case.is_red]
    if red is None:
        return Ending(SURVIVED, green, seconds=seconds)
    new = [each for each in errors(red.findings) if (red.id, each.cause, each.workload) not in usual]
    found = [each for each in new if each.check != "engine"]
    if found and red.outcome == "failed":
        return Ending(FOUND, green, red.id, found[0].heading, seconds)
    is_doubtful = all(each.rule != "no-crash" for each in red.findings)
    return Ending(CRASHED, green, red.id, first_line(red.reason)[:200], seconds, is_doubtful)
