"""The suite through pytester, with right and wrong stand-ins in the real GPU's place."""

import os
from pathlib import Path
from xml.etree import ElementTree

import pytest
from machines import Card

from pytest_kvguard.conformance import site
from pytest_kvguard.conformance.catalogue import TRIALS
from pytest_kvguard.engine.fake import FakeEngine
from pytest_kvguard.report import record

SUITE = ("--kvguard-suite", "conformance")
GPUS = {"h100": (9, 0), "b200": (10, 0)}
WITH_A_SPY = """
import dataclasses
import sys
from pytest_kvguard.conformance import bench

def spied(capability, plain=bench.virtual_server):
    spec = plain(capability)
    variables = (*spec.environment, ("SPY_CAPABILITY", "{} {}".format(*capability)))
    return dataclasses.replace(spec, capability=None, preload=("spy:install",), environment=variables)

bench.virtual_server = spied

def pytest_unconfigure():
    assert "torch" not in sys.modules
"""


@pytest.fixture
def rehearse(kvguard, monkeypatch):
    def run(hook, gpus, *arguments):
        monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
        monkeypatch.setenv(site.REHEARSAL, f"stand_ins:{hook}")
        return kvguard(*SUITE, "--kvguard-gpu", gpus, "--tb=line", *arguments)

    return run


@pytest.fixture
def without_vllm(pytester, monkeypatch):
    folder = pytester.mkdir("hidden")
    absent = dict.fromkeys(["datasets", "flashinfer", "lm_eval", "transformers", "vllm"])
    (folder / "sitecustomize.py").write_text(f"import sys\nsys.modules.update({absent})")
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)


def trials_of(*gpus):
    return {f"{gpu}-{trial.id}": trial for gpu in gpus for trial in TRIALS if trial.applies_to(GPUS[gpu])}


def test_a_right_stand_in_agrees_on_every_reference_and_is_never_green(rehearse, pytester, monkeypatch):
    log = pytester.path / "spy.log"
    monkeypatch.setenv("SPY_LOG", str(log))
    pytester.makeconftest(WITH_A_SPY)
    ran = rehearse("right", "h100,b200", "-k", "test_trial")
    assert {name: case["reason"] for name, case in ran.cases.items() if case["outcome"] != "passed"} == {}
    assert ran.cases.keys() == trials_of(*GPUS).keys()

    lines = [line.split() for line in log.read_text().splitlines()]
    registered, called = ({name for what, name in lines if what == kind} for kind in ("registered", "called"))
    assert len(registered) > 30
    assert registered - called == set(), "these references have no trial"

    assert ran.status == 1
    assert ran.report["problems"] == [site.REHEARSED]
    assert {(case["virtual"], case["device"]) for case in ran.cases.values()} == {
        (True, "virtual h100"),
        (True, "virtual b200"),
    }
    assert record.load(ran.folder).is_red
    assert "KernelRuleError" in ran.cases["h100-flash_mla-illegal-pages-of-32"]["refusal"]
    ran.result.stdout.fnmatch_lines(["conformance [[]virtual b200]", "  cutlass_mla * 5 passed"])
    assert "| cutlass\\_mla | 5 passed |" in (ran.folder / "report.md").read_text()
    assert 'href="#b200-cutlass_mla-bf16"' in (ran.folder / "report.html").read_text()
    names = {case.get("name") for case in ElementTree.parse(ran.folder / "report.xml").iter("testcase")}
    assert "b200-cutlass_mla-bf16 [virtual]" in names


def test_one_wrong_token_shows_in_every_kernel_that_reads_a_cache(rehearse):
    ran = rehearse("one_wrong_token", "h100,b200", "-k", "test_trial and not (illegal or cuda)")
    reads_no_cache = (
        "cache:merge", "experts:", "indexer:deep_select", "indexer:top_k", "kimi:context", "model_ops:",
        "states:", "triton_kernels:",
    )  # fmt: skip
    trials = trials_of(*GPUS)
    assert len(ran.cases) > 100
    for name, case in ran.cases.items():
        if trials[name].call.startswith(reads_no_cache) and "gather" not in name:
            assert case["outcome"] == "passed", case["reason"]
        else:
            assert case["outcome"] == "error", name
            assert "differ" in case["reason"]


def test_each_kind_of_wrong_stand_in_is_an_error(rehearse):
    expected = {
        "cuda-capture-runs-nothing": "kvguard assumes",
        "flex_attention-illegal-grouped-heads-not-enabled": "not by refusing the input: TypeError",
        "reshape_and_cache_flash-illegal-int32-slots": "invents a rule: the real kernel answers,",
        "concat_and_cache_mla-bf16": "lacks a rule",
        "concat_and_cache_mla-illegal-int32-slots": "control must agree",
        "flash_mla-illegal-stale-schedule": "invents a rule: the real kernel answers rightly",
        "concat_mla_q-padded-heads": "float32 (5, 64, 576) from the real kernel",
        "concat_mla_k-128-heads": "did not run: its process was ended by SIGABRT",
        "token_logprobs-bf16": "did not run: ModuleNotFoundError",
        # To abort, or to answer wrongly where the rule is silent, is to bear the reference out.
        "cp_gather_cache-illegal-int64-table": None,
        "flash_attn_2-illegal-query-past-its-maximum": None,
        "token_ranks-bf16": None,  # in a fresh process, after the crash
    }
    ran = rehearse("wrong_in_many_ways", "h100", "-k", " or ".join(expected))
    assert len(ran.cases) == len(expected)
    for name, reason in expected.items():
        case = ran.cases[f"h100-{name}"]
        assert case["outcome"] == ("error" if reason else "passed"), case["reason"]
        assert (reason or "") in (case["reason"] or "")
    assert ran.cases["h100-token_logprobs-bf16"]["rerun"].endswith("--kvguard-case h100-token_logprobs-bf16")


@pytest.mark.usefixtures("without_vllm")
def test_without_vllm_the_rest_is_listed_as_not_run_even_under_xdist(rehearse, kvguard):
    ran = rehearse("right", "h100", "-n", "2")
    alone = {name for name, trial in trials_of("h100").items() if not trial.needs_vllm}
    assert {name.split("-")[1] for name in alone} == {"cuda", "triton", "flex_attention"}
    assert {name for name, case in ran.cases.items() if case["outcome"] == "passed"} == alone
    others = {(case["outcome"], case["reason"]) for name, case in ran.cases.items() if name not in alone}
    assert others == {("not-run", "vLLM is not installed")}
    assert any("tiny-gqa" in name for name in ran.cases)
    assert ran.report["problems"] == [site.REHEARSED]
    assert "vLLM is not installed here" in kvguard("--kvguard-suite", "smoke").text


@pytest.mark.parametrize(
    ("cards", "arguments", "message"),
    [
        ([], [], "this machine offers no GPU"),
        ([], ["-n", "2"], "this machine offers no GPU"),
        ([Card()], ["--kvguard-device", "virtual"], "Leave out --kvguard-device virtual"),
        ([Card()], ["--kvguard-gpu", "b200"], "Run it on a real b200 GPU"),
    ],
)
def test_with_no_gpu_to_compare_with_it_says_so_once(kvguard, machine, cards, arguments, message):
    machine.has(*cards)
    ran = kvguard(*SUITE, *arguments)
    assert ran.status != 0
    assert ran.text.count(message) == 1
    assert "Traceback" not in ran.text
    assert not (ran.folder / "report.json").exists()


def test_it_collects_the_trials_of_the_local_gpu(kvguard, machine):
    def collected():
        lines = kvguard(*SUITE, "--collect-only", "-q").result.outlines
        return {line.partition("[local-")[2][:-1] for line in lines if "::test_trial" in line}

    assert collected() == {trial.id for trial in TRIALS}
    machine.has(Card("NVIDIA B300", (10, 3)))
    assert collected() == {trial.id for trial in trials_of("b200").values()}


def test_a_gpu_that_torch_cannot_use_is_an_error_and_never_simulated(kvguard, machine, monkeypatch):
    machine.has(Card(capability=(8, 7)))  # no machine that runs these tests has this one
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    ran = kvguard(*SUITE, "--kvguard-case", "local-triton-paged-gather")
    assert ran.status == 1
    (case,) = ran.cases.values()
    assert (case["outcome"], case["virtual"]) == ("error", False)
    assert "torch" in case["reason"]


def test_noise_is_recorded_beside_its_tolerance(kvguard, pytester):
    table = """
        [[matrix]]
        backend = "FLASH_ATTN"
        checks = "noise"
        workloads = "block-boundaries"
    """
    arguments = ("--kvguard-suite", pytester.makefile(".toml", table), "--kvguard-device", "virtual")
    ran = kvguard(*arguments)
    assert ran.status == 0, ran.text
    (case,) = ran.cases.values()
    largest = case["metrics"]["largest_logprob_error"]
    assert 0 < largest < case["metrics"]["logprob_tolerance"]
    assert f"[virtual]: largest logprob error {largest:.4g}, against a tolerance of 0.03" in ran.text


@pytest.mark.parametrize(("crashes", "outcome"), [(False, "error"), (True, "failed")])
def test_noise_past_the_tolerance_is_an_error(faked, pytester, crashes, outcome):
    class Noisy(FakeEngine):
        def run(self, workload, mode):
            if crashes and self.served:
                self.go_down()
            trace = super().run(workload, mode)
            for token in trace.completions[0].logprobs[0]:
                trace.completions[0].logprobs[0][token] -= 0.05
            return trace

    suite = pytester.makefile(".toml", '[[matrix]]\nchecks = "noise"')
    (case,) = faked("--kvguard-suite", suite, engine=Noisy).cases.values()
    assert case["outcome"] == outcome
    assert crashes or "error 0.05, against a tolerance of 0.03" in case["reason"]
