"""What a real kernel refuses or gets wrong fails a real engine's case on the virtual GPU."""

from stale_schedules import STALE

SHORT = 'length = "reduced:137"\nworkloads = "decode-across-boundary"\nchecks = ["ledger", "logprobs"]\n'
STALE_ENGINE = f"{{ seed = {STALE} }}"
# The GPU, model and backend; what breaks the case; and the start of the rule's message.
CASES = [
    ("h100", "tiny-gqa", "FLASH_ATTN", STALE_ENGINE, "flash_attn_varlen_func: stale schedule"),
    ("h100", "tiny-mla", "FLASHMLA", STALE_ENGINE, "flash_mla_with_kvcache: stale schedule"),
    ("h100", "tiny-sparse-mla", "FLASHMLA_SPARSE", STALE_ENGINE, "fp8_fp4_paged_mqa_logits: stale schedule"),
    (
        "b200",
        "tiny-mla",
        "FLASHINFER_MLA",
        '{ dtype = "float16" }',
        "trtllm_batch_decode_with_kv_cache_mla: query must be bfloat16 or float8_e4m3fn, not float16",
    ),
]


def test_a_stale_schedule_or_a_dtype_that_the_kernel_lacks_fails_its_case(kvguard, pytester, in_engines):
    in_engines("stale_schedules")
    tables = [
        f'[[matrix]]\ngpu = "{gpu}"\nmodel = "{model}"\nbackend = "{backend}"\n{SHORT}engine = {engine}\n'
        for gpu, model, backend, broken, _ in CASES
        for engine in ("{}", broken)
    ]
    pytester.makefile(".toml", suite="".join(tables))
    ran = kvguard("--kvguard-suite=suite.toml", "--kvguard-device=virtual")
    for _, _, backend, _, message in CASES:
        twins = [case for case in ran.cases.values() if case["axes"]["backend"] == backend]
        assert [case["outcome"] for case in twins] == ["passed", "failed"], ran.text
        assert f"KernelRuleError: {message}" in twins[1]["reason"]


def test_mla_prefill_is_right_on_the_kernels_that_no_shipped_case_picks(kvguard, pytester):
    table = (
        '[[matrix]]\ngpu = "b200"\nmodel = "tiny-mla"\nbackend = "FLASHINFER_MLA"\nlength = "reduced:137"\n'
        'workloads = "chunked-prefill"\nengine.attention_config.mla_prefill_backend = "{}"\n'
    )
    pytester.makefile(".toml", suite=table.format("TRTLLM_RAGGED") + table.format("FLASHINFER"))
    ran = kvguard("--kvguard-suite=suite.toml", "--kvguard-device=virtual")
    assert [case["outcome"] for case in ran.cases.values()] == ["passed", "passed"], ran.text
