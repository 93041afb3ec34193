"""What a twin's case costs, as the table in docs/measurements.md.

python benchmarks/twins.py MODEL...

Each MODEL is a hub name or a folder with a config.json, and gets a pytest run of its own at `autofit`.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

_SAMPLE_SECONDS = 1


def memory(run: psutil.Process, folder: Path) -> int:
    """Proportional, since forks share most of their pages."""
    total = 0
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process == run or process.cwd() == str(folder):
                total += process.memory_full_info().pss
    return total


def measure(model: str, gpu: str) -> int:
    """Prints its row, and gives pytest's exit status."""
    source = Path(model).resolve() if Path(model).exists() else model
    options = [f"--kvguard-model=twin:{source}", f"--kvguard-gpu={gpu}", "--kvguard-length=autofit"]
    command = [sys.executable, "-m", "pytest", "-p", "kvguard", "--kvguard-report=report", *options]
    with tempfile.TemporaryDirectory() as name:
        folder, started, peak = Path(name).resolve(), time.monotonic(), 0
        run = psutil.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
        while run.poll() is None:
            peak = max(peak, memory(run, folder))
            time.sleep(_SAMPLE_SECONDS)
        seconds = time.monotonic() - started
        (case,) = json.loads((folder / "report/report.json").read_text())["cases"]
    metrics, logprobs = case["metrics"], case["logprobs"] or {}
    figures = [metrics.get("noise"), logprobs.get("tolerance"), metrics.get("lost_write_signal")]
    cells = [Path(model).name, case["outcome"], logprobs.get("reference", "")]
    cells += ["" if each is None else f"{each:.2f}" for each in figures]
    print(f"| {' | '.join(cells)} | {seconds:.0f} s | {peak / 2**30:.1f} GiB |", flush=True)
    return int(run.returncode)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", metavar="MODEL")
    parser.add_argument("--gpu", default="h100")
    arguments = parser.parse_args()
    print("| Twin of | Outcome | Reference | Noise | Tolerance | One lost write | Whole run | Peak memory |")
    print("|---" * 8 + "|")
    statuses = [measure(each, arguments.gpu) for each in arguments.models]
    sys.exit(any(statuses))
