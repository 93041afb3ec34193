"""What holds only on a real GPU, with an engine that gives set answers."""

import functools
import math
import types

import pytest
from fakes import OnRealGpu, WrongSlot, examined, started

from pytest_kvguard.checks import general_runs
from pytest_kvguard.checks.examination import Run
from pytest_kvguard.checks.logprobs import comparison
from pytest_kvguard.checks.logprobs import deviations as logprobs
from pytest_kvguard.domain.ask import Ask
from pytest_kvguard.domain.result import Result
from pytest_kvguard.domain.schedule import Completion, Request, Trace, Workload
from pytest_kvguard.inside import replies
from pytest_kvguard.inside.probe import libraries
from pytest_kvguard.models import store
from pytest_kvguard.session.examiner import kernel_states


@pytest.mark.parametrize(
    ("length", "case", "is_run"),
    [
        (163_840, {"reference": "cold-prefill"}, True),
        (163_840, {"reference": "transformers"}, False),
        (163_840, {"reference": "cold-prefill", "token_budget": 50_000}, False),
        (1 << 20, {"reference": "cold-prefill"}, False),
    ],
)
def test_a_long_model_gets_its_full_length_request(length, case, is_run):
    examination = started(OnRealGpu, length=f"reduced:{length}").examination
    ask = Ask(workloads=("full-length",), **case)
    assert bool(list(general_runs.workloads(examination, ask, Result()))) == is_run


@pytest.mark.parametrize(
    ("noise", "error", "tolerance", "fails"),
    [
        (0.1, 1.4, 1.5, False),
        (0.1, 1.8, 1.5, True),
        (0.5, 1.8, 2.0, False),
        (50, 3.1, 3.0, True),
        (math.nan, 1.8, 1.5, True),
    ],
)
def test_a_cold_prefills_tolerance_follows_the_engines_noise_only_so_far(noise, error, tolerance, fails):
    class Noisy(OnRealGpu):
        def prefill(self, completions):
            return [[{7: -1 - noise * (len(done.tokens) > 40)}] * len(done.tokens) for done in completions]

    examination, result = started(Noisy, engine={"dtype": "bfloat16"}).examination, Result()
    done = Completion("a", [5], [7], [{7: -1 - error}])
    run = Run(Workload("mine", []), [done], [], Trace([done], [], 1))
    comparison.compare(examination, Ask(reference="cold-prefill"), run, result)
    assert (result.logprobs.tolerance, bool(result.findings)) == (tolerance, fails)


def test_transformers_noise_is_not_the_engines_and_needs_no_ceiling():
    assert logprobs.tolerance("bfloat16", noise=1) == 4


def test_logprobs_are_converted_once_and_only_when_the_run_is_over(monkeypatch):
    converted = []
    monkeypatch.setattr(
        replies, "plain", lambda steps, plain=replies.plain: converted.append(1) or plain(steps)
    )
    request = Request(name="a", prompt=[5], max_tokens=8)
    received = replies.Replies(Workload("mine", [request]), max_model_len=64)
    received.open(request)
    for count in range(1, 9):
        entries = [{7: types.SimpleNamespace(logprob=-1.0)}] * count
        latest = types.SimpleNamespace(
            index=0, token_ids=[7] * count, logprobs=entries, text="", finish_reason=None
        )
        received.take(
            request,
            types.SimpleNamespace(
                outputs=[latest], num_cached_tokens=0, prompt_logprobs=None, kv_transfer_params=None
            ),
        )
    assert converted == []
    assert (received.close()[0].logprobs, converted) == ([{7: -1.0}] * 8, [1])


@pytest.mark.parametrize(
    ("offered", "fetched"),
    [
        (["model.safetensors", "pytorch_model.bin"], ["model.safetensors"]),
        (["pytorch_model.bin"], ["pytorch_model.bin"]),
    ],
)
def test_a_hub_models_weights_are_fetched_in_one_format(tmp_path, monkeypatch, offered, fetched):
    def snapshot_download(_model, allow_patterns, ignore_patterns):
        for name in offered:
            if any((tmp_path / name).match(pattern) for pattern in allow_patterns):
                (tmp_path / name).touch()
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    assert [path.name for path in store.folder(f"acme/{tmp_path.name}").iterdir()] == fetched


@pytest.mark.parametrize("was_asked", [False, True])
def test_kernels_are_recorded_by_vllms_answers_without_asking_nvidia(monkeypatch, was_asked):
    @functools.cache
    def can_get_cubins():
        assert was_asked, "this would go to the network"
        return False

    offered = {
        "has_flashinfer": lambda: True,
        "is_flashmla_dense_supported": lambda: (False, "only on Hopper"),
        "has_nvidia_artifactory": can_get_cubins,
    }
    monkeypatch.setattr(libraries, "_find", lambda name: offered.get(name.partition(":")[2]))
    if was_asked:
        can_get_cubins()
    expected = {
        "flashinfer": "available",
        "flashmla": "missing",
        **({"trtllm": "missing"} if was_asked else {}),
    }
    assert kernel_states(libraries.available(), virtual=False) == expected


@pytest.mark.parametrize(("bases", "expected"), [((), ["ledger", "plain"]), ((WrongSlot,), ["ledger"])])
def test_a_workload_runs_again_without_the_ledger_only_if_that_found_nothing(bases, expected):
    modes = []

    class Noting(*bases, OnRealGpu):
        def run(self, workload, mode):
            modes.append(mode)
            return super().run(workload, mode)

    examined(Noting, eager=True, checks=("logprobs",), workloads=("eviction",))
    assert modes == expected
