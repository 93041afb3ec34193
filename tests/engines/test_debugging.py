"""A maintainer's loop in a checkout: one workload, a print, a breakpoint, and a stop at the finding."""

import json
import sys

import checkouts

CASE = ("--kvguard-backend=FLASH_ATTN", "--kvguard-block-size=16", "--kvguard-length=autofit:512")
EVICTION = "    def _maybe_evict_cached_block(self, block: KVCacheBlock) -> bool:\n"
BROKEN = f"""{EVICTION}\
        if block.block_hash and not hasattr(self, "has_stopped"):
            self.has_stopped = print("The pool", "evicts", flush=True)
            breakpoint()
        return block.reset_hash()  # but the pool can still find it by that hash
"""
WRAPPER = "def flash_mla_with_kvcache_fp8(\n"
TYPED = """
p "at the breakpoint: " + type(block).__name__
c
p "at the finding: " + " ".join(scheduler_output.num_scheduled_tokens)
c
"""


def test_a_checkouts_bug_is_red_and_can_be_debugged_in_the_engine(kvguard, pytester):
    fork = checkouts.whole(pytester.path / "my fork")
    fork.replace("vllm/v1/core/block_pool.py", EVICTION, BROKEN)
    fork.replace("vllm/v1/attention/ops/flashmla.py", WRAPPER, f"{WRAPPER}    added: int,\n")
    commit, before = fork.commit("Evict nothing"), fork.state()
    options = [f"--kvguard-vllm={fork.root}", "--kvguard-workload=eviction", "--kvguard-pdb", "-s"]
    pytest = [sys.executable, "-m", "pytest", "-p", "kvguard", "--kvguard-report=report", "-k", "ledger"]
    ran = pytester.run(*pytest, *CASE, *options, stdin=TYPED.lstrip().encode(), timeout=900)

    output = "\n".join(ran.outlines + ran.errlines)
    assert ran.ret == 1, output
    assert "The pool evicts" in output
    assert f"> {fork.root}/vllm/v1/core/block_pool.py(" in output
    assert "'at the breakpoint: KVCacheBlock'" in output
    assert "'at the finding: partly-evicted" in output
    assert fork.state() == before

    report = json.loads((pytester.path / "report/report.json").read_text())
    (case,) = report["cases"]
    assert "workloads" in output.partition("; waived: ")[2].splitlines()[0]
    assert (report["environment"]["vllm_commit"], list(case["prompts"])) == (commit, ["eviction"])
    assert case["counts"]["eviction"]["evictions"] > 0
    assert case["unrun_changes"] == ["vllm.v1.attention.ops.flashmla.flash_mla_with_kvcache_fp8"]
    (warning,) = report["warnings"]
    assert "flash_mla_with_kvcache_fp8, which the virtual GPU replaces" in warning
    assert [name for name, state in case["workloads"].items() if state == "ran"] == ["eviction"]
    finding = next(each for each in case["findings"] if each["rule"] == "cache-hit-holds-chain")
    assert (finding["request"], finding["group"]) == ("partly-evicted", 0)
    assert finding["slot"] // case["engine_arguments"]["block_size"] == finding["block"]
    assert finding["request"] in case["prompts"]["eviction"]
    actions = {event["action"]: event for event in finding["history"]}
    assert {"allocated", "written", "cached", "freed", "reused"} <= actions.keys()
    assert actions["evicted"]["lines"][0].endswith(" _maybe_evict_cached_block")
    assert actions["reused"]["step"] == finding["step"]
    assert (case["block_map"]["block"], case["block_map"]["step"]) == (finding["block"], finding["step"])
