"""Runs a vLLM script in a process of its own."""

import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pytest_kvguard import virtual_gpu
from pytest_kvguard.engine import diagnosis, launch, servers
from pytest_kvguard.support.journal import Journal

Ended = subprocess.CompletedProcess[str]


def on_virtual_gpu(
    command: Sequence[str], capability: tuple[int, int], compiles: bool = False, **options: Any
) -> Ended:
    """`options` are those of `subprocess.run`. What vLLM catches and carries on from still counts."""
    variables = {**virtual_gpu.graph_variables(not compiles), **_environment(), **virtual_gpu.ENVIRONMENT}
    with tempfile.TemporaryDirectory(prefix="kvguard-") as folder:
        start = [sys.executable, "-P", "-m", "pytest_kvguard.inside.script", str(list(capability)), folder]
        ended = subprocess.run([*start, *command], env=variables, text=True, errors="replace", **options)
        journal = Journal(Path(folder))
        if error := diagnosis.missing_kernel(journal):
            raise error
        if faults := journal.kernel_faults():
            told = f"kvguard: {faults[0].rule}: {faults[0].message}\n{faults[0].callers}"
            if ended.stdout is None:
                print(told, file=sys.stderr)
            else:
                ended.stdout += f"\n{told}\n"
            ended.returncode = ended.returncode or 1
    return ended


def on_real_gpu(command: Sequence[str], **options: Any) -> Ended:
    return subprocess.run(
        [sys.executable, *command], env=_environment(), text=True, errors="replace", **options
    )


def _environment() -> dict[str, str]:
    return servers.environment() | launch.PRIVATE
