"""The stops of `--kvguard-pdb` that are not the ledger's, and an engine that imports another vLLM."""

import json
import sys

import checkouts
import pytest

pytestmark = pytest.mark.usefixtures("kvguard")  # for its cache of models

CASE = ("--kvguard-block-size=16", "--kvguard-length=autofit:512")
ONE_WORKLOAD = "--kvguard-workload=decode-across-boundary"


def debugged(pytester, question, *options):
    command = [sys.executable, "-m", "pytest", "-p", "kvguard", "--kvguard-report=report", "--kvguard-pdb"]
    typed = f"p 'here: ' + {question}\n" + "c\n" * 9
    ran = pytester.run(*command, *CASE, ONE_WORKLOAD, *options, stdin=typed.encode(), timeout=900)
    output = "\n".join(ran.outlines + ran.errlines)
    assert ran.ret == 1, output
    (case,) = json.loads((pytester.path / "report/report.json").read_text())["cases"]
    return output, case


def test_a_wrong_logprob_stops_in_the_scheduler_and_has_its_requests_history(pytester):
    pytester.makefile(".toml", suite='[[matrix]]\nbackend = "TRITON_ATTN"\nkv_cache_dtype = "fp8"')
    options = ("--kvguard-fault=cache-scale-dropped", "--kvguard-suite=suite.toml")
    output, case = debugged(pytester, "type(scheduler_output).__name__", *options)
    assert "'here: SchedulerOutput'" in output
    (finding,) = case["findings"]
    assert finding["rule"] == "matches-reference"
    assert {event["request"] for event in finding["history"]} == {None, finding["request"]}
    assert "written" in {event["action"] for event in finding["history"]}


def test_a_wrong_size_stops_in_the_worker(pytester):
    options = ("--kvguard-fault=narrow-table", "-k", "geometry")
    output, _ = debugged(pytester, "str(worker.model_runner is runner)", *options)
    assert "'here: True'" in output


def test_a_crash_stops_where_it_was_raised(pytester):
    fork = checkouts.whole(pytester.path / "fork")
    start = "        ret: list[KVCacheBlock] = self.free_block_queue.popleft_n(num_blocks)\n"
    fork.replace("vllm/v1/core/block_pool.py", start, f"        assert num_blocks < 0\n{start}")
    output, case = debugged(pytester, "type(self).__name__", f"--kvguard-vllm={fork.root}")
    assert ("'here: BlockPool'" in output, case["findings"][0]["rule"]) == (True, "no-crash")


@pytest.mark.usefixtures("no_process_is_left")
def test_a_suite_cannot_give_its_engines_the_wheel_in_place_of_the_checkout(kvguard, pytester):
    fork = checkouts.whole(pytester.path / "fork")
    pytester.makefile(".toml", suite='[[matrix]]\nchecks = "geometry"\nenv = { PYTHONPATH = "/nowhere" }')
    (case,) = kvguard("--kvguard-suite=suite.toml", f"--kvguard-vllm={fork.root}").cases.values()
    assert (case["outcome"], "The engine imported the vLLM in" in case["reason"]) == ("error", True)
