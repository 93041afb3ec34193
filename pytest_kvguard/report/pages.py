"""The report as Markdown, HTML and JUnit XML."""

import re

import jinja2

from pytest_kvguard.domain.record import CaseRecord
from pytest_kvguard.domain.verdict import RED
from pytest_kvguard.report import arguments, chart, remarks
from pytest_kvguard.report.grid import grids
from pytest_kvguard.report.record import Report
from pytest_kvguard.report.text import first_line, printable, some_of
from pytest_kvguard.report.trials import trial_tables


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


def _markdown_text(value: object) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~#!$@]", r"\\\g<0>", " ".join(str(value).split()))


def _code_block(text: str) -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}text\n{text}\n{fence}"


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
        "text": _markdown_text,
        "code_block": _code_block,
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
    )
    return printable(page)
