"""Live progress, and the closing summary."""

import dataclasses

import pytest

from pytest_kvguard.domain.deployment import Deployment
from pytest_kvguard.domain.record import CaseRecord
from pytest_kvguard.report import arguments, remarks
from pytest_kvguard.report.grid import Grid, grids
from pytest_kvguard.report.record import Report
from pytest_kvguard.report.remarks import Remark
from pytest_kvguard.report.text import printable, some_of
from pytest_kvguard.report.trials import CaseGroup, trial_tables

_COLOURS = {"passed": "green", "failed": "red", "error": "red"}
# Without -v.
_REMARKS_IN_A_SECTION, _CASES_IN_A_REMARK, _DETAIL_LINES = 12, 2, 3


def _colour(outcome: str) -> dict[str, bool]:
    return {_COLOURS.get(outcome, "yellow"): True}


def progress(config: pytest.Config, case: CaseRecord, done: int, planned: int) -> None:
    reporter = config.pluginmanager.getplugin("terminalreporter")
    if not isinstance(reporter, pytest.TerminalReporter) or config.get_verbosity() < 0:
        return
    line = f" {done}/{planned} {case.label} {case.outcome} in {case.seconds:.1f} s"
    if covered := case.coverage_line:
        line += f": {covered}"
    reporter.write(f"{printable(line)}\n", flush=True, **_colour(case.outcome))


def summary(reporter: pytest.TerminalReporter, report: Report) -> None:
    reporter.section("kvguard")
    writer, cases = _Writer(reporter), report.cases
    if report.deployment:
        deployment(reporter, report.deployment)
    for title, kernels in trial_tables(cases).items():
        writer.totals(title, kernels)
    for grid in grids(cases):
        writer.grid(grid)
    for case in cases:
        for note in case.notes:
            writer.line(f"{case.label}: {note}")
    writer.remarks("Twins", remarks.twins(cases))
    writer.remarks("Coverage", remarks.coverage(cases))
    writer.remarks("Waived", remarks.waivers(cases), yellow=True)
    writer.remarks("Gaps", remarks.gaps(cases), red=True)
    writer.remarks("Neither passed nor failed", remarks.excuses(cases), yellow=True)
    writer.remarks("Warnings", remarks.warnings(cases), yellow=True)
    writer.remarks(
        "Error findings that did not fail their case",
        remarks.errors_that_failed_nothing(cases),
        limit=None,
        red=True,
    )
    causes = [dataclasses.replace(remark, detail="") for remark in remarks.causes(cases)]
    writer.remarks("Causes", causes, red=True)
    for warning in report.warnings:
        writer.line(warning, yellow=True)
    for problem in report.problems:
        writer.line(problem, red=True)
    colour = _colour("failed" if report.is_red else "passed")
    writer.line(f"{report.totals}; {report.setting}", bold=True, **colour)


def deployment(reporter: pytest.TerminalReporter, served: Deployment) -> None:
    writer = _Writer(reporter)
    writer.line(arguments.title(served), bold=True)
    for fate, text in arguments.rows(served):
        writer.line(f"  {fate:9}{text}", red=fate == "gap")
    writer.line("")


class _Writer:
    """Keeps a large run's summary short, unless pytest has -v."""

    def __init__(self, reporter: pytest.TerminalReporter) -> None:
        self._reporter, self._is_verbose = reporter, reporter.config.get_verbosity() > 0

    def line(self, text: str, **markup: bool) -> None:
        self._reporter.write_line(printable(text), **markup)

    def remarks(
        self, title: str, found: list[Remark], limit: int | None = _REMARKS_IN_A_SECTION, **markup: bool
    ) -> None:
        if not found:
            return
        self.line(title, bold=True)
        shown = found[: self._unless_verbose(limit)]
        for remark in shown:
            self.line(f"  {remark.heading}", **markup)
            for line in remark.detail.splitlines()[: self._unless_verbose(_DETAIL_LINES)]:
                self.line(f"    {line}", **markup)
            self.line(f"    in {some_of(remark.labels, self._unless_verbose(_CASES_IN_A_REMARK))}")
        if len(shown) < len(found):
            self.line(f"  ... and {len(found) - len(shown):,} more (-v lists them)", **markup)
        self.line("")

    def totals(self, title: str, groups: dict[str, CaseGroup]) -> None:
        width = max(map(len, groups)) + 2
        self.line(title, bold=True)
        for name, group in groups.items():
            self.line(f"  {name:{width}}{group.totals}", **_colour(group.outcome))
        self.line("")

    def grid(self, grid: Grid) -> None:
        if grid.is_large and not self._is_verbose:
            self.totals(f"{grid.title} (-v shows each case)", grid.by_backend)
            return
        labels = {row: f"  {row[0]} {row[1]}" for row in grid.cells}
        label_width = max(len(grid.title), *map(len, labels.values())) + 2
        texts = [case.cell_with_waivers for cells in grid.cells.values() for case in cells.values()]
        width = max(len("known-failure"), *map(len, texts)) + 2
        headings = "".join(f"bs {name}".ljust(width) for name in grid.columns)
        self.line(grid.title.ljust(label_width) + headings.rstrip(), bold=True)
        for row, cells in grid.cells.items():
            self._reporter.write(labels[row].ljust(label_width))
            for column in grid.columns:
                if case := cells.get(column):
                    self._reporter.write(case.cell_with_waivers.ljust(width), **_colour(case.outcome))
                else:
                    self._reporter.write(" " * width)
            self._reporter.write("\n")
        self.line("")

    def _unless_verbose(self, limit: int | None) -> int | None:
        return None if self._is_verbose else limit
