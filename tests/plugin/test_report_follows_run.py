"""The report is red whenever the run is, and no failed command leaves an earlier green one."""

import os
import signal

import pytest

from pytest_kvguard.engine.fake import FakeEngine
from pytest_kvguard.report import record
from pytest_kvguard.tools import cli

SUITE = "--kvguard-suite=suite.toml"
PAGES = ["report.html", "report.json", "report.md", "report.xml"]
# xdist's workers are other processes, which the `faked` fixture does not reach.
FAKING_CONFTEST = """
from pytest_kvguard.engine.fake import FakeEngine
from pytest_kvguard.session.engines import ENGINE_MAKER

def pytest_configure(config):
    config.stash[ENGINE_MAKER] = FakeEngine
"""


@pytest.fixture(autouse=True)
def suite(pytester):
    pytester.makepyfile(test_plain="def test_plain(): assert 1 == 1")
    pytester.makefile(
        ".toml", suite='tests = "test_plain.py"\n[[matrix]]\nchecks = "geometry"\nblock_size = [16, 32]'
    )


@pytest.fixture
def earlier(faked):
    """The folder of a green run, with a file of the user's in it."""
    ran = faked(SUITE)
    assert ran.status == 0
    for name in (
        "old/engine.log",
        "old/snapshots.json",
        "old/prefiller/engine.log",
        "noted/engine.log",
        "noted/notes.txt",
    ):
        path = ran.folder / "cases" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    return ran.folder


def left_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def assert_is_red(ran, problem):
    assert ran.status != 0
    assert problem in "\n".join(ran.report["problems"])
    assert (ran.folder / "report.md").read_text().startswith("# kvguard: red")
    assert cli.main(["merge", "--output", "merged", str(ran.folder)]) == 1


@pytest.mark.parametrize(
    "arguments",
    [
        [SUITE, "--kvguard-block-size=3x2"],
        ["--kvguard-suite=nowhere.toml"],
        [SUITE, "--kvguard-seed="],
        [SUITE, "--kvguard-seed"],
        [SUITE, "--kvguard-report=another"],
        [SUITE, "--kvguard-blocksize=16"],
        [SUITE, "-n", "some"],
        [SUITE, "-n2", "--pdb"],
    ],
    ids=" ".join,
)
def test_a_bad_option_leaves_only_the_users_files(faked, earlier, arguments):
    assert faked(*arguments).status == pytest.ExitCode.USAGE_ERROR
    assert left_in(earlier) == ["cases/noted/notes.txt"]
    assert not (earlier / "cases/old").exists()


def test_a_broken_conftest_leaves_only_the_users_files(faked, pytester, earlier):
    pytester.makeconftest("import a_module_that_is_missing")
    assert faked(SUITE).status == pytest.ExitCode.USAGE_ERROR
    assert left_in(earlier) == ["cases/noted/notes.txt"]


def test_a_new_run_drops_the_earlier_ones_logs(faked, earlier):
    assert faked(SUITE).status == 0
    assert left_in(earlier) == ["cases/noted/notes.txt", *PAGES]


@pytest.mark.parametrize("listing", ["--collect-only", "--help", "--markers"])
def test_a_listing_leaves_the_report_alone(faked, earlier, listing):
    before = left_in(earlier)
    assert faked(SUITE, listing).status == 0
    assert left_in(earlier) == before


@pytest.mark.parametrize("inputs", [["shard", "shard"], ["nowhere"], [], ["shard", "--bogus"]], ids=str)
def test_a_failed_merge_leaves_only_the_users_files(faked, earlier, inputs):
    faked(SUITE, report="shard")
    assert cli.main(["merge", "--output", str(earlier), *inputs]) == 2
    assert left_in(earlier) == ["cases/noted/notes.txt"]


@pytest.mark.parametrize("first", ["1", "./1/report.json"])
def test_a_failed_merge_into_an_input_turns_it_red_and_can_be_tried_again(faked, first):
    ran, _ = (faked(SUITE, f"--kvguard-shard={part}/2", report=str(part)) for part in (1, 2))
    assert cli.main(["merge", "--output", "1", first, "nowhere"]) == 2
    assert record.load(ran.folder).is_red
    assert (ran.folder / "report.md").read_text().startswith("# kvguard: red")
    assert cli.main(["merge", "--output", "1", first, "2"]) == 0
    assert len(ran.cases) == 2


@pytest.mark.parametrize("workers", ["-n0", "-n1"])
def test_a_plain_test_that_fails_and_a_file_that_is_not_collected_are_problems(faked, pytester, workers):
    pytester.makeconftest(FAKING_CONFTEST)
    pytester.makepyfile(test_plain="def test_plain(): assert 1 == 2", test_broken="import no_such_module")
    pytester.makepyfile(test_cases="def test_it(kv_engine): pass")
    ran = faked(SUITE, ".", workers, "--continue-on-collection-errors")
    assert [case["outcome"] for case in ran.cases.values()] == ["passed", "passed"]
    assert_is_red(ran, "The test test_plain.py::test_plain failed.")
    assert_is_red(ran, "Collecting test_broken.py failed: ModuleNotFoundError")


def test_a_collection_error_replaces_the_green_report(faked, pytester, earlier):
    pytester.makepyfile(test_plain="import no_such_module")
    assert_is_red(faked(SUITE), "no_such_module")


@pytest.mark.parametrize(
    ("hook", "problem"),
    [
        ("pytest_runtestloop(): yield; raise RuntimeError('late')", "internal error"),
        ("pytest_runtestloop(): yield; pytest.exit('enough', 7)", "status 7"),
        ("pytest_runtestloop(session): yield; session.testsfailed = 1", "status 1"),
        ("pytest_sessionfinish(session): yield; session.exitstatus = 9", "status 9"),
        ("pytest_sessionfinish(): yield; pytest.exit('enough', 7)", "failed after its last test"),
        ("pytest_unconfigure(): yield; raise pytest.UsageError('late')", "failed after its last test"),
    ],
)
def test_whatever_fails_a_run_of_passing_cases_turns_its_report_red(faked, pytester, hook, problem):
    pytester.makeconftest(f"import pytest\n@pytest.hookimpl(wrapper=True)\ndef {hook}")
    ran = faked(SUITE)
    assert [case["outcome"] for case in ran.cases.values()] == ["passed", "passed"]
    assert_is_red(ran, problem)


def test_an_internal_error_in_a_worker_turns_the_report_red(faked, pytester):
    hook = """
import pytest

@pytest.hookimpl(wrapper=True)
def pytest_runtestloop(session):
    result = yield
    if hasattr(session.config, "workerinput"):
        raise RuntimeError("late")
    return result
"""
    pytester.makeconftest(FAKING_CONFTEST + hook)
    assert_is_red(faked(SUITE, "-n1"), "internal error")


def test_a_report_is_red_until_its_run_has_ended(faked, pytester):
    saved = []

    class Watching(FakeEngine):
        def start(self):
            saved.append(record.load(pytester.path / "report").problems)
            return super().start()

    ran = faked(SUITE, engine=Watching)
    assert saved == [[record.NOT_ENDED]] * 2
    assert (ran.status, ran.report["problems"]) == (0, [])


def test_a_page_that_cannot_be_written_leaves_nothing_green(faked, pytester):
    class Obstructing(FakeEngine):
        def start(self):
            (pytester.path / "report/report.xml").mkdir(exist_ok=True)
            return super().start()

    ran = faked(SUITE, engine=Obstructing)
    assert ran.status == pytest.ExitCode.TESTS_FAILED
    assert record.load(ran.folder).is_red
    assert left_in(ran.folder) == ["report.json"]


@pytest.mark.parametrize("selection", [["-k", "nothing"], ["-k", "plain"], ["--kvguard-shard=3/3"]], ids=str)
def test_a_selection_that_leaves_no_case_exits_with_1(faked, selection):
    ran = faked(SUITE, *selection)
    assert ran.status == pytest.ExitCode.TESTS_FAILED
    assert "collected 2 cases, but the selection or the shard left none" in ran.text
    assert_is_red(ran, record.NO_ENGINE_RAN)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_a_whole_red_report(faked, pytester, number):
    class Signalled(FakeEngine):
        def start(self):
            if self.spec.block_size == 32:
                assert callable(signal.getsignal(number)), "it would end these tests"
                os.kill(os.getpid(), number)
            return super().start()

    outer = signal.signal(number, signal.SIG_DFL)
    try:
        with pytest.raises(KeyboardInterrupt):  # pytester passes an interruption on
            faked(SUITE, engine=Signalled)
        assert signal.getsignal(number) is signal.SIG_DFL
    finally:
        signal.signal(number, outer)
    report = record.load(pytester.path / "report")
    assert report.totals == "1 passed, 1 unfinished"
    assert left_in(pytester.path / "report") == PAGES
