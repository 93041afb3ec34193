"""`kvguard doctor`, and the same check in a run, on simulated machines that each lack one thing."""

import http.server
import json
import os
import re
import subprocess
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

import pynvml
import pytest
from machines import GIB, Card

from pytest_kvguard.domain.ask import RunSettings
from pytest_kvguard.engine import devices
from pytest_kvguard.matrix.case import Case
from pytest_kvguard.session import preflight
from pytest_kvguard.support import installation

SUITE = """
[[matrix]]
gpu = "h100"
backend = ["FLASH_ATTN", "FLASHINFER"]
needs_real_gpu = true

[[matrix]]
gpu = "h100"
model = "tiny-sparse-mla"
backend = "FLASHMLA_SPARSE"

[[matrix]]
gpu = "h100"
model = "./trained"
checks = "gsm8k"
gsm8k = { questions = 2, shots = 1, min_accuracy = 0.3 }
"""
QUESTION = '{"question": "One?", "answer": "#### 1"}\n'


@dataclass
class Answer:
    status: int
    text: str

    def named(self, state):
        return set(re.findall(rf"^{state} +(\S.*?)  ", self.text, re.MULTILINE))

    def says(self, words):
        return words in " ".join(self.text.split())


def doctor(*arguments):
    command = [sys.executable, "-m", "pytest_kvguard", "doctor", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert "Traceback" not in done.stdout + done.stderr
    return Answer(done.returncode, done.stdout + done.stderr)


def weigh(gibibytes, name="model.safetensors"):
    with Path("trained", name).open("wb") as file:
        file.truncate(gibibytes * GIB)


@pytest.fixture
def h100(machine, pytester, monkeypatch):
    """A machine with all that the suite needs."""
    machine.has(Card())
    machine.has_toolkit()
    monkeypatch.setenv("KVGUARD_CACHE", str(pytester.path / "cache"))
    monkeypatch.setenv("HF_HOME", str(pytester.path / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    pytester.makefile(".toml", suite=SUITE)
    (pytester.mkdir("trained") / "config.json").write_text("{}")
    Path("trained/tokenizer.json").write_text("{}")
    weigh(30)
    data = pytester.mkdir("data")
    for split in ("train", "test"):
        (data / f"{split}.jsonl").write_text(2 * QUESTION)
    return machine


def check(*more):
    return doctor("suite.toml", "--gsm8k-data=data", *more)


def test_a_machine_with_everything_can_run_the_suite_and_hears_so_in_seconds(h100):
    started = sum(os.times()[2:4])
    answer = check()
    assert sum(os.times()[2:4]) - started < 5
    assert (answer.status, answer.named("lacking")) == (0, set()), answer.text
    assert answer.named("ok") == {
        "vLLM", "GPU", "driver", "C compiler", "nvcc", "ninja", "FlashInfer's cubins", "disk", "models",
        "data",
    }  # fmt: skip
    assert answer.says("4 on NVIDIA H100")


def remove(path):
    return lambda machine, _: (machine.folder / path).unlink()


def variable(name, value):
    return lambda _, monkeypatch: monkeypatch.setenv(name, value)


def write(path, text):
    return lambda *_: Path(path).write_text(text)


LACKS = {
    "broken driver": (
        lambda machine, _: machine.has(Card(), status=pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH),
        "driver",
        "Repair the driver",
    ),
    "old driver": (lambda machine, _: machine.has(Card(), cuda=11080), "driver", "Upgrade the driver"),
    "busy GPU": (lambda machine, _: machine.has(Card(used=70)), "GPU", "End what holds it"),
    "small slice": (
        lambda machine, _: machine.has(Card(slices=(Card("MIG 1g.18gb", memory=16),))),
        "GPU memory",
        "Use a larger GPU",
    ),
    "no nvcc": (remove("cuda/bin/nvcc"), "nvcc", "point CUDA_HOME"),
    "old nvcc": (lambda machine, _: machine.has_toolkit(nvcc="12.8"), "nvcc", "12.9 is needed"),
    "no C++ compiler": (remove("bin/c++"), "nvcc", "apt-get install g++"),
    "no ninja": (remove("bin/ninja"), "ninja", "uv pip install ninja"),
    "no cubins": (
        lambda machine, _: machine.package("flashinfer-cubin", None),
        "FlashInfer's cubins",
        "flashinfer download-kernels",
    ),
    "stale cubins": (
        lambda machine, _: machine.package("flashinfer-cubin", "0.0.1"),
        "FlashInfer's cubins",
        "is 0.0.1",
    ),
    "no C compiler": (remove("bin/cc"), "C compiler", "apt-get install gcc"),
    "broken C compiler": (variable("CC", "/bin/false"), "C compiler", "python3-dev"),
    "cache is a file": (variable("KVGUARD_CACHE", "suite.toml/cache"), "disk", "Point KVGUARD_CACHE"),
    "no weights": (lambda *_: Path("trained/model.safetensors").unlink(), "models", "has no weights"),
    "lost shard": (
        write(
            "trained/model.safetensors.index.json",
            json.dumps({"weight_map": {"a": "model.safetensors", "b": "second.safetensors"}}),
        ),
        "models",
        "lacks second.safetensors",
    ),
    "bad config": (write("trained/config.json", "{"), "models", "not valid JSON"),
    "no tokenizer": (lambda *_: Path("trained/tokenizer.json").unlink(), "models", "has no tokenizer"),
    "no linker": (remove("bin/ld"), "C compiler", "cannot build"),
    "too few questions": (write("data/test.jsonl", QUESTION), "data", "the data has 1"),
    "no data": (write("data/test.jsonl", ""), "data", "holds no questions"),
}


@pytest.mark.parametrize("lack", LACKS)
def test_each_lack_is_named_alone_with_its_remedy(h100, monkeypatch, lack):
    take_away, need, remedy = LACKS[lack]
    take_away(h100, monkeypatch)
    answer = check()
    assert (answer.status, answer.named("lacking")) == (1, {need}), answer.text
    assert answer.says(remedy)
    assert answer.says("cannot run suite.toml")


def test_without_its_gpu_a_suite_runs_only_in_part(h100):
    h100.has()
    answer = check()
    assert (answer.status, answer.named("partial"), answer.named("lacking")) == (1, {"GPU"}, set())
    assert answer.says("2 on virtual h100. 2 more need a real h100 GPU")
    assert check("--device=real").named("lacking") == {"GPU"}
    assert check("--device=virtual").status == check("--allow-partial").status == 0


def test_only_what_the_cases_need_is_asked_for(h100):
    for tool in ("cuda/bin/nvcc", "bin/ninja"):
        (h100.folder / tool).unlink()
    assert check("-k", "FLASH_ATTN").named("lacking") == {"nvcc", "ninja"}  # for FlashInfer's sampler
    assert check("-k", "FLASH_ATTN", "--allow-partial").status == 1
    h100.package("flashinfer-cubin", None)
    assert check("-k", "FLASH_ATTN").status == 0
    assert check("-k", "SPARSE").named("lacking") == {"nvcc"}
    h100.has(Card("NVIDIA B200", (10, 0)))  # where `auto` would quietly pass FlashInfer over
    assert check("--kvguard-gpu=b200", "-k", "trained").named("lacking") == {
        "nvcc", "ninja", "FlashInfer's cubins",
    }  # fmt: skip


def test_kernels_that_are_built_already_or_vouched_for_need_no_more(h100, monkeypatch):
    (h100.folder / "bin/ninja").unlink()
    h100.package("flashinfer-cubin", None)
    h100.package("flashinfer-jit-cache", f"{installation.version('flashinfer-python')}+cu130")
    monkeypatch.setenv("VLLM_HAS_FLASHINFER_CUBIN", "1")
    assert check().status == 0


def test_a_gpu_that_another_run_has_leased_is_no_lack(h100):
    card = Card()
    h100.has(card)
    with devices.lease(tuple(devices.visible_gpus()), 1):
        h100.has(Card(used=70, identity=card.identity))
        answer = check()
    assert answer.status == 0
    assert answer.says("wait their turn")


def test_a_run_waits_for_a_gpu_that_the_last_job_is_leaving(h100):
    card = Card()
    h100.has(Card(used=70, identity=card.identity))
    freeing = threading.Timer(3, h100.has, [card])
    freeing.start()
    preflight.check([Case(backend="FLASH_ATTN")], RunSettings())
    assert devices.visible_gpus()[0].is_idle
    freeing.join()


def test_settings_that_kvguard_cannot_step_are_named(h100, pytester):
    pytester.makefile(".toml", suite="[[matrix]]\nengine = { data_parallel_size = 2 }")
    answer = check()
    assert (answer.status, answer.named("partial")) == (1, {"settings"})


def test_weights_that_are_there_twice_count_once(h100):
    weigh(50)
    weigh(50, "consolidated.safetensors")
    assert check().status == 0


@pytest.fixture
def hub(h100, monkeypatch):
    """Serves one model, whose weights no disk could hold."""
    commit = "a" * 40
    listing = [
        {"type": "file", "path": name, "size": size, "oid": commit}
        for name, size in (("config.json", 2), ("tokenizer.json", 2), ("pytorch_model.bin", 1 << 60))
    ]
    info = {"id": "acme/huge", "sha": commit, "siblings": [{"rfilename": row["path"]} for row in listing]}
    asked = []

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            content = listing if "/tree/" in self.path else info if "/api/" in self.path else {}
            body = json.dumps(content).encode()
            self.send_response(200 if "acme/huge" in self.path else 404)
            for header in (("Content-Length", len(body)), ("ETag", '"b"'), ("X-Repo-Commit", commit)):
                self.send_header(*header)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.delenv("HF_HUB_OFFLINE")
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        yield asked
        server.shutdown()


def test_a_hub_model_is_sized_without_fetching_its_weights(hub):
    answer = check("--device=virtual", "--kvguard-model=acme/huge")
    assert answer.named("lacking") == {"disk"}, answer.text
    assert answer.says("HF_HOME")
    assert not any(path.endswith(".bin") for path in hub)
    assert check("--kvguard-model=acme/absent").named("lacking") == {"models"}


def test_data_that_cannot_be_fetched_is_a_lack(h100):
    answer = doctor("suite.toml")
    assert answer.named("lacking") == {"data"}
    assert answer.says("--kvguard-gsm8k-data")


def test_it_sees_the_cases_that_a_suites_tests_name(h100):
    (h100.folder / "cuda/bin/nvcc").unlink()
    assert doctor("regressions").named("lacking") == {"nvcc"}


def test_conformance_trials_need_what_their_kernels_do(kvguard, h100):
    assert doctor("conformance").status == 0
    h100.package("flashinfer-cubin", None)
    assert doctor("conformance").named("lacking") == {"FlashInfer's cubins"}
    (h100.folder / "cuda/bin/nvcc").unlink()
    assert doctor("conformance", "-k", "triton or flash_mla").status == 0
    for kernel in ("xqa", "paged_mqa_logits"):
        assert "nvcc" in doctor("conformance", "-k", kernel).named("lacking")
    assert kvguard("--kvguard-suite=conformance", "-k", "xqa").text.count("  nvcc: ") == 1
    h100.has()
    assert doctor("conformance").says("Run it on an NVIDIA GPU")


def test_without_vllm_only_part_of_conformance_can_run(h100):
    (h100.folder / "packages/sitecustomize.py").write_text("import sys; sys.modules['vllm'] = None")
    (h100.folder / "cuda/bin/nvcc").unlink()
    assert check().named("lacking") == {"vLLM"}
    answer = doctor("conformance")
    assert (answer.status, answer.named("partial"), answer.named("lacking")) == (1, {"vLLM"}, set())


def test_it_leaves_the_projects_own_tests_alone(h100, pytester):
    (pytester.mkdir("tests") / "conftest.py").write_text("import something_that_only_its_tests_need")
    assert check().status == 0


def test_bad_input_is_told_apart_from_a_lack(h100):
    answer = doctor("smok")
    assert answer.status == 2
    assert answer.says("Unknown suite 'smok'")


@pytest.mark.parametrize("workers", ["-n0", "-n2"])
def test_a_run_stops_once_before_any_engine_and_names_every_lack(kvguard, h100, workers):
    (h100.folder / "cuda/bin/nvcc").unlink()
    h100.package("flashinfer-cubin", None)
    ran = kvguard("--kvguard-suite=suite.toml", workers)
    assert ran.status == pytest.ExitCode.USAGE_ERROR
    assert [ran.text.count(f"  {need}: ") for need in ("nvcc", "FlashInfer's cubins", "data")] == [1, 1, 1]
    assert not (ran.folder / "cases").exists()


def test_an_options_value_is_not_taken_for_the_suite(h100):
    assert doctor("--kvguard-backend", "TRITON_ATTN", "-k", "gqa").says("This machine can run smoke.")
