"""A Triton kernel that goes wrong decides its case, wherever in a real engine it runs."""

import re

import stray_kernels as stray

TABLE = """
[[matrix]]
backend = "TRITON_ATTN"
block_size = 16
length = "reduced:137"
workloads = "decode-across-boundary"
checks = ["ledger", "logprobs"]
engine = {{ seed = {seed} }}
{extra}
"""
PEEKS = r"peek reads element 8 of values, which spans 8 .* at \S+stray_kernels.py:\d+"
# The seed and other axes; then the outcome, the rule, and what the reason says.
CASES = [
    (0, "", "passed", None, ""),
    (
        stray.NARROW_TABLE,
        "",
        "failed",
        "kernel-in-bounds",
        r"(?s)reads element \d+ of block_tables_ptr, .*triton_unified_attention.py:\d+.*triton_attn.py",
    ),
    (stray.SWALLOWED, "", "failed", "kernel-in-bounds", f"While serving: .*{PEEKS}"),
    (stray.SWALLOWED, 'core = "separate"', "failed", "kernel-in-bounds", PEEKS),
    (stray.AT_START, "", "failed", "kernel-in-bounds", f"While starting.*{PEEKS}"),
    (stray.IN_A_GRAPH, "", "failed", "kernel-in-bounds", f"While serving: .*{PEEKS}"),
    # The first rank waits for the second until the timeout. The finding is still the kernel's.
    (stray.ON_SECOND_RANK, "tensor_parallel = 2\ntimeout = 10", "failed", "kernel-in-bounds", PEEKS),
    (stray.ASSERTS, "", "failed", "no-crash", "device-side assert triggered.*it was told to"),
    (stray.INLINE_PTX, "", "error", None, r"inline PTX .* kernel peek at \S+stray_kernels.py:\d+"),
    (stray.NO_COMPILER, "", "error", None, "(?s)false could not build a Triton kernel.*point CC"),
]


def test_an_access_out_of_bounds_fails_its_case_and_a_lack_is_an_error(kvguard, pytester, in_engines):
    in_engines("stray_kernels")
    pytester.makefile(
        ".toml", suite="".join(TABLE.format(seed=seed, extra=extra) for seed, extra, *_ in CASES)
    )
    ran = kvguard("--kvguard-suite=suite.toml", "--kvguard-device=virtual")
    for case, (_, _, outcome, rule, reason) in zip(ran.cases.values(), CASES, strict=True):
        assert case["outcome"] == outcome, ran.text
        assert {finding["rule"] for finding in case["findings"]} == ({rule} if rule else set())
        assert re.search(reason, case.get("reason") or ""), case["reason"]
