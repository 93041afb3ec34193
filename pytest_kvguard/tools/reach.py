"""`kvguard reach`."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.reach import areas, changes, measured, sources
from pytest_kvguard.reach.measured import DATA_FILE, Measured
from pytest_kvguard.reach.summary import Summary
from pytest_kvguard.report import folder, record
from pytest_kvguard.report.merge import merge_into
from pytest_kvguard.report.text import printable
from pytest_kvguard.support import files, installation, tracing

PAGE = "reach.md"


class Reach:
    """One measurement, kept in a report folder beside the run's own report."""

    def __init__(self, output: Path, ref: str | None) -> None:
        self._output, self._vllm = output.absolute(), installation.vllm_source()
        self._areas = areas.files_by_area(self._vllm)
        self._changes = changes.since(ref, self._vllm) if ref is not None else None
        self._traced = [file for each in self._areas.values() for file in each]
        self._traced += self._changes.statements if self._changes else []

    def run_suite(self, suite: str, pytest_options: Sequence[str]) -> bool:
        """Whether it was green."""
        self._forget_earlier_run()
        with tempfile.TemporaryDirectory(prefix="kvguard-reach-") as scratch:
            plan = Path(scratch, "plan.json")
            wanted = tracing.Tracing(
                data_file=Path(scratch, "lines"), files=list(map(os.path.realpath, self._traced))
            )
            plan.write_text(wanted.model_dump_json(), encoding="utf-8")
            # -P: pytest must find the same vLLM as its engines, and not one in the working directory.
            command = [sys.executable, "-P", "-m", "pytest", "-p", "kvguard", "--noconftest", *pytest_options]
            command += [f"--kvguard-suite={suite}", f"--kvguard-report={self._output}"]
            status = subprocess.run(command, env={**os.environ, tracing.VARIABLE: str(plan)}).returncode
            if status not in (0, 1) or not record.file_of(self._output).is_file():
                raise SetupError(f"The suite did not run to its end (pytest's status is {status}).")
            parts = [part for part in Path(scratch).glob("lines.*") if not part.name.endswith("-journal")]
            self._keep(parts)
        return status == 0

    def merge(self, folders: Sequence[Path]) -> bool:
        """Of one earlier run, or of all the shards of one. Whether it was green."""
        for each in folders:
            if not (each / DATA_FILE).is_file():
                raise SetupError(f"{each} has no {DATA_FILE}. Name a folder that `kvguard reach` wrote.")
            sources.require_same(each, self._vllm, self._traced)
        if [each.absolute() for each in folders] == [self._output]:
            return not record.load(self._output).is_red
        merged = merge_into(self._output, list(folders))
        self._keep([each / DATA_FILE for each in folders])
        print(printable("\n".join(merged.problems)))
        return not merged.is_red

    def report(self) -> float:
        """Gives the percentage executed: of the changed statements if any were asked for, else of all."""
        lines, report = Measured(self._output / DATA_FILE), record.load(self._output)
        if not lines.contexts - {tracing.ON_IMPORT}:
            raise SetupError("No engine ran any of vLLM's KV code, so there is nothing to measure.")
        summary = Summary(lines, self._areas, self._vllm)
        share, text = summary.total, [f"{report.totals}; {report.setting}.", "", *summary.by_area()]
        if self._changes:
            share, about_changes = summary.of_changes(self._changes)
            text += ["", *about_changes]
        files.write_atomically(self._output / PAGE, "\n".join(["# Reach", "", *text, *summary.by_file(), ""]))
        print(printable("\n".join(["", *text, "", f"Each file's lines: {self._output / PAGE}"])))
        is_unseen = self._changes and self._changes.has_untraceable_code and not share.statements
        return 0 if is_unseen else share.percent

    def _keep(self, parts: Sequence[Path]) -> None:
        measured.combine(parts, self._output / DATA_FILE, self._vllm)
        sources.record(self._output, self._vllm, self._traced)

    def _forget_earlier_run(self) -> None:
        folder.require_writable(self._output)
        for name in (DATA_FILE, sources.FILE, PAGE):
            (self._output / name).unlink(missing_ok=True)
