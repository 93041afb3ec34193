"""kvguard's speed and memory, as ratios measured in one run. Run it on an idle machine.

python benchmarks/speed.py [start ledger byte_ledger memory smoke inert collection scale]
"""

import contextlib
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from pytest_kvguard.checks import general_runs
from pytest_kvguard.domain.ask import RunSettings
from pytest_kvguard.domain.result import Result
from pytest_kvguard.engine.live import LiveEngine
from pytest_kvguard.engine.runtime import Runtime
from pytest_kvguard.matrix.case import Case
from pytest_kvguard.session.examiner import Examiner

GQA = Case(backend="FLASH_ATTN", block_size=16, length="autofit")
MLA = Case(model="tiny-mla", backend="FLASH_ATTN_MLA", block_size=32, length="autofit")
MOST_SECONDS, MOST_GROWTH = 120, 1.5  # for 10,000 cases without an engine
# Gives each case a fork server of its own, so that every engine pays for its own imports.
FRESH_PROCESSES = """
import dataclasses
from pytest_kvguard.engine.live import LiveEngine
from pytest_kvguard.engine.runtime import Runtime

server_for, warm_up, close = Runtime.server_for, Runtime.warm_up, LiveEngine.close

def own_server(self, case, virtual):
    spec = server_for(self, case, virtual)
    return dataclasses.replace(spec, environment=(*spec.environment, ("CASE", case.id)))

def close_with_server(self, *args):
    close(self, *args)
    self._runtime.servers.stop(self._runtime.server_for(self._case, True).name)

Runtime.server_for, LiveEngine.close = own_server, close_with_server
Runtime.warm_up = lambda self, specs, reference: warm_up(self, [], reference)
"""


@contextlib.contextmanager
def new_runtime():
    with tempfile.TemporaryDirectory() as folder:
        runtime = Runtime(Path(folder), RunSettings(device="virtual"))
        try:
            yield runtime
        finally:
            runtime.close()
            runtime.servers.stop()


@contextlib.contextmanager
def engine(case, runtime):
    examiner = Examiner(case.spec, [case.ask], LiveEngine(case, runtime), runtime.settings)
    with contextlib.closing(examiner):
        examiner.start()
        yield examiner
        if examiner.engine.crash:
            sys.exit(f"{case.id} crashed.")


def pytest_seconds(*arguments, files=None):
    with tempfile.TemporaryDirectory() as folder:
        for name, text in (files or {}).items():
            Path(folder, name).write_text(text)
        started = time.monotonic()
        subprocess.run(
            [sys.executable, "-m", "pytest", "-q", *arguments],
            cwd=folder,
            env={**os.environ, "PYTHONPATH": folder},
            check=True,
            stdout=subprocess.DEVNULL,
        )
        return time.monotonic() - started


def start():
    for case in (GQA, MLA):
        seconds = []
        with new_runtime() as runtime:
            for _ in range(6):
                with engine(case, runtime) as examiner:
                    seconds.append(examiner.record.timings["start"])
        forked = statistics.median(seconds[1:])
        yield (
            f"{case.model} ready: fresh {seconds[0]:.1f} s, forked {forked:.2f} s, {seconds[0] / forked:.1f}x"
        )


def ledger():
    seconds = {"plain": [], "ledger": []}
    with new_runtime() as runtime, engine(GQA, runtime) as examiner:
        examination = examiner.examination
        workloads = list(general_runs.workloads(examination, GQA.ask, Result()))
        for mode in [*seconds] * 5:
            seconds[mode].append(sum(examination.run(each, mode).trace.seconds for each in workloads))
    without, with_it = (statistics.median(seconds[key][1:]) for key in seconds)
    yield (
        f"all workloads: {without:.2f} s without the ledger, {with_it:.2f} s with it, "
        f"{with_it / without - 1:+.1%}"
    )


def look_at_bytes(is_on):
    def switch(_worker):
        from pytest_kvguard.inside.probe.forward_pass import ForwardPass

        own = vars(ForwardPass).get("own") or {
            name: vars(ForwardPass)[name] for name in ("_look_before", "bytes_left")
        }
        ForwardPass.own = own
        for name, method in own.items():
            setattr(ForwardPass, name, method if is_on else lambda *_arguments: [])

    return switch


def byte_ledger():
    """A whole case: its start, its workloads and its reference."""
    with new_runtime() as runtime:
        for case in (GQA, MLA, Case(model="tiny-sinks", length="autofit")):
            seconds = {False: [], True: []}
            for is_on in [*seconds] * 6:
                started = time.monotonic()
                with engine(case, runtime) as examiner:
                    examiner.engine.run_function("workers", look_at_bytes(is_on))
                    for check in case.ask.checks:
                        examiner.carry_out(check, case.ask)
                seconds[is_on].append(time.monotonic() - started)
            without, with_it = (statistics.median(seconds[key][1:]) for key in seconds)
            growth = with_it / without - 1
            yield f"{case.model}: {without:.2f} s without bytes, {with_it:.2f} s with them, {growth:+.1%}"


def memory():
    def resident():
        return (
            sum(process.memory_info().rss for process in [psutil.Process(), *psutil.Process().children()])
            / 2**30
        )

    with new_runtime() as runtime:
        for case in (GQA, MLA):
            with engine(case, runtime) as examiner:
                for check in case.ask.checks:
                    examiner.carry_out(check, case.ask)
                statuses = [
                    Path(f"/proc/{process.pid}/status").read_text()
                    for process in psutil.Process().children(recursive=True)
                ]
                peak = max(int(text.split("VmHWM:")[1].split()[0]) for text in statuses if "VmHWM:" in text)
                yield f"{case.model}: the largest process peaks at {peak / 2**20:.2f} GiB"
        sizes, brief = [], Case(backend="FLASH_ATTN", workloads=("one-token-prompts",))
        for _ in range(100):
            with engine(brief, runtime) as examiner:
                examiner.carry_out("logprobs", brief.ask)
            sizes.append(resident())
        yield f"the runner and its servers: {sizes[9]:.3f} GiB after 10 cases, {sizes[-1]:.3f} GiB after 100"


def smoke():
    suite = ("-p", "kvguard", "--kvguard-suite=smoke", "--kvguard-device=virtual")
    serial, parallel = pytest_seconds(*suite), pytest_seconds(*suite, "-n2")
    yield f"smoke: serial {serial:.0f} s, -n 2 {parallel:.0f} s, {serial / parallel:.2f}x"
    fresh = pytest_seconds(*suite, "-n2", "-p", "fresh", files={"fresh.py": FRESH_PROCESSES})
    yield f"smoke, -n 2, with a fresh process per case: {fresh:.0f} s, {fresh / parallel:.1f}x"


def inert():
    files = {
        "test_other.py": (
            "import pytest\n@pytest.mark.parametrize('n', range(100))\ndef test_it(n): assert n >= 0"
        )
    }
    pairs = [
        (pytest_seconds("-p", "no:kvguard", files=files), pytest_seconds(files=files)) for _ in range(15)
    ]
    without, with_it = map(statistics.median, zip(*pairs, strict=True))
    yield (
        f"an unrelated run: {without:.3f} s without kvguard, {with_it:.3f} s with it, "
        f"{with_it / without - 1:+.1%}"
    )


def suite_of(cases):
    lengths = [f"reduced:{100 + index}" for index in range(cases // 10)]
    return f"[[matrix]]\nblock_size = {list(range(16, 176, 16))}\nlength = {lengths}\n"


def collection():
    def seconds(cases):
        files = {"suite.toml": suite_of(cases)}
        return pytest_seconds("--collect-only", "--kvguard-suite=suite.toml", files=files)

    few, many = seconds(500), seconds(5000)
    yield f"collecting: 500 cases {few:.2f} s, 5,000 cases {many:.2f} s, {many / few:.1f}x"


def seconds_without_engines(cases):
    """Wall and CPU time, for cases with the default three checks and a report."""

    def cpu_seconds():
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "suite.toml").write_text(suite_of(cases) + "needs_real_gpu = true")
        options = ["--kvguard-suite=suite.toml", "--kvguard-device=virtual", "--kvguard-report=report"]
        wall, cpu = time.monotonic(), cpu_seconds()
        # It exits with 1, since no engine ran.
        subprocess.run([sys.executable, "-m", "pytest", *options], cwd=folder, stdout=subprocess.DEVNULL)
        wall, cpu = time.monotonic() - wall, cpu_seconds() - cpu
        report = json.loads(Path(folder, "report/report.json").read_text())
    if [case["outcome"] for case in report["cases"]] != ["not-run"] * cases:
        sys.exit(f"The report does not hold {cases:,} cases that were not run.")
    return wall, cpu


def scale():
    _, start_up = seconds_without_engines(10)
    cpu_for_each = {}
    for cases in (1_000, 10_000):
        wall, cpu = seconds_without_engines(cases)
        cpu_for_each[cases] = (cpu - start_up) / (cases - 10)
        yield (
            f"{cases:,} cases without an engine: {wall:.1f} s, {cpu:.1f} s of CPU, "
            f"{1000 * cpu_for_each[cases]:.1f} ms of CPU for each"
        )
    growth = cpu_for_each[10_000] / cpu_for_each[1_000]
    yield f"a case among 10,000 costs {growth:.2f} times one among 1,000"
    if wall > MOST_SECONDS or growth > MOST_GROWTH:
        sys.exit(f"Too slow: the limits are {MOST_SECONDS} s and {MOST_GROWTH} times.")


if __name__ == "__main__":
    benchmarks = {
        each.__name__: each for each in (start, ledger, byte_ledger, memory, smoke, inert, collection, scale)
    }
    print(f"{len(os.sched_getaffinity(0))} cores, virtual GPU")
    for name in sys.argv[1:] or benchmarks:
        for line in benchmarks[name]():
            print(line, flush=True)
