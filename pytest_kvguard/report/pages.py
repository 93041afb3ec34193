"""The report as Markdown, HTML and JUnit XML."""

import base64
import hashlib
import re
from pathlib import Path

import jinja2

from pytest_kvguard.domain.record import CaseRecord
from pytest_kvguard.domain.verdict import RED
from pytest_kvguard.report import arguments, chart, remarks
from pytest_kvguard.report.grid import grids
from pytest_kvguard.report.record import Report
from pytest_kvguard.report.text import first_line, printable, some_of
from pytest_kvguard.report.trials import trial_tables

_SCRIPT = (Path(__file__).parent / "templates/report.js").read_text(encoding="utf-8")


def _stage_table(case: CaseRecord, rank: int) -> list[tuple[str, list[tuple[str, bool]]]]:
    """For each place, its value at each stage and whether that is a change."""
    stages = [stage for stage in case.stages if stage.rank == rank]
    rows = []
    for where in dict.fromkeys(where for stage in stages for where in stage.values):
        cells, value = [], ""
        for stage in stages:
            cells.append((stage.values.get(where, value), bool(value) and where in stage.values))
            value = cells[-1][0]
        rows.append((where, cells))
    return rows


def _traits(cases: list[CaseRecord]) -> dict[str, dict[str, list[str]]]:
    """What the page's filters go by."""
    return {
        case.id: {
            "outcome": [case.outcome],
            "rule": sorted({finding.rule for finding in case.findings}),
            **{axis: ["auto" if value is None else str(value)] for axis, value in case.axes.items()},
        }
        for case in cases
    }


def markdown_text(value: object) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~#!$@]", r"\\\g<0>", " ".join(str(value).split()))


def code_block(text: str, language: str = "text") -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{language}\n{text}\n{fence}"


def render(suffix: str, report: Report) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("pytest_kvguard.report"),
        autoescape=suffix != "md",
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {
        "text": markdown_text,
        "code_block": code_block,
        "first_line": first_line,
        "some_of": some_of,
    }
    page = environment.get_template(f"report.{suffix}.jinja").render(
        report=report,
        grids=grids(report.cases),
        trial_tables=trial_tables(report.cases),
        red=RED,
        arguments=arguments,
        remarks=remarks,
        chart_of=chart.chart_of,
        stage_table=_stage_table,
        width=chart.WIDTH,
        height=chart.HEIGHT,
        traits=_traits,
        script=_SCRIPT,
        script_hash=base64.b64encode(hashlib.sha256(_SCRIPT.encode()).digest()).decode(),
    )
    return printable(page)
