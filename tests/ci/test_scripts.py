"""The scripts in ci/, run from a copy. The `fork` fixture fails any test in which vLLM starts to build."""

import importlib.util
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def ran_on(fork):
    return [(call["command"][0], call["vllm"]) for call in fork.calls]


@pytest.mark.parametrize("command", [["run", "python", "-V"], ["pip", "install", "--target=t", "vllm"]])
def test_plain_uv_would_build_the_fork_and_the_sdist(fork, command):
    fork.run("uv", *command)
    mark = fork.scratch / "vllm-was-built"
    assert mark.exists()
    mark.unlink()


@pytest.mark.parametrize(
    "command",
    [["ci/run-suite", "smoke"], ["ci/prepare-gpu", "h100"], ["ci/soak", "1"], ["ci/hunt", "hunt"]],
    ids=" ".join,
)
def test_with_no_vllm_installed_a_script_stops_with_the_remedies(fork, command):
    done = fork.run(*command, KVGUARD_SOURCE=fork.kvguard_wheel)
    assert done.returncode == 2
    assert "vLLM is not installed" in done.stderr
    assert "uv pip install -e ." in done.stderr
    assert "KVGUARD_VLLM" in done.stderr
    assert not fork.calls


@pytest.mark.parametrize("place", [".venv", "VIRTUAL_ENV", "PATH"])
def test_kvguard_is_installed_beside_the_forks_own_wheel_and_leaves_it(fork, place):
    environment = fork.folder / ".venv" if place == ".venv" else fork.scratch / "elsewhere"
    fork.install_own_wheel(environment)
    found_by = {
        ".venv": {},
        "VIRTUAL_ENV": {"VIRTUAL_ENV": environment},
        "PATH": {"PATH": f"{environment}/bin:{fork.variables['PATH']}"},
    }[place]
    done = fork.run("ci/run-suite", "smoke", "-n", "2", KVGUARD_SOURCE=fork.kvguard_wheel, **found_by)
    assert done.returncode == 0, done.stderr
    assert f"Testing the vLLM in {environment}" in done.stdout
    assert fork.calls[0]["command"][-4:] == ["--kvguard-suite", "smoke", "-n", "2"]

    # Once it is there, no source is needed. pytest's status is the script's.
    assert fork.run("ci/run-suite", "smoke", FAILING="pytest", **found_by).returncode == 1
    assert ran_on(fork) == [("pytest", "0.1+fork")] * 2


@pytest.mark.parametrize("own", [None, "0.5"])
def test_nixl_comes_with_kvguard_unless_the_fork_has_its_own(fork, own):
    fork.install_own_wheel()
    if own:
        assert fork.run("uv", "pip", "install", "-p", ".venv", fork.nixl_wheel("built", own)).returncode == 0
    assert fork.run("ci/run-suite", "smoke", KVGUARD_SOURCE=fork.kvguard_wheel).returncode == 0
    assert f"nixl=={own or '1.0'}" in fork.run("uv", "pip", "list", "--format=freeze").stdout


def test_a_fork_is_not_tested_from_outside_where_kvguard_could_not_tell_it_from_a_stock_wheel(fork):
    fork.install("vllm==1.0", fork.scratch / "elsewhere")
    script, fork.folder = fork.folder / "ci/run-suite", fork.scratch
    variables = {"KVGUARD_SOURCE": fork.kvguard_wheel, "VIRTUAL_ENV": fork.scratch / "elsewhere"}
    done = fork.run(script, "smoke", **variables)
    assert (done.returncode, fork.calls) == (2, [])
    assert "Run this inside the fork" in done.stderr

    done = fork.run(script, "smoke", KVGUARD_VLLM="installed", **variables)
    assert done.returncode == 0, done.stderr
    assert ran_on(fork) == [("pytest", "1.0")]


def test_a_project_that_is_no_fork_tests_the_vllm_that_it_installed(fork):
    shutil.rmtree(fork.folder / "vllm")
    fork.install("vllm==1.0")
    assert fork.run("ci/run-suite", "smoke", KVGUARD_SOURCE=fork.kvguard_wheel).returncode == 0
    assert ran_on(fork) == [("pytest", "1.0")]


def test_kvguards_own_scripts_do_not_test_the_pinned_vllm_from_inside_a_fork(fork):
    done = fork.run(own_checkout(fork) / "ci/run-suite", "smoke")
    assert done.returncode == 2
    assert "vLLM is not installed" in done.stderr


def own_checkout(fork):
    checkout = fork.scratch / "kvguard"
    shutil.copytree(ROOT / "ci", checkout / "ci")
    (checkout / "pyproject.toml").write_text(
        '[project]\nname = "pytest-kvguard"\nversion = "0.1"\ndependencies = ["vllm==1.0", "pytest"]\n'
        f'[tool.uv.sources]\npytest = {{ path = "{fork.pytest_wheel}" }}\n'
    )
    return checkout


def test_in_kvguards_checkout_the_pinned_vllm_is_installed_and_tested(fork):
    fork.folder = own_checkout(fork)
    done = fork.run("ci/run-suite", "smoke", KVGUARD_REPORT="elsewhere")
    assert done.returncode == 0, done.stderr
    assert ran_on(fork) == [("pytest", "1.0")]
    assert (fork.folder / "elsewhere/report.json").exists()


@pytest.mark.parametrize(("release", "version"), [("1.0", "1.0"), ("v1.0", "1.0"), ("newest", "2.0")])
def test_a_named_release_gets_its_wheel_and_an_environment_of_its_own(fork, release, version):
    done = fork.run("ci/run-suite", "smoke", KVGUARD_SOURCE=fork.kvguard_wheel, KVGUARD_VLLM=release)
    assert done.returncode == 0, done.stderr
    assert ran_on(fork) == [("pytest", version)]
    assert Path(fork.calls[0]["prefix"]).parent == fork.folder / ".releases"
    assert "--kvguard-vllm=installed" in fork.calls[0]["command"]


def test_a_forks_python_can_be_checked_over_a_release(fork):
    done = fork.run(
        "ci/run-suite", "smoke", "--kvguard-vllm", ".", KVGUARD_SOURCE=fork.kvguard_wheel, KVGUARD_VLLM="1.0"
    )
    assert done.returncode == 0, done.stderr
    assert [word for word in fork.calls[0]["command"] if "-vllm" in word] == ["--kvguard-vllm"]


def test_a_release_with_no_suite_named_still_collects_a_projects_own_tests(fork):
    shutil.rmtree(fork.folder / "vllm")
    assert fork.run("ci/run-release", "1.0", "-k", "mine", KVGUARD_SOURCE=fork.kvguard_wheel).returncode == 0
    assert fork.calls[0]["command"][1:] == ["-p", "kvguard", "--kvguard-report=kvguard-report", "-k", "mine"]


@pytest.mark.parametrize("release", ["3.0", "../1.0", "latest"])
def test_a_release_with_no_wheel_is_refused(fork, release):
    done = fork.run("ci/run-release", release, KVGUARD_SOURCE=fork.kvguard_wheel)
    assert done.returncode != 0
    assert release in done.stderr
    assert not fork.calls


@pytest.mark.parametrize(
    ("arguments", "variable", "resolved"),
    [
        (["newest"], "1.0", "2.0"),
        ([], "newest", "2.0"),
        (["pinned"], "1.0", "1.0"),
        (["pinned"], "", "pinned"),
    ],
)
def test_newest_is_resolved_to_the_newest_wheel(fork, arguments, variable, resolved):
    assert fork.run("ci/resolve-release", *arguments, KVGUARD_VLLM=variable).stdout == f"{resolved}\n"


@pytest.mark.parametrize("source", ["", "pytest-kvguard", "kvguard==0.1", "../no/such.whl"])
@pytest.mark.parametrize(
    "command",
    [["ci/run-suite", "smoke"], ["ci/run-release", "1.0"], ["ci/merge-reports", "merged", "shard"]],
    ids=lambda command: command[0],
)
def test_kvguard_is_never_looked_up_by_name(fork, command, source):
    fork.install_own_wheel()
    done = fork.run(*command, KVGUARD_SOURCE=source)
    assert done.returncode == 2
    assert "KVGUARD_SOURCE" in done.stderr
    assert "no package index" in done.stderr


@pytest.mark.parametrize(
    "command",
    [["ci/run-suite", "smoke"], ["ci/run-release", "1.0"], ["ci/merge-reports", "kvguard-report", "shard"]],
    ids=lambda command: command[0],
)
def test_a_script_that_stops_early_leaves_no_earlier_report(fork, command):
    folder = fork.folder / "kvguard-report"
    (folder / "cases/old").mkdir(parents=True)
    for name in ("report.json", "report.md", "cases/old/engine.log", "notes.txt"):
        (folder / name).write_text("green")
    assert fork.run(*command).returncode == 2
    assert [path.name for path in folder.rglob("*") if path.is_file()] == ["notes.txt"]


def test_a_merge_that_stops_early_keeps_the_data_of_an_input_that_is_its_output(fork):
    write_shards(fork.folder)
    (fork.folder / "shard-1/report.md").write_text("green")
    assert fork.run("ci/merge-reports", "./shard-1/", "shard-1", "shard-2").returncode == 2
    assert [path.name for path in (fork.folder / "shard-1").iterdir()] == ["report.json"]


def test_a_hunt_runs_on_the_vllm_that_a_suite_would(fork):
    done = fork.run("ci/hunt", "kept", "--seed", "7", KVGUARD_SOURCE=fork.kvguard_wheel, KVGUARD_VLLM="1.0")
    assert done.returncode == 0, done.stderr
    (call,) = fork.calls
    assert (call["vllm"], call["command"][1:]) == (
        "1.0",
        ["hunt", "kept", "--seed", "7", "--kvguard-vllm=installed"],
    )


@pytest.mark.parametrize("vllm", ["pinned", "1.0"])
def test_the_kernels_the_doctor_and_the_suite_share_an_environment(fork, vllm):
    fork.install_own_wheel()
    variables = {"KVGUARD_SOURCE": fork.kvguard_wheel, "KVGUARD_VLLM": vllm}
    assert fork.run("ci/prepare-gpu", "h100-quick", "--gsm8k-data", "data", **variables).returncode == 0
    assert fork.run("ci/run-suite", "h100-quick", **variables).returncode == 0
    kernels, doctor, suite = fork.calls
    assert kernels["command"] == ["flashinfer", "download-kernels"]
    assert doctor["command"][1:7] == ["doctor", "--device", "real", "h100-quick", "--gsm8k-data", "data"]
    assert kernels["prefix"] == doctor["prefix"] == suite["prefix"]


@pytest.mark.parametrize(("failing", "status"), [("flashinfer", 0), ("pytest_kvguard", 1)])
def test_the_doctor_decides_whether_a_gpu_job_goes_on(fork, failing, status):
    fork.install_own_wheel()
    done = fork.run("ci/prepare-gpu", "h100", KVGUARD_SOURCE=fork.kvguard_wheel, FAILING=failing)
    assert done.returncode == status


def write_shards(folder):
    report = json.loads((ROOT / "tests/formats/report-1.json").read_text())
    passed = {**report["cases"][0], "outcome": "passed", "reason": None, "findings": []}
    for part in (1, 2):
        case = {**passed, "id": f"{passed['id']}-{part}"}
        shard = {**report, "shard": [part, 2], "planned": [case["id"]], "cases": [case], "problems": []}
        (folder / f"shard-{part}").mkdir()
        (folder / f"shard-{part}/report.json").write_text(json.dumps(shard))


def real_source(fork, kind):
    """Only what a wheel is made of, so that the working tree's state does not matter."""
    folder = fork.folder / "kvguard"  # which, given as it stands, is a folder and not a package's name
    for name in ("pytest_kvguard", "suites"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    if kind == "wheel":
        fork.run("uv", "build", "--no-config", "--wheel", "--out-dir", "dist", folder)
        return next(fork.folder.glob("dist/*.whl"))
    if kind == "git":
        git = ["git", "-C", folder, "-c", "user.name=Test", "-c", "user.email=test@example.com"]
        for command in (["init"], ["add", "."], ["commit", "-m", "Start"]):
            fork.run(*git, *command)
        return f"git+{folder.rename(fork.scratch / 'remote').as_uri()}"
    return folder.name


@pytest.mark.parametrize("kind", ["folder", "wheel", "git"])
def test_a_real_merge_installs_kvguard_from_its_source(fork, kind):
    fork.use_real_index()
    write_shards(fork.folder)
    # Were any asked for, the install would fail on this, and not download gigabytes.
    (fork.scratch / "impossible.txt").write_text("vllm<0\ntorch<0\nnixl<0\n")
    done = fork.run(
        *["ci/merge-reports", "merged", "shard-1", "shard-2"],
        KVGUARD_SOURCE=real_source(fork, kind),
        GITHUB_STEP_SUMMARY="summary.md",
        UV_CONSTRAINT=fork.scratch / "impossible.txt",
    )
    assert done.returncode == 0, done.stderr
    assert len(json.loads((fork.folder / "merged/report.json").read_text())["cases"]) == 2
    assert (fork.folder / "summary.md").read_text() == (fork.folder / "merged/report.md").read_text()


@pytest.mark.parametrize("script", ["ci/merge-reports", ROOT / "ci/merge-reports"], ids=["copy", "checkout"])
def test_a_merge_with_no_source_named_is_red_for_a_missing_shard(fork, script):
    fork.use_real_index()
    write_shards(fork.folder)
    done = fork.run(script, "merged", "shard-1", VIRTUAL_ENV=sys.prefix)
    assert done.returncode == 1, done.stderr
    assert "Shard 2/2 is missing" in done.stdout


def test_a_real_case_runs_on_a_fork_that_is_installed_in_place(fork):
    shutil.rmtree(fork.folder / "vllm")
    (fork.folder / "vllm").symlink_to(Path(importlib.util.find_spec("vllm").origin).parent)
    (fork.folder / "tests").mkdir()
    for file in ("conftest.py", "test_fork.py"):
        (fork.folder / "tests" / file).write_text("import a_test_dependency_of_the_fork\n")
    case = "h100-tiny-gqa-FLASH_ATTN-bs16-reduced"
    done = fork.run(
        *["ci/run-suite", "smoke", "--kvguard-case", case, "--kvguard-device", "virtual"],
        VIRTUAL_ENV=sys.prefix,
        GITHUB_STEP_SUMMARY="summary.md",
    )
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads((fork.folder / "kvguard-report/report.json").read_text())
    assert [(each["id"], each["outcome"]) for each in report["cases"]] == [(case, "passed")]
    assert "1 passed" in (fork.folder / "summary.md").read_text()


@pytest.mark.parametrize("words", [[], ["0"], ["-n", "2"], ["many"]], ids=" ".join)
def test_a_soak_of_no_seeds_is_refused(words):
    done = subprocess.run([ROOT / "ci/soak", *words], capture_output=True, text=True, check=False)
    assert (done.returncode, "usage: ci/soak SEEDS" in done.stderr) == (2, True)
