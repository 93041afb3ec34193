"""One test for each upstream bug. Each fails on a release that has the bug, and asserts nothing else."""

import random

import pytest

from pytest_kvguard import Adapter, Request, Workload
from pytest_kvguard.domain.settings import VLLM_SOURCE

case = pytest.mark.kvguard
pytestmark = case(required=True, narrow=True)

BOTH_RUNNERS = ["v1", "v2"]
SPARSE = {"model": "tiny-sparse-mla", "gpu": "h100", "backend": "FLASHMLA_SPARSE", "block_size": 64}
SPARSE_WITH_MTP = {**SPARSE, "speculation": "mtp", "runner": "oldest"}
# The first runner's drafter rewrites a pinned buffer under its copy.
BUG_29288 = {
    "rule": "host-waits-for-device",
    "message": "backup_next_token_ids",
    "vllm": ">=0.26,<0.34",
    "link": "https://github.com/vllm-project/vllm/pull/29288",
}


def tokens(count, seed=0):
    return random.Random(f"{count} {seed}").choices(range(10, 512), k=count)


def served(kv_engine, *requests, events=()):
    return kv_engine.run(Workload("regression", requests, events)).findings


def of_ledger(findings):
    return [finding for finding in findings if finding.check == "ledger"]


@case(
    model="tiny-mla", gpu="b200", backend="FLASHINFER_MLA", block_size=["auto", 32, 64], runner=BOTH_RUNNERS
)
def test_34969_table_and_cache_share_a_block_size(kv_engine):
    """https://github.com/vllm-project/vllm/issues/34969: slots for 16-token blocks, in a cache of 32."""
    kv_engine.fail_on(kv_engine.findings_of("block-size-agrees"))
    kv_engine.fail_on(kv_engine.run("block-boundaries").findings)


@case(
    model=["tiny-mla", "tiny-sparse-mla"],
    gpu=["h100", "b200"],
    backend=[
        "CUTLASS_MLA",
        "FLASH_ATTN_MLA",
        "FLASHINFER_MLA",
        "FLASHMLA",
        "TRITON_MLA",
        "FLASHINFER_MLA_SPARSE",
        "FLASHMLA_SPARSE",
    ],
    exclude=[
        {"model": "tiny-mla", "backend": ["FLASHINFER_MLA_SPARSE", "FLASHMLA_SPARSE"]},
        {
            "model": "tiny-sparse-mla",
            "backend": ["CUTLASS_MLA", "FLASH_ATTN_MLA", "FLASHINFER_MLA", "FLASHMLA", "TRITON_MLA"],
        },
        {"gpu": "h100", "backend": ["CUTLASS_MLA", "FLASHINFER_MLA", "FLASHINFER_MLA_SPARSE"]},
        {"gpu": "b200", "backend": ["FLASH_ATTN_MLA", "FLASHMLA"]},
    ],
)
def test_24692_default_block_size_suits_the_backend(kv_engine):
    """https://github.com/vllm-project/vllm/pull/24692: a default of 16, which the kernel lacks."""
    kv_engine.fail_on(kv_engine.findings_of("kernel-block-supported"))
    kv_engine.generate([tokens(5)], max_tokens=2)


@case(
    model="tiny-mla",
    gpu=["h100", "b200"],
    backend=["CUTLASS_MLA", "FLASHINFER_MLA", "FLASHMLA"],
    exclude=[
        {"gpu": "h100", "backend": ["CUTLASS_MLA", "FLASHINFER_MLA"]},
        {"gpu": "b200", "backend": "FLASHMLA"},
    ],
    block_size=16,
    refused=True,
)
def test_24692_unsupported_block_size_is_refused(kv_engine):
    """https://github.com/vllm-project/vllm/pull/24692"""
    assert "block_size" in kv_engine.refusal, f"refused for another reason: {kv_engine.refusal}"


@case(model=["tiny-gqa", "tiny-mla"], gpu=["8.0", "9.0", "10.0", "10.3", "12.0"], required=False)
def test_24692_selection_by_compute_capability(kv_engine):
    """Raised in the review of https://github.com/vllm-project/vllm/pull/24692."""
    kv_engine.fail_on(kv_engine.run("decode-across-boundary").findings)
    kv_engine.fail_on(kv_engine.check("selection"))


def unequal_decodes():
    """A budget of 128 leaves the third prompt two tokens, which then run beside three-token decodes."""
    return Workload(
        "unequal-decodes",
        [Request(name=f"prompt-{count}", prompt=tokens(count), max_tokens=6) for count in (31, 65, 34)],
        events=["unequal-decodes"],
    )


@case(**SPARSE_WITH_MTP, length="autofit")
class Test46787:
    """https://github.com/vllm-project/vllm/issues/46787: the table keeps its width after auto-fit."""

    def test_46787_table_follows_the_fitted_length(self, kv_engine):
        kv_engine.fail_on(kv_engine.findings_of("buffer-matches-table", "Indexer"))

    @case(known_failure=BUG_29288)
    def test_46787_mtp_serves_unequal_decodes(self, kv_engine):
        kv_engine.fail_on(kv_engine.run(unequal_decodes()).findings)


@case(**SPARSE, length="reduced:1088")
class Test46074:
    """https://github.com/vllm-project/vllm/issues/46074: only the table's width is rounded up."""

    @case(runner=BOTH_RUNNERS)
    def test_46074_indexer_buffer_is_as_wide_as_the_table(self, kv_engine):
        kv_engine.fail_on(kv_engine.findings_of("buffer-matches-table", "Indexer"))

    # Before 0.29, this test's own bug comes first.
    @case(**SPARSE_WITH_MTP, known_failure={**BUG_29288, "vllm": ">=0.29,<0.34"})
    def test_46074_mtp_serves_unequal_decodes(self, kv_engine):
        kv_engine.fail_on(kv_engine.run(unequal_decodes()).findings)


@case(backend="FLASH_ATTN", block_size=64, length="autofit", runner=BOTH_RUNNERS)
def test_47272_full_length_request_is_scheduled(kv_engine):
    """https://github.com/vllm-project/vllm/pull/47272: auto-fit counts the null block as usable."""
    kv_engine.fail_on(kv_engine.run("full-length").findings)


@case(backend="FLASH_ATTN", block_size=64, length="autofit:512", runner="v2", eager=[True, False])
def test_58149_model_state_follows_the_fitted_length(kv_engine):
    """https://github.com/vllm-project/vllm/pull/58149: an error under graphs, and a warning without them."""
    kv_engine.fail_on(kv_engine.findings_of("length-agrees", "model_state"), warnings=True)


@case(
    model="tiny-chunked",
    gpu="h100",
    backend="FLASHINFER",
    length="reduced:521",
    eager=True,
    engine={"max_num_seqs": 1, "attention_config": {"use_trtllm_attention": False}},
    known_failure={
        "rule": "no-crash",
        "message": "provided out is the wrong size",
        "vllm": ">=0.24",
        "link": "https://github.com/vllm-project/vllm/issues/49980",
    },
)
def test_49980_a_prompt_of_two_chunks_is_served(kv_engine):
    """Each chunk of a prompt is a row, and FlashInfer's builder has one row for each request."""
    kv_engine.generate([tokens(100)], max_tokens=2)


GDN_WITH_MTP = {
    "model": "tiny-gdn",
    "length": "reduced",
    "speculation": "mtp",
    "engine": {"dtype": "float16"},  # in bf16, 0.29 takes a CUDA kernel that has no reference
    "required": "if-present",
}


def is_of_dummy_step(finding):
    return "dummy-step" in finding.facts


def assert_dummy_step_was_seen(run):
    """kvguard runs one between waves."""
    assert run.trace.activity.idle_steps, "The ledger saw no dummy step's writes."


@case(**GDN_WITH_MTP)
def test_43559_a_cached_state_is_that_of_its_boundary(kv_engine):
    """https://github.com/vllm-project/vllm/issues/43559: a hit resumes from some other position's state."""
    for workload in ("prefix-hits", "shared-blocks", "speculation"):
        findings = kv_engine.run(workload).findings
        kv_engine.fail_on([each for each in findings if not is_of_dummy_step(each)])


@case(**GDN_WITH_MTP, runner="v2")
def test_56734_a_dummy_steps_drafter_writes_no_slot(kv_engine):
    """https://github.com/vllm-project/vllm/pull/56734"""
    run = kv_engine.run("prefix-hits")
    kv_engine.fail_on(list(filter(is_of_dummy_step, run.findings)))
    assert_dummy_step_was_seen(run)


@case(**GDN_WITH_MTP)
def test_53051_a_prefill_of_a_decodes_shape_stores_its_state(kv_engine):
    """https://github.com/vllm-project/vllm/issues/53051: it replays the graph of a decode with its drafts."""
    kv_engine.fail_on(served(kv_engine, Request(name="three", prompt=tokens(3), max_tokens=6)))


@case(model="tiny-gdn", length="reduced", eager=True, required="if-present")
def test_51565_a_prompt_of_one_token_starts_from_no_state(kv_engine):
    """https://github.com/vllm-project/vllm/pull/51565"""
    kv_engine.fail_on(kv_engine.run("one-token-prompts").findings)


ISSUE_52520 = "https://github.com/vllm-project/vllm/issues/52520"


@case(
    model="tiny-short-conv",
    length="autofit:1280",
    eager=True,
    required="if-present",
    known_failure=[{"rule": "request-finishes", "vllm": ">=0.35,<0.37", "link": ISSUE_52520}],
)
def test_52520_a_lone_request_is_not_preempted_for_ever(kv_engine):
    """It runs out of state blocks in its last chunk, and with prompt logprobs gets no hit to go on from."""
    request = Request(name="lone", prompt=tokens(1217), max_tokens=1, prompt_logprobs=True)
    kv_engine.fail_on(served(kv_engine, request))


def in_035(path, before="0.37"):
    return {"vllm": f">=0.35,<{before}", "link": f"{VLLM_SOURCE}/{path}"}


@case(
    model="tiny-mamba2",
    length="reduced",
    speculation="ngram",
    eager=True,
    required="if-present",
    known_failure={
        "rule": "state-holds-chain",
        "facts": ["drafts-at-first-token"],
        **in_035("v1/core/sched/scheduler.py#L1404"),
    },
)
def test_a_prompt_of_one_token_leaves_no_padding_in_its_state(kv_engine):
    """Beside a decode it is padded with placeholder drafts. Having no state yet, it runs as a prefill."""
    decoding = Request(name="decoding", prompt=tokens(5), max_tokens=12)
    late = Request(name="late", prompt=tokens(1), max_tokens=3, step=2)
    kv_engine.fail_on(of_ledger(served(kv_engine, decoding, late)))


@case(
    model="tiny-mamba2",
    length="autofit:1088",
    runner="v2",
    eager=True,
    engine={
        "kv_transfer_config": {
            "kv_connector": "OffloadingConnector",
            "kv_role": "kv_both",
            "kv_connector_extra_config": {"cpu_bytes_to_use": 400_000},
        }
    },
    required="if-present",
    known_failure={
        "rule": "copy-waits-for-source",
        "message": "in handle_preemptions",
        **in_035("v1/worker/gpu/model_runner.py#L1401", before="0.36"),
    },
)
def test_a_block_is_stored_before_it_is_zeroed_for_its_next_owner(kv_engine):
    requests = [
        Request(name="decoding", prompt=tokens(1), max_tokens=6, step=2),
        Request(name="stored", prompt=tokens(488), max_tokens=1, step=3),
        Request(name="next", prompt=tokens(512), step=3),
    ]
    kv_engine.fail_on(served(kv_engine, *requests))


@case(
    model="tiny-image-spans",
    length="reduced:300",
    eager=True,
    engine={"long_prefill_token_threshold": 48},
    required="if-present",
    known_failure={
        "rule": "request-finishes",
        "facts": ["image-over-chunk"],
        **in_035("v1/core/sched/scheduler.py#L2268"),
    },
)
def test_images_that_may_not_be_split_get_past_a_shorter_limit_on_chunks(kv_engine):
    """The limit is lifted only for a request that is alone, so two wait for each other for ever."""
    requests = [Request(name=f"shows-{seed}", prompt=tokens(5) + kv_engine.image(seed)) for seed in (1, 2)]
    kv_engine.fail_on(served(kv_engine, *requests))


@case(model="tiny-mamba2", length="reduced", runner="v2", eager=True, required="if-present")
class TestMamba2:
    def test_29387_no_state_is_hit_in_the_step_that_makes_it(self, kv_engine, kv_snapshot):
        """https://github.com/vllm-project/vllm/pull/29387"""
        stem = tokens(max(group.block_size for group in kv_snapshot.groups))
        first = Request(name="first", prompt=[*stem, 5])
        kv_engine.fail_on(served(kv_engine, first, Request(name="second", prompt=stem + tokens(5))))

    def test_49757_a_dummy_step_leaves_cached_states_alone(self, kv_engine, kv_snapshot):
        """https://github.com/vllm-project/vllm/pull/49757"""
        stem = tokens(max(group.block_size for group in kv_snapshot.groups))
        first = Request(name="first", prompt=[*stem, 5], max_tokens=1)
        second = Request(name="second", prompt=stem + tokens(5), wave=1, min_hit=len(stem))
        run = kv_engine.run(Workload("regression", [first, second]))
        kv_engine.fail_on(run.findings)
        assert_dummy_step_was_seen(run)

    def test_32118_a_prompt_of_one_token_is_no_decode(self, kv_engine):
        """https://github.com/vllm-project/vllm/pull/32118"""
        kv_engine.fail_on(kv_engine.run("one-token-prompts").findings)


@case(model="tiny-sliding", backend="TRITON_ATTN", block_size=16, length="reduced:137", eager=True)
def test_30887_nan_outside_the_window_stays_there(kv_engine):
    """https://github.com/vllm-project/vllm/pull/30887: a tile starts in a block that the window has left."""
    kv_engine.fail_on(kv_engine.run("scored-prompt").findings)


@case(
    model="tiny-sliding",
    backend="FLASH_ATTN",
    block_size=16,
    length="reduced:137",
    speculation="eagle3",
    runner="v2",
    engine={"async_scheduling": True},
)
def test_47728_a_window_keeps_the_blocks_that_rejected_drafts_need_again(kv_engine):
    """https://github.com/vllm-project/vllm/pull/47728"""
    long = Request(name="long", prompt=tokens(45), max_tokens=32)
    kv_engine.fail_on(served(kv_engine, long, events=["draft-rejected"]))


@case(**SPARSE, length="reduced:521", scale="production", eager=True)
def test_52512_a_short_sparse_prefill_sees_its_prompt(kv_engine):
    """https://github.com/vllm-project/vllm/pull/52512: too long for a decode, and too short for a top-k."""
    kv_engine.fail_on(served(kv_engine, Request(name="short", prompt=tokens(200))))


@case(model="tiny-mla", backend="TRITON_MLA", block_size=16, length="reduced:137", runner="v2", eager=True)
def test_mla_prefill_keeps_its_context_beside_a_shorter_prompt(kv_engine):
    """Before vLLM 0.29, the second runner put the prompt with no context first, and gave it the other's."""
    stem = tokens(40)
    requests = [
        Request(name="stem", prompt=stem),
        Request(name="going-on", prompt=stem[:32] + tokens(12), wave=1, min_hit=32),
        Request(name="cold", prompt=tokens(5), wave=1),
    ]
    kv_engine.fail_on(served(kv_engine, *requests))


@case(
    model="tiny-mla",
    gpu="b200",
    backend="FLASHINFER_MLA",
    block_size=32,
    length="reduced:256",
    eager=True,
    engine={
        "max_num_seqs": 13,
        "max_num_batched_tokens": 256,
        "attention_config": {"mla_prefill_backend": "TRTLLM_RAGGED"},
    },
)
class TestTrtllmRaggedPrefill:
    stem = tokens(200)

    def test_52796_context_is_merged_in_the_right_base(self, kv_engine):
        """https://github.com/vllm-project/vllm/pull/52796: FlashInfer's log-sum-exp is in base 2."""
        prompt = [5] * 32 + [6] * 8
        going_on = Request(name="going-on", prompt=prompt, wave=1, min_hit=32)
        kv_engine.fail_on(served(kv_engine, Request(name="stem", prompt=prompt[:33]), going_on))

    def test_49294_a_chunk_of_context_adds_nothing_to_a_row_that_has_none_in_it(self, kv_engine):
        """https://github.com/vllm-project/vllm/pull/49294. Set beside itself, so as not to fail by 52796."""
        short, long = self.stem[:32] + tokens(8), self.stem[:192] + tokens(8)
        requests = [
            Request(name="stem", prompt=self.stem),
            *(Request(name=f"long-{index}", prompt=long, wave=1, min_hit=192) for index in range(11)),
            *(Request(name=f"short-{index}", prompt=short, wave=1, min_hit=32) for index in range(2)),
            Request(name="alone", prompt=short, wave=2, min_hit=32),
        ]
        *_, beside, alone = kv_engine.run(Workload("chunks", requests, ["context-chunks"])).completions
        best = alone.tokens[0]
        assert beside.logprobs[0].get(best) == pytest.approx(alone.logprobs[0][best], abs=0.1)


# On an H100 the logprobs are wrong. The virtual GPU refuses the call.
OTHER_SCHEDULE = {
    "vllm": ">=0.33",
    "link": "https://github.com/vllm-project/vllm/blob/v0.35.0/vllm/v1/worker/gpu/cudagraph_utils.py#L919",
}


@case(
    backend="FLASH_ATTN",
    block_size=16,
    length="reduced:137",
    runner="v2",
    engine={"compilation_config": {"cudagraph_mode": "FULL"}},
    known_failure=[
        {"rule": "no-crash", "message": "the schedule has another layout", **OTHER_SCHEDULE},
        {"rule": "matches-reference", "message": "first goes wrong at position 6", **OTHER_SCHEDULE},
    ],
)
def test_decodes_replay_a_graph_that_was_captured_for_any_batch(kv_engine):
    """FlashAttention 3's schedule is made for queries of one token, and the graph reads one for longer."""
    requests = [Request(name=name, prompt=tokens(5, name), max_tokens=2) for name in ("one", "two")]
    kv_engine.fail_on(served(kv_engine, *requests))


@case(backend="FLASH_ATTN", block_size=16, length="reduced:137", runner="v2")
def test_36580_a_graphs_padding_keeps_no_earlier_slot(kv_engine):
    """https://github.com/vllm-project/vllm/pull/36580"""
    kv_engine.fail_on(kv_engine.run("draining-batch").findings)


@case(gpu="h100", backend="TRITON_ATTN", length="reduced:521", kv_cache_dtype="fp8", eager=True)
def test_42580_an_fp8_query_keeps_the_caches_scales(kv_engine):
    """https://github.com/vllm-project/vllm/pull/42580"""
    kv_engine.fail_on(kv_engine.run("decode-across-boundary").findings)


BUG_42125 = {
    "rule": "cache-hit-holds-chain",
    "facts": ["reloaded-adapter"],
    "vllm": ">=0.24",
    "link": "https://github.com/vllm-project/vllm/issues/42125",
}


@case(length="reduced:137", engine={"enable_lora": True, "max_lora_rank": 8}, known_failure=BUG_42125)
def test_42125_a_reloaded_adapter_gets_no_hit_on_its_old_keys(kv_engine):
    kv_engine.fail_on(kv_engine.run("adapter-reload").findings)


BUG_49250 = {
    "rule": "inputs-match-request",
    "facts": ["after-failed-load"],
    "vllm": ">=0.24,<0.36",
    "link": "https://github.com/vllm-project/vllm/issues/49250",
}
RECOMPUTING = {
    "kv_connector": "ExampleConnector",
    "kv_role": "kv_both",
    "kv_load_failure_policy": "recompute",
}


@case(
    length="reduced:137",
    block_size=16,
    runner="v2",
    engine={"kv_transfer_config": RECOMPUTING},
    known_failure=BUG_49250,
)
def test_49250_a_failed_synchronous_load_is_computed_again(kv_engine):
    kv_engine.fail_on(kv_engine.run("failed-load").findings)


ADAPTER_IGNORED = {
    **in_035("distributed/kv_transfer/kv_connector/v1/example_connector.py"),
    "facts": ["other-adapter"],
    "vllm": ">=0.24",
}


@case(
    length="reduced:137",
    block_size=16,
    eager=True,
    engine={"kv_transfer_config": RECOMPUTING, "enable_lora": True, "max_lora_rank": 8},
    known_failure=[
        {"rule": rule, **ADAPTER_IGNORED} for rule in ("load-holds-chain", "no-hit-across-weights")
    ],
)
def test_a_connector_loads_no_keys_of_another_adapter(kv_engine):
    adapted = Request(name="adapted", prompt=tokens(20), max_tokens=1, adapter=Adapter("a"))
    plain = Request(name="plain", prompt=tokens(20), wave=1)
    kv_engine.fail_on(of_ledger(served(kv_engine, adapted, plain)))


@case(length="reduced:137", block_size=16)
def test_49449_a_streams_replaced_token_takes_its_blocks_hash_along(kv_engine):
    """https://github.com/vllm-project/vllm/pull/49449"""
    kv_engine.fail_on(kv_engine.run("streaming-input").findings)


@case(length="reduced:137", runner="oldest", engine={"pipeline_parallel_size": 2}, required="if-present")
def test_41133_pipeline_stages_keep_a_chunked_prompt(kv_engine):
    """https://github.com/vllm-project/vllm/pull/41133"""
    for workload in ("block-boundaries", "chunked-prefill"):
        kv_engine.fail_on(kv_engine.run(workload).findings)


@case(
    model="tiny-mla",
    length="reduced:521",
    tensor_parallel=2,
    engine={"decode_context_parallel_size": 2},
    required="if-present",
)
def test_26296_a_hash_covers_a_block_on_every_context_parallel_rank(kv_engine):
    """https://github.com/vllm-project/vllm/pull/26296"""
    kv_engine.fail_on(kv_engine.run("prefix-hits").findings)


# It holds 43 blocks, and each step fills 32. So it falls behind, while the window uses its blocks again.
SMALL_STORE = {
    "kv_connector": "SimpleCPUOffloadConnector",
    "kv_role": "kv_both",
    "kv_connector_extra_config": {"cpu_bytes_to_use": 360_000},
}


@case(
    model="tiny-sliding",
    block_size=16,
    length="autofit:1664",
    engine={"max_num_batched_tokens": 256, "kv_transfer_config": SMALL_STORE},
)
def test_42571_a_window_block_that_is_stored_twice_is_freed_once(kv_engine):
    """https://github.com/vllm-project/vllm/issues/42571: a real GPU's store may keep up, and hide it."""
    kv_engine.fail_on(kv_engine.run("full-length").findings)


@case(length="reduced:137", runner="v2", engine={"enable_sleep_mode": True})
def test_53508_block_tables_outlast_a_sleep(kv_engine):
    """https://github.com/vllm-project/vllm/pull/53508"""
    kv_engine.fail_on(kv_engine.run("sleep").findings)


@case(
    backend="FLASH_ATTN",
    block_size=16,
    length="reduced:400",
    runner="v1",
    engine={"disable_cascade_attn": False, "max_num_seqs": 12, "kv_offloading_size": 0.05},
    required="if-present",
)
def test_55227_a_deferred_free_makes_no_prefix_common(kv_engine):
    """https://github.com/vllm-project/vllm/pull/55227"""
    kv_engine.fail_on(kv_engine.run("cascade").findings)


# https://github.com/vllm-project/vllm/pull/43569: a request that is preempted in the pass that scheduled
# it leaves blocks in the prefix cache that were never written. Each route needs this exact pool.
BUG_43569 = {
    "rule": "cache-hit-holds-chain",
    "facts": ["never-written", "after-preemption"],
    "vllm": ">=0.17",
    "link": "https://github.com/vllm-project/vllm/pull/43569",
}
PRIORITY = {"scheduling_policy": "priority", "async_scheduling": False}
PREFILL_ROUTE = {
    **PRIORITY,
    "num_gpu_blocks_override": 32,
    "max_num_batched_tokens": 128,
    "long_prefill_token_threshold": 64,
}
DECODE_ROUTE = {**PRIORITY, "num_gpu_blocks_override": 6, "max_num_batched_tokens": 64}
NO_CACHE = {"enable_prefix_caching": False}


def contest(name, wave, victim, rival, rival_step):
    """A request that a more urgent one preempts, and then a request that reads it back from the cache."""
    return [
        Request(name=f"victim-{name}", wave=wave, priority=10, **victim),
        Request(name=f"rival-{name}", wave=wave, step=rival_step, prompt=tokens(rival, name), max_tokens=2),
        Request(name=f"reader-{name}", wave=wave + 1, follows=f"victim-{name}", prompt=tokens(4)),
    ]


def ledger_findings(kv_engine, requests):
    return of_ledger(kv_engine.run(Workload("priority-preemption", requests, events=["preemption"])).findings)


@case(backend="FLASH_ATTN", block_size=16, length="reduced:384")
class Test43569MidPrefill:
    # Releases differ in how long a lone request's first chunk is, so the rival comes at either step.
    requests = (
        *contest("early", 0, {"prompt": tokens(320, "early")}, rival=185, rival_step=1),
        *contest("late", 2, {"prompt": tokens(320, "late")}, rival=185, rival_step=2),
    )

    @case(engine=PREFILL_ROUTE, known_failure=BUG_43569)
    def test_43569_preempted_mid_prefill(self, kv_engine):
        kv_engine.fail_on(ledger_findings(kv_engine, self.requests))

    @case(engine={**PREFILL_ROUTE, **NO_CACHE})
    def test_43569_control_without_prefix_caching(self, kv_engine):
        kv_engine.fail_on(ledger_findings(kv_engine, self.requests))


@case(backend="FLASH_ATTN", block_size=16, length="reduced:64", speculation="ngram")
class Test43569Decoding:
    # The victim can only repeat itself, so its drafts are accepted up to the last slot of a block.
    requests = contest(
        "a",
        0,
        {"prompt": tokens(21) + [5] * 6, "max_tokens": 6, "allowed_token_ids": [5]},
        rival=32,
        rival_step=1,
    )

    @case(engine=DECODE_ROUTE, known_failure=BUG_43569)
    def test_43569_preempted_while_decoding(self, kv_engine):
        kv_engine.fail_on(ledger_findings(kv_engine, self.requests))

    @case(engine={**DECODE_ROUTE, **NO_CACHE})
    def test_43569_control_without_prefix_caching(self, kv_engine):
        kv_engine.fail_on(ledger_findings(kv_engine, self.requests))
