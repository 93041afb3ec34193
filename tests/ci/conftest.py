"""A copy of ci/ in another repository, and a package index of stand-ins that are a few lines each."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

# Stands for pytest, kvguard's command and FlashInfer's, and notes how and where it was run.
RECORDER = """
import importlib.metadata, json, os, pathlib, sys
version = importlib.metadata.version("vllm")
with open(os.environ["CALLS"], "a") as calls:
    call = {"command": [__package__, *sys.argv[1:]], "prefix": sys.prefix, "vllm": version}
    print(json.dumps(call), file=calls)
for argument in sys.argv:
    if argument.startswith("--kvguard-report="):
        report = pathlib.Path(argument.partition("=")[2])
        report.mkdir(parents=True, exist_ok=True)
        (report / "report.json").write_text(json.dumps({"environment": {"vllm": version}}))
sys.exit(os.environ.get("FAILING") == __package__)
"""


def write_wheel(folder, name, version, files, requires=""):
    stem = f"{name.replace('-', '_')}-{version}"
    path = folder / f"{stem}-py3-none-any.whl"
    folder.mkdir(parents=True, exist_ok=True)
    files = {
        **files,
        f"{stem}.dist-info/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{requires}",
        f"{stem}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    with zipfile.ZipFile(path, "w") as wheel:
        for file, text in files.items():
            wheel.writestr(file, text)
        wheel.writestr(f"{stem}.dist-info/RECORD", "".join(f"{file},,\n" for file in files))
    return path


def write_vllm_source(folder, mark):
    """Its build backend leaves a mark as soon as it is imported."""
    (folder / "vllm").mkdir(parents=True)
    (folder / "vllm/__init__.py").write_text("")
    (folder / "backend.py").write_text(f"open({str(mark)!r}, 'w').close()\n")
    (folder / "pyproject.toml").write_text(
        '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
        '[project]\nname = "vllm"\ndynamic = ["version"]\n'
    )


@dataclass
class Fork:
    """A vLLM fork with ci/ copied in. The index has vLLM 1.0 and 2.0 as wheels, and 3.0 as source only."""

    scratch: Path
    folder: Path
    variables: dict[str, str]

    def run(self, *command, **variables):
        return subprocess.run(
            command,
            cwd=self.folder,
            env={**self.variables, **{name: str(value) for name, value in variables.items()}},
            capture_output=True,
            text=True,
            timeout=600,
            check=False,
        )

    def install(self, requirement, environment=".venv"):
        for command in (
            ["venv", "--no-project", environment],
            ["pip", "install", "-p", environment, requirement],
        ):
            done = self.run("uv", *command)
            assert done.returncode == 0, done.stderr

    def vllm_wheel(self, folder, version):
        files = {"vllm/__init__.py": "", "flashinfer/__main__.py": RECORDER}
        return write_wheel(self.scratch / folder, "vllm", version, files)

    def nixl_wheel(self, folder, version):
        return write_wheel(self.scratch / folder, "nixl", version, {"nixl/__init__.py": ""})

    def release(self, version):
        page = self.vllm_wheel("index/vllm", version).with_name("index.html")
        files = page.parent.glob("vllm-*")
        page.write_text("\n".join(f'<a href="{file.name}">{file.name}</a>' for file in files))

    def install_own_wheel(self, environment=".venv"):
        self.install(self.vllm_wheel("built", "0.1+fork"), environment)

    @property
    def kvguard_wheel(self):
        files = {"pytest/__main__.py": RECORDER, "pytest_kvguard/__main__.py": RECORDER}
        requires = "Requires-Dist: vllm\nProvides-Extra: nixl\nRequires-Dist: nixl==1.0; extra == 'nixl'\n"
        return write_wheel(self.scratch / "built", "pytest-kvguard", "0.1", files, requires)

    @property
    def pytest_wheel(self):
        return write_wheel(self.scratch / "built", "pytest", "0.1", {"pytest/__main__.py": RECORDER})

    @property
    def calls(self):
        return [json.loads(line) for line in (self.scratch / "calls").read_text().splitlines()]

    def use_real_index(self):
        """For kvguard's own light dependencies."""
        self.variables = {name: value for name, value in self.variables.items() if not name.startswith("UV_")}
        self.variables |= {name: value for name, value in os.environ.items() if name.startswith("UV_")}
        self.variables["UV_PYTHON"] = sys.executable


@pytest.fixture(scope="session")
def bare_path(tmp_path_factory):
    """A PATH with uv, and a python3 that has neither vLLM nor kvguard."""
    folder = tmp_path_factory.mktemp("bare")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    assert shutil.which("uv"), "the scripts in ci/ need uv on PATH"
    return os.pathsep.join([str(folder / "bin"), os.environ["PATH"]])


@pytest.fixture
def fork(tmp_path, bare_path):
    mark, folder, index = tmp_path / "vllm-was-built", tmp_path / "my fork", tmp_path / "index"
    write_vllm_source(folder, mark)
    shutil.copytree(ROOT / "ci", folder / "ci")
    (tmp_path / "calls").touch()
    ours = ("KVGUARD_", "UV_", "VIRTUAL_ENV", "PYTHONPATH", "PYTEST_", "GITHUB_")
    variables = {name: value for name, value in os.environ.items() if not name.startswith(ours)} | {
        "PATH": bare_path,
        "CALLS": str(tmp_path / "calls"),
        "UV_CACHE_DIR": str(tmp_path / "cache"),
        "UV_DEFAULT_INDEX": index.as_uri(),
    }
    made = Fork(tmp_path, folder, variables)

    made.release("1.0")
    nixl = made.nixl_wheel("index/nixl", "1.0")
    nixl.with_name("index.html").write_text(f'<a href="{nixl.name}">{nixl.name}</a>')
    write_vllm_source(tmp_path / "vllm-3.0", mark)
    with tarfile.open(index / "vllm/vllm-3.0.tar.gz", "w:gz") as sdist:
        sdist.add(tmp_path / "vllm-3.0", "vllm-3.0")
    made.release("2.0")

    yield made
    assert not mark.exists(), "a script started to build vLLM"
