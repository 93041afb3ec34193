"""What the pipelines run, and when. ci/check-pipelines validates their syntax."""

import itertools
import json
import os
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from pytest_kvguard.matrix import suite
from pytest_kvguard.support import installation

CI = Path(__file__).parents[2] / "ci"
GPU_PIPELINES = ["gpu-quick", "gpu-matrix", "nightly"]
VOLUME = "/cache/bkcache"  # where Buildkite's hosted agents mount theirs


def load(service, name):
    return yaml.safe_load((CI / service / f"{name}.yml").read_text())


def scripts(service, name):
    """Each job's commands as one text, for an H100 where the job is a matrix."""
    if service == "buildkite":
        commands = [step["command"] for step in load(service, name)["steps"]]
        return ["\n".join(each) if isinstance(each, list) else each for each in commands]
    jobs = load(service, name)["jobs"].values()
    texts = ["\n".join(step.get("run", "") for step in job["steps"]) for job in jobs]
    return [text.replace("${{ matrix.gpu }}", "h100") for text in texts]


def test_pushes_get_the_quick_suites_and_a_schedule_the_full_ones():
    # YAML reads the key `on` as true.
    assert load("github", "gpu-quick")[True].keys() == {"push", "workflow_dispatch"}
    assert load("github", "gpu-matrix")[True].keys() == {"schedule", "workflow_dispatch"}
    steps = load("buildkite", "gpu-matrix")["steps"]
    (on_push,) = [step for step in steps if step["if"] != 'build.source != "webhook"']
    assert on_push["command"].endswith("ci/buildkite/gpu-quick.yml")


@pytest.mark.parametrize("name", GPU_PIPELINES)
def test_runs_do_not_pile_up(name):
    assert load("github", name)["concurrency"]["group"]
    steps = [step for step in load("buildkite", name)["steps"] if "ci/run-suite" in str(step["command"])]
    assert steps
    for step in steps:
        assert step["concurrency_group"]
        assert step["concurrency"] == step.get("parallelism", 1)


@pytest.mark.parametrize("service", ["github", "buildkite"])
@pytest.mark.parametrize(("name", "suffix"), [("gpu-quick", "-quick"), ("gpu-matrix", "")])
def test_a_gpu_job_prepares_for_its_own_suite_and_never_falls_back(service, name, suffix):
    jobs = [text for text in scripts(service, name) if "ci/run-suite" in text]
    assert jobs
    for text in jobs:
        match = re.search(r"ci/prepare-gpu (\S+)\n.*ci/run-suite \1 --kvguard-device real", text)
        assert match[1] in {f"h100{suffix}", f"b200{suffix}"} & suite.shipped().keys()


def test_github_resolves_newest_once_for_all_shards(fork):
    jobs = load("github", "nightly")["jobs"]
    script = jobs["resolve"]["steps"][-1]["run"]
    releases = '["pinned", "newest", "2.0"]'
    done = fork.run("bash", "-eo", "pipefail", "-c", script, RELEASES=releases, GITHUB_OUTPUT="output")
    assert done.returncode == 0, done.stderr
    assert json.loads((fork.folder / "output").read_text().removeprefix("releases=")) == ["2.0", "pinned"]
    for job in ("shard", "merge"):
        assert "needs.resolve.outputs.releases" in jobs[job]["strategy"]["matrix"]["vllm"]


def test_buildkite_resolves_newest_once_for_all_shards(fork):
    agent = 'buildkite-agent() { if [ "$2" = set ]; then echo "$4" >"$3"; else cat "$3"; fi; }'
    no_gpu = "nvidia-smi() { false; }"

    def run(script, **variables):
        # On upload, Buildkite fills in ${NAME:-default} and turns $$ into $.
        script = re.sub(r"(?<!\$)\$\{\w+:-(\w+)\}", r"\1", script).replace("$$", "$")
        done = fork.run("bash", "-ec", "\n".join([agent, no_gpu, script]), **variables)
        assert done.returncode == 0, done.stderr

    resolve, _, _, newest, *_ = scripts("buildkite", "nightly")
    run(resolve)
    fork.release("4.0")
    job = {"BUILDKITE_PARALLEL_JOB": 2, "BUILDKITE_PARALLEL_JOB_COUNT": 8, "BUILDKITE_BUILD_NUMBER": 5}
    run(newest, KVGUARD_SOURCE=fork.kvguard_wheel, **job)
    (call,) = fork.calls
    assert (call["vllm"], call["command"][-1]) == ("2.0", "3/8")
    assert fork.run("ci/resolve-release", "newest").stdout == "4.0\n"


@pytest.mark.parametrize("service", ["github", "buildkite"])
def test_the_nightly_goes_on_where_a_runner_has_one_kind_of_gpu(service):
    lines = (CI / service / "nightly.yml").read_text().splitlines()
    checks = [line for line in lines if "ci/prepare-gpu" in line]
    assert checks
    assert all("--device auto --allow-partial" in line for line in checks)


def test_github_saves_a_red_hunts_corpus_where_the_next_one_looks():
    steps = load("github", "nightly")["jobs"]["hunt"]["steps"]
    restore, save = [step for step in steps if step.get("uses", "").startswith("actions/cache/")]
    assert save["if"] == "always()"
    assert save["with"]["path"] == restore["with"]["path"] == "hunt/corpus"
    assert save["with"]["key"].startswith(restore["with"]["restore-keys"])


def test_buildkite_keeps_a_hunts_corpus_outside_the_checkout(tmp_path):
    *before, _ = scripts("buildkite", "nightly")[-1].replace("$$", "$").splitlines()
    variables = {"KVGUARD_CACHE": str(tmp_path / "kept"), "PATH": os.environ["PATH"]}
    subprocess.run(["bash", "-ec", "\n".join(before)], cwd=tmp_path, env=variables, check=True)
    assert (tmp_path / "hunt/corpus").resolve() == tmp_path / "kept/corpus"


def test_a_pull_request_runs_the_same_shipped_suites_on_both_services():
    on_github = load("github", "pull-request")["jobs"]["virtual"]["strategy"]["matrix"]["suite"]
    (step,) = load("buildkite", "pull-request")["steps"]
    assert on_github == step["matrix"] == ["smoke", "regressions", "pull-request"]
    assert set(on_github) <= suite.shipped().keys()


@pytest.mark.parametrize("service", ["github", "buildkite"])
@pytest.mark.parametrize("is_fork", [True, False])
def test_a_pull_request_to_a_fork_is_checked_and_not_the_installed_vllm(tmp_path, service, is_fork):
    if is_fork:
        (tmp_path / "vllm").mkdir()
        (tmp_path / "vllm/__init__.py").touch()
    (text,) = scripts(service, "pull-request")
    script = text[text.index("if [ -f vllm/") :].replace("$$", "$").replace("ci/run-suite", "echo")
    script = re.sub(r"\$?{{.*?}}", "smoke", script)
    words = subprocess.check_output(["bash", "-ec", script], cwd=tmp_path, text=True).split()
    assert (words[0], "--kvguard-vllm=." in words) == ("smoke", is_fork)


@pytest.mark.parametrize(("name", "job"), [("pull-request", "virtual"), ("nightly", "shard")])
def test_github_restores_the_folder_that_kernels_are_built_into(monkeypatch, name, job):
    for variable in ("KVGUARD_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(variable, raising=False)
    job = load("github", name)["jobs"][job]
    before = itertools.takewhile(lambda step: "ci/run-suite" not in step.get("run", ""), job["steps"])
    (cache,) = [step["with"] for step in before if step.get("uses", "").startswith("actions/cache@")]
    assert installation.kernel_cache_folder().match(str(Path(cache["path"]).expanduser()))
    # Of jobs that share a key, only the first saves.
    for part in ["github.run_id", *(f"matrix.{axis}" for axis in job["strategy"]["matrix"])]:
        assert part in cache["key"]
    assert all(cache["key"].startswith(prefix) for prefix in cache["restore-keys"].splitlines())


@pytest.mark.parametrize("name", ["pull-request", "nightly"])
@pytest.mark.parametrize("is_hosted", [True, False])
def test_buildkite_builds_kernels_into_its_volume_where_it_has_one(tmp_path, name, is_hosted):
    volume = str(tmp_path if is_hosted else tmp_path / "absent")
    expected = load("buildkite", name)["cache"].replace(VOLUME, volume) if is_hosted else ""
    jobs = [text for text in scripts("buildkite", name) if "ci/run-suite" in text]
    assert jobs
    for text in jobs:
        (line,) = [line for line in text.partition("ci/run-suite")[0].splitlines() if VOLUME in line]
        script = line.replace(VOLUME, volume).replace("$$", "$") + "; printenv KVGUARD_CACHE || true"
        assert subprocess.check_output(["bash", "-ec", script], env={}, text=True).strip() == expected
