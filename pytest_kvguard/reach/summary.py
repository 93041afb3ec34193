"""What was reached, as Markdown that also reads in a terminal."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from pytest_kvguard.reach.areas import Area
from pytest_kvguard.reach.changes import Changes
from pytest_kvguard.reach.measured import FileReach, Measured
from pytest_kvguard.report.text import code_span


@dataclass(frozen=True)
class Share:
    executed: int
    statements: int

    @classmethod
    def of(cls, files: Iterable[FileReach]) -> "Share":
        reaches = list(files)
        statements = sum(len(each.statements) for each in reaches)
        return cls(statements - sum(len(each.missed) for each in reaches), statements)

    @property
    def percent(self) -> float:
        """Rounded down, so that 100 means all."""
        return math.floor(1000 * self.executed / self.statements) / 10 if self.statements else 100.0

    @property
    def cells(self) -> str:
        return f"{self.statements:,} | {self.executed:,} | {self.percent:.1f}%"


class Summary:
    def __init__(self, measured: Measured, areas: dict[Area, list[Path]], vllm: Path) -> None:
        self._measured, self._vllm = measured, vllm
        self._areas = {area: {file: measured.of(file) for file in files} for area, files in areas.items()}
        self.total = Share.of(
            reach for area, files in self._areas.items() if area.is_counted for reach in files.values()
        )

    def by_area(self) -> list[str]:
        lines = ["| Code | Statements | Executed | Share |", "|---|---|---|---|"]
        rows = {area: Share.of(files.values()).cells for area, files in self._areas.items()}
        lines += [f"| {area.name} | {cells} |" for area, cells in rows.items() if area.is_counted]
        lines.append(f"| **KV code** | {self.total.cells} |")
        return lines + [
            f"| {area.name}, apart | {cells} |" for area, cells in rows.items() if not area.is_counted
        ]

    def by_file(self) -> list[str]:
        lines = []
        for area, files in self._areas.items():
            lines += ["", f"## {area.name}", "", "| File | Statements | Executed | Share | Lines not run |"]
            lines.append("|---|---|---|---|---|")
            for file, reach in sorted(files.items(), key=lambda item: -len(item[1].missed)):
                if reach.statements:
                    lines.append(f"| {self._name(file)} | {Share.of([reach]).cells} | {_ranges(reach)} |")
        return lines

    def of_changes(self, changes: Changes) -> tuple[Share, list[str]]:
        changed = {}
        for file, lines in changes.statements.items():
            whole = self._measured.of(file)
            changed[file] = FileReach(whole.statements & lines, whole.missed & lines)
        share = Share.of(changed.values())
        text = [f"Cases ran {share.executed:,} of {share.statements:,} changed statements."]
        if missed := [
            f"- {self._name(file)}: {_ranges(each)}" for file, each in changed.items() if each.missed
        ]:
            text += ["", "No case ran these changed lines:", "", *missed]
        if changes.other_files:
            text += ["", "These changed too, and cannot be traced:", ""]
            text += [f"- {code_span(name)}" for name in changes.other_files]
        return share, text

    def _name(self, file: Path) -> str:
        return code_span(str(file.relative_to(self._vllm.parent)))


def _ranges(reach: FileReach) -> str:
    """Statements that follow each other form one range, whatever comments lie between."""
    runs = itertools.groupby(sorted(reach.statements), reach.missed.__contains__)
    missed = [list(run) for is_missed, run in runs if is_missed]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in missed)
