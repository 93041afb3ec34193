"""kvguard as a user gets it: in a new environment, and outside its checkout."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from pytest_kvguard.support import installation

ROOT = Path(__file__).parents[2]
LINE = "HuggingFaceTB/SmolLM2-135M-Instruct --max-model-len 4096 --block-size 32 --port 8001"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_smoke_and_a_serve_line_pass(tmp_path, source):
    """The git URL gives the last commit."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(*command):
        subprocess.run(command, cwd=tmp_path, env=environment, check=True)

    if source == "wheel":
        run("uv", "build", "--quiet", "--wheel", "--out-dir", tmp_path, ROOT)
    requirement = next(tmp_path.glob("*.whl"), f"git+{ROOT.as_uri()}")
    run("uv", "venv", "--quiet", "--python", sys.executable)
    pinned = f"vllm=={installation.version('vllm')}"
    run("uv", "pip", "install", "--quiet", "--python", ".venv", "--compile-bytecode", requirement, pinned)

    for report, options in (("smoke", ["--kvguard-suite", "smoke"]), ("serve", ["--kvguard-serve", LINE])):
        run(".venv/bin/pytest", "-p", "kvguard", f"--kvguard-report={report}", *options)
        written = json.loads((tmp_path / report / "report.json").read_text())
        assert {case["outcome"] for case in written["cases"]} == {"passed"}
        assert written["environment"]["vllm_path"].startswith(str(tmp_path))
        assert "function drawMap" in (tmp_path / report / "report.html").read_text()
    assert list(tmp_path.glob(".venv/lib/*/site-packages/pytest_kvguard/tools/reproduce/templates/*.jinja"))
