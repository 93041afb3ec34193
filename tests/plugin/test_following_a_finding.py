"""What a run gives whoever follows a finding: its fields, each cause once, a rerun and a reproducer."""

import ast
import json
import shlex
import subprocess

import checkouts
import pytest
from fakes import HandsOutTwice, WrongSlot

from pytest_kvguard.domain.ask import RunSettings
from pytest_kvguard.engine import scripts
from pytest_kvguard.engine.fake import FakeEngine
from pytest_kvguard.tools import cli, reproduce

CASE = ("--kvguard-backend=FLASH_ATTN", "--kvguard-length=reduced:200")


@pytest.mark.parametrize("ci", ["", "true"], ids=["at-a-desk", "in-ci"])
def test_a_finding_has_its_place_as_fields_and_its_cause_is_told_once(faked, monkeypatch, ci):
    monkeypatch.setenv("CI", ci)
    ran = faked(*CASE, "--kvguard-block-size=16,32", "--junitxml=junit.xml", engine=HandsOutTwice)
    for case in ran.cases.values():
        finding = case["findings"][0]
        place = [finding[name] for name in ("step", "request", "group", "block", "slot")]
        assert place == [2, "first", 0, 7, 112]
        assert "first" in case["prompts"][finding["workload"]]
        assert case["engine_arguments"]["max_model_len"] == 200
    assert ran.text.count("History of block 7:") == 1
    assert (ran.folder / "report.md").read_text().count("\n  History of block 7:") == 1
    assert (ran.folder.parent / "junit.xml").read_text().count("pool.py:20 take_again") >= 2
    assert "in h100-tiny-gqa-FLASH_ATTN-bs16-reduced200 [virtual], h100" in ran.text.partition("\nCauses")[2]


def test_without_tracebacks_the_short_summary_still_tells_the_cause_in_ci(faked, monkeypatch):
    monkeypatch.setenv("CI", "true")
    ran = faked(*CASE, "--tb=no", engine=HandsOutTwice)
    assert "History of block 7:" in ran.text.partition("short test summary info")[2]


def test_one_workload_runs_alone_and_the_others_show_as_waived(faked):
    (case,) = faked(*CASE, "--kvguard-workload", "Eviction").cases.values()
    assert case["outcome"] == "passed"
    assert [name for name, state in case["workloads"].items() if state == "ran"] == ["eviction"]
    assert "workload:preemption" in case["coverage"]["waived"]

    (unfit,) = faked(*CASE, "--kvguard-workload=speculation").cases.values()
    assert (unfit["outcome"], "workload:speculation" in unfit["coverage"]["gaps"]) == ("error", True)


def test_a_workload_that_only_a_suite_names_shows_as_waived_too(faked, pytester):
    suite = pytester.makefile(".toml", '[[matrix]]\nworkloads = ["default", "cache-salts"]')
    (case,) = faked(*CASE, f"--kvguard-suite={suite}", "--kvguard-workload=eviction").cases.values()
    assert (case["outcome"], "workload:cache-salts" in case["coverage"]["waived"]) == ("passed", True)


@pytest.mark.parametrize(
    ("options", "words"),
    [(["--kvguard-workload=evict"], "there is no 'evict'"), (["--kvguard-pdb", "-n2"], "Leave out -n")],
)
def test_a_bad_debugging_option_is_refused(faked, options, words):
    ran = faked(*CASE, *options)
    assert (ran.status, words in ran.text) == (pytest.ExitCode.USAGE_ERROR, True)


def test_a_rerun_has_the_environment_that_matters_and_no_secret(faked, monkeypatch):
    variables = {"KVGUARD_KERNELS": "acme:register", "VLLM_MODE": "a b; $(c)", "PYTHONPATH": "/my plugins"}
    variables |= {
        "VLLM_KV_CACHE_LAYOUT": "HND",
        "VLLM_FLASH_ATTN_VERSION": "2",
        "CUBLAS_WORKSPACE_CONFIG": ":16:8",
    }
    others = {"VLLM_API_KEY": "hunter2", "EDITOR": "vi", "VLLM_CACHE_ROOT": "/cache", "NCCL_VERSION": "2.27"}
    others |= {"KVGUARD_INSTALL": "fetch --token hunter2", "KVGUARD_SUITE": "smoke", "KVGUARD_LOCKS": "locks"}
    others |= {"TRITON_HOME": "/triton", "FLASHINFER_WORKSPACE_BASE": "/flashinfer"}
    for name, value in (variables | others).items():
        monkeypatch.setenv(name, value)
    (case,) = faked(*CASE, "-k", "geometry").cases.values()
    assignments = dict(word.split("=", 1) for word in shlex.split(case["rerun"].partition(" pytest -p")[0]))
    assert assignments.items() >= variables.items()
    assert not assignments.keys() & others.keys()


def test_a_comparison_shows_changed_counts_and_does_not_fail_on_them(faked, capsys):
    class EvictsMore(FakeEngine):
        def run(self, workload, mode):
            trace = super().run(workload, mode)
            trace.ending.evictions += 5 * (workload.name == "eviction")
            return trace

    before, after = faked(*CASE, report="before"), faked(*CASE, engine=EvictsMore, report="after")
    counts = before.report["cases"][0]["counts"]
    assert counts["prefix-hits"]["cached tokens"] > 0 < counts["preemption"]["preemptions"]
    capsys.readouterr()
    assert cli.main(["compare", str(before.folder), str(after.folder)]) == 0
    changes = capsys.readouterr().out.partition("preemptions changed:\n")[2]
    assert changes.endswith(", eviction: evictions 0 -> 5\n")
    assert changes.count("\n") == 1


@pytest.mark.parametrize(
    ("printed", "is_shown"),
    [("WRONG: output 0 differs", True), ("", False), ("WRONG: a request has not ended after 9 steps", False)],
)
def test_a_reproducer_is_shrunk_and_claims_only_what_its_script_printed(
    faked, monkeypatch, printed, is_shown
):
    ran = faked(*CASE, "--kvguard-workload=prefix-hits", engine=HandsOutTwice)
    monkeypatch.setattr(
        scripts, "on_virtual_gpu", lambda *_, **__: subprocess.CompletedProcess([], int(is_shown), printed)
    )
    monkeypatch.setattr("shutil.copytree", lambda *_, **__: None)
    monkeypatch.setenv("VLLM_KV_CACHE_LAYOUT", "HND")
    for left_out in ("VLLM_API_KEY", "VLLM_HOST_IP", "VLLM_WORKER_MULTIPROC_METHOD"):
        monkeypatch.setenv(left_out, "hunter2")
    output, find = ran.folder / "upstream", reproduce.load(ran.folder, None)
    assert reproduce.write(find, output, lambda case, _: HandsOutTwice(case), RunSettings()) == is_shown

    assert len(find.requests) > 1 == len(reproduce.load(output / "find.json", None).requests)
    script, page = (output / "reproduce.py").read_text(), (output / "report.md").read_text()
    assert ast.parse(script).body
    assert ("'VLLM_KV_CACHE_LAYOUT': 'HND'" in script, "hunter2" in script + page) == (True, False)
    assert ("kvguard" in script, len(script.splitlines()) < 50) == (False, True)
    assert "not confirmed on a real GPU" in page
    assert ("It prints:" in page, "No script shows it" in page) == (is_shown, not is_shown)


@pytest.mark.parametrize("has_changed", [True, False])
def test_a_reproducer_says_when_its_vllm_or_its_bug_is_not_the_reports(
    faked, monkeypatch, capsys, has_changed
):
    ran = faked(*CASE, "--kvguard-workload=prefix-hits", engine=HandsOutTwice)
    if has_changed:
        report = ran.report
        report["environment"]["vllm_commit"] = "abc123"
        (ran.folder / "report.json").write_text(json.dumps(report))
    monkeypatch.setattr(scripts, "on_virtual_gpu", lambda *_, **__: subprocess.CompletedProcess([], 0, ""))
    monkeypatch.setattr("shutil.copytree", lambda *_, **__: None)
    engine = WrongSlot if has_changed else HandsOutTwice
    capsys.readouterr()
    find = reproduce.load(ran.folder, None)
    reproduce.write(find, ran.folder / "upstream", lambda case, _: engine(case), RunSettings())
    said = capsys.readouterr().out
    assert ["vllm_commit is abc123" in said, "may be another bug" in said] == [has_changed] * 2


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["reproduce", "report"], "has no case at all with a finding"),
        (["reproduce", "absent"], "absent"),
        (["run", "absent.py"], "There is no script absent.py"),
        (["run", "--gpu", "local", "absent.py"], "names the GPU to simulate"),
        (["bisect", "a", "b"], "is not in a checkout of vLLM"),
    ],
)
def test_a_tool_says_what_is_wrong_with_its_input(faked, capsys, words, complaint):
    faked(*CASE, "-k", "geometry")
    assert (cli.main(words), complaint in capsys.readouterr().err) == (2, True)


@pytest.mark.parametrize(("folder", "status"), [("fork/examples", 2), ("elsewhere", 0)])
def test_a_script_in_a_checkout_is_not_run_on_another_vllm(pytester, monkeypatch, capsys, folder, status):
    monkeypatch.setattr(scripts, "on_virtual_gpu", lambda *_: subprocess.CompletedProcess([], 0))
    checkouts.outline(pytester.path / "fork")
    script = pytester.mkdir(folder) / "bug.py"
    script.touch()
    assert cli.main(["run", f"{folder}/bug.py"]) == status
    assert ("This is a checkout of vLLM" in capsys.readouterr().err) == bool(status)
