"""A pipeline stage that raises is reported at once, though vLLM itself waits five minutes for it."""

import checkouts

RUNNER = "vllm/v1/worker/gpu/model_runner.py"
REPLAY = "            model_output = self.cudagraph_manager.run_fullgraph(batch_desc)\n"


def test_the_last_stages_exception_is_the_finding(kvguard, pytester):
    fork = checkouts.whole(pytester.path / "fork")
    breaks = "            assert dummy_run or not self.is_last_pp_rank, 'the last stage broke'\n"
    fork.replace(RUNNER, REPLAY, breaks + REPLAY)
    table = '[[matrix]]\nlength = "reduced:300"\nchecks = "ledger"\nengine = { pipeline_parallel_size = 2 }'
    ran = kvguard(f"--kvguard-suite={pytester.makefile('.toml', table)}", f"--kvguard-vllm={fork.root}")
    (case,) = ran.cases.values()
    assert (case["outcome"], "the last stage broke" in case["reason"]) == ("failed", True), ran.text
    assert case["seconds"] < 120
