import io
import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

from pytest_kvguard.domain.coverage import Coverage
from pytest_kvguard.domain.findings import Finding
from pytest_kvguard.domain.record import CaseRecord, StageChanges
from pytest_kvguard.domain.result import LogprobErrors
from pytest_kvguard.engine.fake import FakeEngine
from pytest_kvguard.matrix.case import Case
from pytest_kvguard.report import folder, record
from pytest_kvguard.report.record import Report
from pytest_kvguard.tools import cli

HOSTILE = "</pre><script>document.title='owned'</script> ``` | \x00 & ]]> \x1b[2J"
FORMATS = Path(__file__).parents[1] / "formats"
BROKEN = Finding(check="ledger", rule="read-holds-chain", message="Request 'a' reads slot 7.")
OTHER = Finding(check="geometry", rule="length-agrees", message="The runner kept 2048.")


def case(block_size, outcome="passed", width="32", **more):
    axes = Case(backend="FLASH_ATTN", block_size=block_size)
    stages = [
        StageChanges(rank=0, stage="runner-created", values={"max_model_len": "2048", "table": width}),
        StageChanges(rank=0, stage="auto-fit", values={"max_model_len": "1024"}),
    ]
    errors = LogprobErrors(
        reference="transformers", tolerance=0.03, by_position={15: 0.004, 33: 4.0, 70: None}
    )
    return CaseRecord(
        id=axes.id,
        outcome=outcome,
        virtual=True,
        device="virtual h100",
        axes=axes.axis_values(),
        resolved={"block_size": block_size},
        stages=stages,
        logprobs=errors,
        rerun=f"pytest --kvguard-case {axes.id}",
        **more,
    )


def write(path, *cases, **more):
    report = Report(
        schema=1, environment=record.environment(), planned=[each.id for each in cases], cases=list(cases)
    )
    folder.write(path, report.model_copy(update=more))
    return str(path)


@pytest.fixture
def pages(tmp_path):
    finding = Finding(check="gsm8k", rule="answer-rate-floor", message=HOSTILE)
    waived = Coverage(
        examined=["workload:aborts", "group:0:ledger"],
        waived=["workload:preemption"],
        reasons={"workload:preemption": f"over the budget {HOSTILE}"},
    )
    write(
        tmp_path,
        case(16, coverage=waived),
        case(32, "failed", findings=[finding], reason=str(finding), notes=[HOSTILE]),
    )
    return tmp_path


def test_junit_holds_the_findings_as_text(pages):
    suite = ElementTree.parse(pages / "report.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("2", "1")
    assert "<script>" in suite.find("testcase/failure").text
    assert suite.find("testcase").get("name").endswith("[virtual]")
    properties = {each.get("name"): each.get("value") for each in suite.find("testcase/properties")}
    assert properties["coverage"] == "1 of 2 workloads, 1 of 1 groups"
    assert properties["waived"] == "workload:preemption"
    assert "workload:preemption: over the budget </pre>" in suite.find("testcase/system-out").text


def test_markdown_holds_the_grid_and_fences_the_findings(pages):
    text = (pages / "report.md").read_text()
    assert "| FLASH\\_ATTN | full | passed, 1 waived | **failed** |" in text
    assert "````text\ngsm8k: answer-rate-floor" in text
    assert "| passed: 1 of 2 workloads, 1 of 1 groups; waived: workload:preemption | h100-" in text
    assert "| workload:preemption: over the budget \\</pre\\>\\<script\\>" in text
    assert "\x1b" not in text


def test_a_cell_of_the_page_opens_its_case(pages, page):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((pages / "report.html").as_uri())
    opened = page.locator("article:visible")
    assert opened.count() == 0
    page.click("td a.failed")
    assert "<script>" in opened.locator(".finding-error").inner_text()
    assert opened.locator("mark").all_inner_texts() == ["1024"]
    assert opened.locator("circle").count() == 3
    assert opened.locator(".boundaries").get_attribute("d").count("M") == 2
    assert "bs32" in opened.locator(".rerun").inner_text()
    opened.get_by_text("Close").click()
    opened.wait_for(state="hidden")
    assert page.locator("td:has(a.passed)").first.inner_text() == "passed 1 waived"
    page.get_by_text("passed: 1 of 2 workloads, 1 of 1 groups; waived: workload:preemption").first.click()
    page.click("details[open]:not(.cause) a")
    assert "workload:preemption: over the budget </pre><script>" in opened.locator(".subjects").inner_text()
    assert page.title().startswith("kvguard")
    assert len(requests) == 1


def test_merging_needs_every_shard_once(tmp_path, capsys):
    first, second = (write(tmp_path / str(part), case(16 * part), shard=(part, 2)) for part in (1, 2))
    merge = ["merge", "--output", str(tmp_path / "all")]
    assert cli.main([*merge, first, second]) == 0
    assert len(record.load(tmp_path / "all").cases) == 2
    assert cli.main([*merge, first]) == 1
    assert "Shard 2/2 is missing" in capsys.readouterr().out
    assert cli.main([*merge, first, first]) == 2
    assert cli.main([*merge, first, write(tmp_path / "other", case(32), shard=(2, 2), matrix="another")]) == 2
    assert cli.main([*merge, first, write(tmp_path / "cut", shard=(2, 2), planned=["never-ran"])]) == 1
    assert cli.main([*merge, first, str(tmp_path / "absent")]) == 2


def test_comparing_shows_new_failures_lost_cases_and_geometry(tmp_path, capsys):
    before = write(tmp_path / "before", case(16), case(32), case(64))
    assert cli.main(["compare", before, before]) == 0
    assert (
        cli.main(["compare", before, write(tmp_path / "after", case(16, width="64"), case(32, "failed"))])
        == 1
    )
    text = capsys.readouterr().out
    assert all(
        line in text
        for line in (
            "bs32-full [virtual]: passed -> failed",
            "table: 32 -> 64",
            "bs64-full [virtual]: passed -> absent",
        )
    )


def test_an_empty_report_is_nothing_to_compare_with(tmp_path, capsys):
    assert cli.main(["compare", write(tmp_path / "empty"), write(tmp_path / "after", case(16))]) == 2
    assert "nothing to compare with" in capsys.readouterr().err


def test_a_newer_format_is_refused_by_name(tmp_path, capsys):
    (tmp_path / "report.json").write_text(json.dumps({"schema": 2, "environment": {}, "cases": []}))
    assert cli.main(["compare", str(tmp_path), str(tmp_path)]) == 2
    assert "upgrade kvguard" in capsys.readouterr().err


def covering(*examined, **others):
    return {"coverage": Coverage(examined=list(examined), **others)}


BOTH = covering("workload:aborts", "group:0:ledger")


@pytest.mark.parametrize(
    ("before", "after", "line"),
    [
        (case(16, "failed"), None, "failed -> absent"),
        (case(16, "failed"), case(16, "not-run"), "failed -> not-run"),
        (case(16, "error"), case(16, "unsupported"), "error -> unsupported"),
        (case(16, "error"), case(16, "failed"), "error -> failed"),
        (case(16), case(16, "known-failure", findings=[BROKEN]), "passed -> known-failure"),
        (case(16), case(16, findings=[BROKEN]), "passed, with ledger: read-holds-chain: Request 'a'"),
        (None, case(16, findings=[BROKEN]), "passed, with ledger: read-holds-chain"),
        (
            case(16, "known-failure", findings=[BROKEN]),
            case(16, "known-failure", findings=[BROKEN, OTHER]),
            "known-failure, with geometry: length-agrees",
        ),
        (case(16, **BOTH), case(16, **covering("workload:aborts")), "group:0:ledger is no longer examined"),
        (
            case(16, **BOTH),
            case(
                16,
                **covering("group:0:ledger", waived=["workload:aborts"], reasons={"workload:aborts": "big"}),
            ),
            "workload:aborts is waived: big",
        ),
        (
            case(16, **BOTH),
            case(16, **covering("group:0:ledger", inapplicable=["workload:aborts"])),
            "workload:aborts is inapplicable",
        ),
        (
            case(16, workloads={"aborts": "ran"}),
            case(16, **covering("group:0:ledger")),
            "workload:aborts is no",
        ),
        (
            case(16, workloads={"aborts": "ran"}),
            case(16, workloads={"aborts": "not run: big"}),
            "aborts is no",
        ),
        (case(16, **BOTH), case(16, workloads={}), "workload:aborts is no longer examined"),
        (case(16, "not-run", **BOTH), None, "not-run -> absent"),
        (case(16, "not-run", **BOTH), case(16, "not-run", **covering("axis:gpu")), "is no longer examined"),
    ],
)
def test_comparing_fails_on_each_way_of_getting_worse(tmp_path, capsys, before, after, line):
    earlier = write(tmp_path / "before", case(32), *filter(None, [before]))
    later = write(tmp_path / "after", case(32), *filter(None, [after]))
    assert cli.main(["compare", earlier, later]) == 1
    assert line in capsys.readouterr().out
    assert cli.main(["compare", earlier, earlier]) == cli.main(["compare", later, later]) == 0


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (case(16, "failed", findings=[BROKEN]), case(16)),
        (case(16, "failed", findings=[BROKEN]), case(16, "known-failure", findings=[BROKEN])),
        (case(16, "not-run"), case(16, "known-failure", findings=[BROKEN])),
        (case(16, "not-run"), case(16, "unsupported")),
        (case(16, **covering("workload:aborts")), case(16, **BOTH)),
        (case(16, workloads={"aborts": "ran", "preemption": "not run: big"}), case(16, **BOTH)),
        (case(16, **BOTH), case(16, workloads={"aborts": "ran"})),
    ],
)
def test_comparing_passes_what_is_no_worse(tmp_path, before, after):
    assert cli.main(["compare", write(tmp_path / "before", before), write(tmp_path / "after", after)]) == 0


@pytest.mark.parametrize(
    ("flaw", "line"),
    [
        ({"problems": ["Shard 2/2 is missing."]}, "Shard 2/2 is missing."),
        ({"planned": ["cut"]}, "Unfinished: cut"),
    ],
)
def test_comparing_fails_on_a_later_run_that_is_not_whole(tmp_path, capsys, flaw, line):
    whole, flawed = write(tmp_path / "whole", case(16)), write(tmp_path / "flawed", case(16), **flaw)
    assert cli.main(["compare", whole, flawed]) == 1
    assert line in capsys.readouterr().out
    assert cli.main(["compare", flawed, whole]) == 0


@pytest.mark.parametrize("sample", ["report-1.json", "report-1-coverage.json", "report-1-twin.json"])
def test_a_stored_report_merges_and_compares(tmp_path, sample):
    assert cli.main(["merge", "--output", str(tmp_path), str(FORMATS / sample)]) == 0
    assert cli.main(["compare", str(FORMATS / sample), str(tmp_path)]) == 0


def test_an_ascii_terminal_gets_other_text_escaped(tmp_path, monkeypatch):
    report, output = write(tmp_path, case(16), problems=["Zo\xeb's test failed."]), io.BytesIO()
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(output, "ascii", write_through=True))
    assert cli.main(["compare", report, report]) == 1
    assert b"Zo\\xeb's test failed." in output.getvalue()


def test_a_deselected_check_is_lost_coverage(faked, capsys):
    faked("--kvguard-block-size=16", report="all")
    assert faked("--kvguard-block-size=16", "-k", "not logprobs", report="some").status == 0
    assert cli.main(["compare", "all", "some"]) == 1
    assert "check:logprobs is waived: its test was deselected" in capsys.readouterr().out
    assert cli.main(["compare", "some", "all"]) == 0


def test_the_terminal_and_markdown_show_coverage_waivers_and_gaps(faked):
    class Unfollowed(FakeEngine):
        def run(self, workload, mode):
            trace = super().run(workload, mode)
            if self.spec.block_size == 32:
                trace.activity.unfollowed[0] = f"it is unusual {HOSTILE}"
            return trace

    ran = faked("--kvguard-block-size=16,32", "-k", "not logprobs", engine=Unfollowed)
    ran.result.stdout.fnmatch_lines(
        [
            "*-bs16-full ?virtual? passed in * s: * workloads, 1 of 1 groups, *; waived: *check:logprobs*",
            "*-bs32-full ?virtual? error in * s: *0 of 1 groups*; gaps: group:0:ledger",
        ]
    )
    summary = ran.text.partition("= kvguard =")[2].partition("short test summary")[0]
    for text in (summary, (ran.folder / "report.md").read_text()):
        assert "check:logprobs: its test was deselected" in text
        assert "group:0:ledger: it is unusual" in text
        assert "1 of 1 groups" in text
        assert "\x1b" not in text


@pytest.mark.parametrize(
    ("marker", "body", "outcome"),
    [
        ("narrow=True", "", "passed"),
        (
            "known_failure=dict(rule='read-holds-chain', vllm='>=0', link='here')",
            "kv_engine.fail_on(kv_engine.findings)",
            "known-failure",
        ),
    ],
)
def test_an_error_that_failed_nothing_is_still_printed(faked, pytester, marker, body, outcome):
    class Broken(FakeEngine):
        def run(self, workload, mode):
            self.ledger_findings.append(BROKEN)
            return super().run(workload, mode)

    pytester.makepyfile(
        f"""
        import pytest
        @pytest.mark.kvguard(block_size=16, {marker})
        def test_it(kv_engine):
            kv_engine.generate([[5]])
            {body}
        """
    )
    ran = faked("-q", engine=Broken)
    assert ran.status == 0
    for text in (ran.text, (ran.folder / "report.md").read_text()):
        assert f"ledger: read-holds-chain ({outcome})" in text
        assert BROKEN.message in text
