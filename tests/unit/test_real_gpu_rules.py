"""What holds only on a real GPU, with an engine that gives set answers."""

import functools
import math

import pytest
from fakes import OnRealGpu, WrongSlot, examined, started

from pytest_kvguard.checks import general_runs
from pytest_kvguard.checks.examination import Run
from pytest_kvguard.checks.logprobs import comparison
from pytest_kvguard.domain.ask import Ask
from pytest_kvguard.domain.result import Result
from pytest_kvguard.domain.schedule import Completion, Trace, Workload
from pytest_kvguard.inside.probe import libraries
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
    assert bool(general_runs.workloads(examination, ask, Result())) == is_run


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


@pytest.mark.parametrize(
    ("wrong_in", "is_noted"), [((), False), (("plain",), True), (("ledger", "plain"), False)]
)
def test_a_workload_that_is_wrong_only_without_the_ledger_is_said_to_be(wrong_in, is_noted):
    class Racing(OnRealGpu):
        def run(self, workload, mode):
            trace = super().run(workload, mode)
            if mode in wrong_in:
                for done in trace.completions:
                    done.logprobs = [{token: -9.0} for token in done.tokens]
            return trace

    record = examined(Racing, eager=True, checks=("logprobs",), workloads=("eviction",))
    assert bool(record.findings) == bool(wrong_in)
    assert any("again without it: eviction" in note for note in record.notes) == is_noted
