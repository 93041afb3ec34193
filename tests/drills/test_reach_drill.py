"""`kvguard reach` on a checkout, with an engine of several processes."""

import sys

import checkouts

from pytest_kvguard.reach.measured import Measured

SUITE = """
[[matrix]]
gpu = "h100"
backend = "FLASH_ATTN"
length = "reduced:256"
eager = true
tensor_parallel = 2
core = "separate"
checks = ["geometry", "ledger"]
workloads = ["block-boundaries"]
"""
# Each line goes after its anchor, and runs only in the process that is named.
EDITS = {
    "v1/core/sched/scheduler.py": (
        "        token_budget = self.max_num_scheduled_tokens\n",
        "        in_the_core = 1\n",
    ),
    "v1/worker/gpu/block_table.py": ("    group_id = tl.program_id(0)\n", "    in_a_kernel = 1\n"),
    "v1/worker/gpu/states.py": ("        req_idx = self.free_indices.pop()\n", "        in_a_worker = 1\n"),
    "v1/request.py": (
        "\nclass Request:\n",
        "    def never_called(self):\n        return 0\n\n",
    ),
}


def test_lines_count_in_every_process_and_a_diff_names_those_that_ran_in_none(kvguard, pytester):
    vllm = checkouts.whole(pytester.path / "fork").root / "vllm"
    for name, (anchor, line) in EDITS.items():
        source = (vllm / name).read_text()
        assert anchor in source, name
        (vllm / name).write_text(source.replace(anchor, anchor + line, 1))
    pytester.makefile(".toml", suite=SUITE)

    def reach(*arguments):
        return pytester.run(sys.executable, "-m", "pytest_kvguard", "reach", "--vllm=fork", *arguments)

    ran = reach("--kvguard-device", "virtual", "suite.toml", "--diff", "HEAD", "--fail-under", "100")
    never = (vllm / "v1/request.py").read_text().splitlines().index("        return 0") + 1
    ran.stdout.fnmatch_lines(
        [
            "1 passed; vLLM * on virtual h100.",
            "Cases ran 4 of 5 changed statements.",
            f"- `vllm/v1/request.py`: {never}",
            "80.0% is under 100%.",
        ]
    )
    assert ran.ret == 1
    contexts = Measured(pytester.path / "kvguard-report/.coverage").contexts
    assert contexts == {"", "h100-tiny-gqa-FLASH_ATTN-bsauto-reduced256-tp2-separate-eager"}

    (vllm / "v1/core/block_pool.py").write_text("# Every line has moved.\n")
    stale = reach("--from", "kvguard-report")
    assert (stale.ret, "was measured on other code" in stale.stderr.str()) == (2, True)
