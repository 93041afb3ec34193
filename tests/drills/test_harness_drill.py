"""Runs that are slow to start, are interrupted, lose a process or share a cache."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import slow_starts
from filelock import FileLock

from pytest_kvguard.support import installation

pytestmark = pytest.mark.usefixtures("no_process_is_left")

QUICK = '[[matrix]]\nbackend = "FLASH_ATTN"\nlength = "reduced:200"\nworkloads = "one-token-prompts"\n'
WAITING = """
import pathlib, time, pytest
pytestmark = pytest.mark.kvguard(backend="FLASH_ATTN", length="reduced:200")

@pytest.mark.kvguard(block_size=16)
def test_finishes(kv_engine):
    kv_engine.fail_on(kv_engine.check("selection"))

@pytest.mark.kvguard(block_size=32, tensor_parallel=2)
def test_waits(kv_engine):
    pathlib.Path("waiting").touch()
    time.sleep(600)
"""


def test_a_slow_start_is_no_hang_and_the_ledger_is_no_forbidden_sync(kvguard, pytester, in_engines):
    in_engines("slow_starts")
    settings = f'checks = "ledger"\ntimeout = {slow_starts.TIMEOUT}\n'
    pytester.makefile(
        ".toml", suite="".join(f"{QUICK}{settings}engine = {{ seed = {seed} }}\n" for seed in range(1, 7))
    )
    ran = kvguard("--kvguard-suite=suite.toml", "-n2")
    *slow, asleep, checked, syncing = ran.cases.values()
    assert [case["outcome"] for case in slow] == ["passed"] * 3, ran.text
    assert all(case["timings"]["start"] > 2 * slow_starts.TIMEOUT for case in slow)
    assert (
        "While starting, after stage runner-created: The engine made no progress for 6 s" in asleep["reason"]
    )
    assert checked["outcome"] == "passed"
    assert "the ledger waited" in (ran.folder / "cases" / checked["id"] / "engine.log").read_text()
    assert "GPU<->CPU sync detected" in syncing["reason"]  # so the check was really on


@pytest.mark.parametrize(
    "signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name
)
def test_an_interrupted_run_keeps_its_finished_cases_and_its_baselines(
    kvguard, pytester, monkeypatch, signal_number
):
    pytester.makepyfile(WAITING)
    monkeypatch.setenv("TMPDIR", str(pytester.mkdir("tmp")))
    stored = (
        pytester.path
        / "kvguard-baselines/selection"
        / installation.version("vllm")
        / "h100-tiny-gqa-FLASH_ATTN-bs16-reduced200.json"
    )
    stored.parent.mkdir(parents=True)
    stored.write_text("as it was")
    command = [sys.executable, "-m", "pytest", "--kvguard-report=report", "--kvguard-update-baselines"]
    # A shell starts background jobs with SIGINT ignored, which children would inherit.
    run = subprocess.Popen(
        command, stdout=subprocess.DEVNULL, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    )
    deadline = time.monotonic() + 300
    while not Path("waiting").exists() and run.poll() is None and time.monotonic() < deadline:
        time.sleep(0.2)
    run.send_signal(signal_number)
    assert run.wait(60) != 0
    report = json.loads(Path("report/report.json").read_text())
    assert ([case["outcome"] for case in report["cases"]], len(report["planned"])) == (["passed"], 2)
    assert Path("report/report.html").exists() == (signal_number != signal.SIGKILL)
    assert stored.read_text() == "as it was"
    time.sleep(1.5)
    assert list(Path("tmp").glob("kvguard-*")) == []


def test_a_killed_fork_server_is_replaced_and_a_killed_xdist_worker_is_an_error(kvguard, pytester):
    pytester.makepyfile(
        """
        import os, pathlib, psutil, pytest
        pytestmark = pytest.mark.kvguard(backend="FLASH_ATTN", length="reduced:200")

        @pytest.mark.kvguard(block_size=16)
        def test_kills_the_server(kv_engine):
            for server in psutil.Process().children():
                server.kill()
            assert kv_engine.generate([[5]])

        @pytest.mark.kvguard(block_size=32)
        def test_kills_its_worker_once(kv_engine):
            if not os.path.exists("killed"):
                pathlib.Path("killed").touch()
                os.kill(os.getpid(), 9)

        @pytest.mark.kvguard(block_size=64)
        def test_afterwards(kv_engine):
            assert kv_engine.generate([[5]])
        """
    )
    ran = kvguard("-n1")
    assert (ran.status, [case["outcome"] for case in ran.cases.values()]) == (
        1,
        ["passed", "error", "passed"],
    )


def test_two_runs_share_one_empty_cache(kvguard, pytester, monkeypatch):
    monkeypatch.setenv("KVGUARD_CACHE", str(pytester.path / "cache"))
    pytester.makefile(".toml", suite=QUICK)
    runs = [
        subprocess.Popen(
            [sys.executable, "-m", "pytest", "--kvguard-suite=suite.toml"], stdout=subprocess.DEVNULL
        )
        for _ in range(2)
    ]
    assert [run.wait(300) for run in runs] == [0, 0]
    (model,) = Path("cache/models").glob("*/model.safetensors")
    with FileLock(model.parent.with_suffix(".lock"), timeout=0):
        assert not list(Path("cache").rglob("*.draft"))
