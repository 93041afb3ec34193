"""report.html in a browser: the map of blocks, the filters, and a large run."""

import time

import psutil
import pytest
from fakes import HandsOutTwice

from pytest_kvguard.engine.fake import FakeEngine
from pytest_kvguard.report import folder, record


@pytest.fixture
def ran(faked):
    """Two cases with one cause, and a healthy one."""

    def engine(case):
        return (FakeEngine if case.block_size == 64 else HandsOutTwice)(case)

    options = (
        "--kvguard-block-size=16,32,64",
        "--kvguard-length=reduced:200",
        "--kvguard-backend=FLASH_ATTN",
    )
    return faked(*options, "--kvguard-workload=prefix-hits", engine=engine)


def test_the_map_marks_the_bad_access_and_tells_a_cells_history(ran, page):
    page.goto((ran.folder / "report.html").as_uri())
    page.locator("td a.failed").first.click()
    cell, told = page.get_by_role("button"), page.locator(".told")
    bad = page.get_by_label("the bad access")
    assert bad.get_attribute("title") == "Block 7, step 2: first, <b>whole</b>; the bad access"
    assert "Step 2: allocated, '<b>whole</b>'vllm/pool.py:20 take_again" in told.text_content()
    colours = cell.evaluate_all("cells => cells.map(each => each.style.background)")
    assert colours[0] == colours[3] != colours[1]  # the first request alone holds both blocks at step 1

    page.get_by_label("Block 8, step 3").click()
    assert "freed, 'first'" in told.text_content()
    assert "take_again" not in told.text_content()
    for key in ("ArrowUp", "ArrowLeft", "ArrowLeft", "ArrowLeft"):  # the last is off the edge
        page.keyboard.press(key)
    assert told.text_content().startswith("Block 7 up to step 1Step 1: allocated")
    page.keyboard.press("Escape")
    told.wait_for(state="hidden")

    page.keyboard.press("Enter")  # the focus is back on the case's cell
    told.wait_for()
    for _ in range(6):
        if not bad.evaluate("cell => cell === document.activeElement"):
            page.keyboard.press("Tab")
    assert bad.evaluate("cell => cell === document.activeElement")


def test_a_cause_is_shown_once_and_the_filters_choose_cases(ran, page):
    page.goto((ran.folder / "report.html").as_uri())
    assert page.locator(".cause").count() == 1
    assert page.locator(".cause a").count() == 2

    def shown(**choices):
        for name in ("outcome", "rule", "block_size"):
            page.select_option(f"select[name={name}]", choices.get(name, ""))
        cells = page.locator(".grids a:visible").evaluate_all("all => all.map(each => each.hash)")
        return [int(each.split("-bs")[1][:2]) for each in cells]

    assert shown(outcome="passed") == [64]
    assert page.locator(".cause:visible").count() == 0
    assert shown(rule="write-is-exclusive") == [16, 32]
    assert shown(rule="write-is-exclusive", block_size="32") == [32]
    assert page.locator("output").inner_text() == "1 of 3 cases"
    assert shown() == [16, 32, 64]


def test_a_thousand_cases_open_in_two_seconds(ran, page):
    """Of its busiest process's own time, which other work on the machine does not stretch."""
    report = record.load(ran.folder)
    cases = [
        case.model_copy(
            update={"id": f"{case.id}-{number}", "axes": case.axes | {"length": f"reduced:{number}"}}
        )
        for number in range(334)
        for case in report.cases
    ]
    folder.write(ran.folder, report.model_copy(update={"cases": cases, "planned": []}))

    def seconds():
        return {each.pid: sum(each.cpu_times()[:2]) for each in psutil.Process().children(recursive=True)}

    before, started = seconds(), time.monotonic()
    page.goto((ran.folder / "report.html").as_uri())
    page.locator("td a.failed").last.click()
    page.locator(".told").wait_for()
    print(f"It took {time.monotonic() - started:.2f} s.")
    assert max(total - before.get(pid, 0) for pid, total in seconds().items()) < 2
    assert page.locator(".grids a").count() == len(cases)
