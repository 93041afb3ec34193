"""Every trial. An illegal one changes a legal control in one way, to break one of the real kernel's rules."""

import dataclasses
import math

from pytest_kvguard.conformance.trial import Trial

_AMPERE, _HOPPER, _BLACKWELL, _BLACKWELL_RTX = 8, 9, 10, 12
_DECODES, _DRAFTS, _PREFILLS = (1, 1, 1), (3, 1, 2), (150, 1, 20)
_FP8 = "float8_e4m3fn"
# Longer than any kernel's tile, so that a grid sized for less leaves some of it out.
_LONG_PREFILL = {"queries": (600, 1, 20), "lengths": (611, 77, 131)}


def _cuda() -> list[Trial]:
    def assume(name: str, call: str, expects: dict[str, int]) -> Trial:
        return Trial("cuda", f"cuda:{call}", name, expects=expects, needs_vllm=False)

    return [
        Trial("cuda", "cuda:transfers", "transfers-copy", needs_vllm=False),
        assume("pinned-copy-reads-late", "late_copy", {"least": 2, "most": 2}).given(pinned=True),
        assume("pageable-copy-reads-at-once", "late_copy", {"least": 1, "most": 1}).given(pinned=False),
        assume(
            "capture-runs-nothing",
            "capture",
            {"after capture": 0, "after two replays": 2, "runs of Python": 1},
        ),
        assume("replay-is-frozen", "replay", {"new contents": 20, "new address": 20, "new scalar": 20}),
        dataclasses.replace(
            assume("sync-in-capture-raises", "sync_in_capture", {"raised": 1}), spoils_process=True
        ),
    ]


def _triton() -> list[Trial]:
    gather, integers, cast, arithmetic, dot = (
        Trial("triton", f"triton_kernels:{call}", needs_vllm=False)
        for call in ("paged_gather", "integers", "cast", "arithmetic", "dot")
    )
    with_fp8 = (_HOPPER, _BLACKWELL, _BLACKWELL_RTX)
    return [
        gather.legal("paged-gather", page=16),
        gather.legal("paged-gather-pages-of-48", page=48),
        integers.legal("integers"),
        cast.legal("cast-bf16", dtype="bfloat16"),
        cast.on(*with_fp8).legal("cast-e4m3", dtype="float8_e4m3fn"),
        cast.on(*with_fp8).legal("cast-e5m2", dtype="float8_e5m2"),
        arithmetic.legal("arithmetic-bf16", dtype="bfloat16"),
        dot.legal("dot-bf16", dtype="bfloat16"),
        dot.legal("dot-fp16", dtype="float16"),
        dot.on(*with_fp8).legal("dot-e4m3", dtype="float8_e4m3fn"),
    ]


def _flex() -> list[Trial]:
    flex = Trial("flex_attention", "flex:paged", needs_vllm=False)
    return [
        flex.legal("bf16"),
        flex.legal("fp16", dtype="float16"),
        flex.legal("reads-only-listed-blocks", omits_a_page=True),
        flex.refused("mask-for-fewer-queries", missing_queries=1),
        flex.refused("mask-for-a-smaller-cache", missing_slots=16),
        flex.refused("grouped-heads-not-enabled", enable_gqa=False),
    ]


def _cache() -> list[Trial]:
    write = Trial("reshape_and_cache_flash", "cache:reshape_and_cache_flash")
    write_mla = Trial("concat_and_cache_mla", "cache:concat_and_cache_mla")
    gather = Trial("cp_gather_cache", "cache:gather").given(dequantises=False)
    dequantise = Trial("gather_and_maybe_dequant_cache", "cache:gather").given(dequantises=True)
    merge = Trial("merge_attn_states", "cache:merge_attn_states")
    swap = Trial("swap_blocks_batch", "cache:swap_blocks")
    return [
        write.legal("bf16"),
        write.legal("fp16-heads-first", dtype="float16", layout="HND"),
        write.refused("int32-slots", slots_dtype="int32"),
        write.legal("fp8", kind="fp8"),
        write.legal("e5m2", kind="fp8_e5m2"),
        write_mla.legal("bf16"),
        write_mla.legal("fp8", kind="fp8"),
        write_mla.on(_HOPPER, _BLACKWELL).current().legal("deepseek-fp8", kind="fp8_ds_mla"),
        write_mla.refused("int32-slots", slots_dtype="int32"),
        gather.legal("whole"),
        gather.legal("from-starts", skipped=(64, 0, 16)),
        gather.refused("int64-table", table_dtype="int64"),
        gather.refused("another-dtype-out", out_dtype="float16"),
        dequantise.legal("whole"),
        dequantise.legal("from-starts", skipped=(64, 0, 16)),
        dequantise.legal("fp8", kind="fp8"),
        dequantise.refused("int64-table", table_dtype="int64"),
        dequantise.refused("heads-of-256", size=256),
        Trial("cp_gather_and_upconvert", "cache:gather_packed")
        .on(_HOPPER, _BLACKWELL)
        .current()
        .legal("whole"),
        swap.legal("there-and-back"),
        swap.refused("lists-on-the-device", lists_device="cuda"),
        swap.refused("too-few-sizes", missing_sizes=1),
        merge.legal("bf16"),
        merge.legal("empty-context", empty_lse=-math.inf),
        merge.legal("empty-context-of-version-2", empty_lse=math.inf),
        merge.legal("some-without-context", with_context=8),
    ]


def _flash_attention_version(version: int, *majors: int) -> list[Trial]:
    paged, ragged = (
        Trial(f"flash_attn_{version}", f"flash_attention:{call}").on(*majors).given(version=version)
        for call in ("paged", "ragged")
    )
    return [
        paged.legal("prefill"),
        paged.legal("decode-fp16", queries=_DECODES, dtype="float16"),
        paged.legal("pages-of-128", page=128),
        paged.legal("window", window=(39, 0)),
        paged.legal("window-on-both-sides", window=(39, 3), causal=False),
        paged.legal("soft-cap", cap=2.0),
        ragged.legal("ragged-causal", causal=True),
        ragged.legal("ragged-context", causal=False),
        paged.refused("fp32", dtype="float32"),
        paged.refused("another-dtype-in-cache", cache_dtype="float16"),
        paged.refused("heads-do-not-group", kv_heads=3),
        paged.refused("int64-table", table_dtype="int64"),
        paged.refused("extra-table-row", extra_rows=1),
    ]


def _flash_attention() -> list[Trial]:
    every = (_AMPERE, _HOPPER, _BLACKWELL, _BLACKWELL_RTX)
    second = Trial("flash_attn_2", "flash_attention:paged").on(*every).given(version=2)
    third = Trial("flash_attn_3", "flash_attention:paged").on(_HOPPER).given(version=3)
    fp8 = third.given(dtype=_FP8, out_dtype="bfloat16")
    mla = Trial("flash_attn_3", "flash_attention:mla").on(_HOPPER)
    masked = Trial("flash_attn_4", "flash_attention:masked").on(_BLACKWELL).current()
    return [
        *_flash_attention_version(2, *every),
        second.refused("pages-of-8", page=8),
        second.refused("sinks", has_sinks=True),
        second.given(**_LONG_PREFILL).goes_wrong("query-past-its-maximum", max_query=16),
        *_flash_attention_version(3, _HOPPER),
        third.legal("pages-of-8", page=8),
        third.legal("scheduled", scheduled_for=_PREFILLS),
        third.given(scheduled_for=_PREFILLS).goes_wrong("stale-schedule", scheduled_for=_DECODES),
        third.given(queries=_DECODES, scheduled_for=_DECODES, max_query=4, rescheduled_longest=4).goes_wrong(
            "schedule-for-another-longest-query", rescheduled_longest=1
        ),
        third.legal("sinks", has_sinks=True),
        fp8.legal("fp8"),
        fp8.refused("fp8-with-fp16-out", out_dtype="float16"),
        mla.legal("mla-decode"),
        mla.legal("mla-first-of-two-ranks", queries=_DRAFTS, rank=0),
        mla.legal("mla-second-of-two-ranks", queries=_DRAFTS, rank=1),
        mla.given(rank=0).refused("ranks-without-totals", has_totals=False),
        mla.legal("mla-drafts-fp16", queries=_DRAFTS, dtype="float16"),
        Trial("flash_attn_3", "flash_attention:sparse_mla").on(_HOPPER).legal("sparse-mla", version=3),
        *_flash_attention_version(4, _BLACKWELL),
        Trial("flash_attn_4", "flash_attention:sparse_mla")
        .on(_BLACKWELL)
        .current()
        .legal("sparse-mla", version=4),
        masked.legal("mask-of-bits"),
        masked.legal("mask-of-bits-from-an-offset", first_key=70),
    ]


def _flashinfer() -> list[Trial]:
    context = Trial("trtllm_context", "flashinfer:trtllm_context").on(_BLACKWELL)
    decode = Trial("trtllm_decode", "flashinfer:trtllm_decode").on(_BLACKWELL)
    ragged = Trial("trtllm_ragged", "flashinfer:trtllm_ragged").on(_BLACKWELL)
    xqa = Trial("xqa", "flashinfer:xqa").on(_HOPPER, _BLACKWELL_RTX).current()
    planned_prefill = Trial("paged_prefill_wrapper", "flashinfer:paged_wrapper").given(decodes=False)
    planned_decode = Trial("paged_decode_wrapper", "flashinfer:paged_wrapper").given(decodes=True)
    planned_ragged = Trial("ragged_prefill_wrapper", "flashinfer:ragged_wrapper").given(for_mla=False)
    spans = Trial("span_prefill_wrapper", "flashinfer:span_wrapper").current()
    sized = Trial("sized_decode_wrapper", "flashinfer:sized_wrapper").on(_BLACKWELL).current()
    return [
        sized.legal("drafts-that-see-each-other", mask_type="dense"),
        sized.legal("window", mask_type="causal", window_left=39),
        sized.given(mask_type="causal", window_left=39).refused(
            "window-that-is-not-causal", mask_type="dense"
        ),
        spans.legal("bf16"),
        spans.legal("window", window_left=39),
        spans.refused("planned-as-causal", causal=True),
        context.legal("bf16"),
        context.legal("fp16-pages-of-64", dtype="float16", page=64),
        context.legal("window", window_left=39),
        context.legal("sinks", has_sinks=True),
        context.legal("fp8", dtype=_FP8, out_dtype="bfloat16"),
        context.current().legal("log-sum-exp", has_lse=True),
        context.refused("pages-of-48", page=48),
        context.given(**_LONG_PREFILL).goes_wrong("query-past-its-maximum", max_query=16),
        decode.legal("bf16"),
        decode.legal("fp16-pages-of-64", dtype="float16", page=64),
        decode.legal("window", window_left=39),
        decode.legal("drafts", each=3),
        decode.current().legal("pages-of-256", page=256),
        decode.current().legal("pages-of-256-ungrouped-heads", page=256, kv_heads=8),
        decode.legal("sinks", has_sinks=True),
        decode.legal("fp8", dtype=_FP8, out_dtype="bfloat16"),
        decode.refused("pages-of-8", page=8),
        decode.refused("pages-of-48", page=48),
        ragged.legal("causal", causal=True),
        ragged.legal("context", causal=False),
        ragged.current().legal(
            "empty-row-with-cpu-lengths", causal=False, lengths=(199, 0, 131), mirrors=True
        ),
        xqa.legal("bf16"),
        xqa.legal("drafts", each=3),
        xqa.legal("sinks", has_sinks=True),
        xqa.legal("fp8-cache", cache_dtype=_FP8),
        xqa.legal("drafts-that-see-each-other", each=3, causal=False),
        xqa.legal("ignores-max-seq-len", max_length=64),
        xqa.refused("pages-of-256", page=256),
        xqa.given(each=3).refused("drafts-without-a-mask", has_mask=False),
        planned_prefill.legal("tokens-first"),
        planned_prefill.legal("heads-first-pages-of-64", layout="HND", page=64),
        planned_prefill.legal("soft-cap", cap=2.0),
        planned_prefill.on(_HOPPER, _BLACKWELL_RTX).current().legal("sinks", has_sinks=True),
        planned_prefill.legal("fp8-cache", cache_dtype=_FP8),
        planned_prefill.refused("query-not-as-planned", dtype="float16"),
        planned_prefill.refused("cache-not-as-planned", cache_dtype="float16"),
        planned_decode.legal("tokens-first"),
        planned_decode.legal("heads-first-pages-of-64", layout="HND", page=64),
        planned_decode.legal("log-sum-exp", has_lse=True),
        planned_decode.refused("query-not-as-planned", dtype="float16"),
        planned_decode.refused("cache-not-as-planned", cache_dtype="float16"),
        Trial("paged_decode_wrapper", "flashinfer:replayed_decode_wrapper").legal("replayed"),
        planned_ragged.legal("causal"),
        planned_ragged.on(_BLACKWELL).legal("mla-causal", for_mla=True),
        planned_ragged.on(_BLACKWELL).legal("mla-context", for_mla=True, causal=False),
        planned_ragged.refused("dtype-not-as-planned", dtype="float16"),
    ]


def _mla() -> list[Trial]:
    trtllm = Trial("trtllm_mla", "mla:trtllm").on(_BLACKWELL)
    # Left to choose, FlashInfer hands what this kernel refuses to another.
    trtllm_alone = trtllm.given(backend="trtllm-gen")
    trtllm_fp8 = trtllm.given(dtype=_FP8)
    share = Trial("trtllm_mla", "mla:trtllm_share").on(_BLACKWELL).current().given(rank=1)
    cutlass = Trial("cutlass_mla", "mla:cutlass").on(_BLACKWELL)
    dense = Trial("flash_mla", "mla:flash_mla").on(_HOPPER)
    dense_fp8 = Trial("flash_mla", "mla:flash_mla_fp8").on(_HOPPER)
    packed = Trial("flash_mla", "mla:flash_mla_packed").on(_HOPPER, _BLACKWELL).current()
    sparse = Trial("flash_mla_sparse", "mla:flash_mla_sparse").on(_HOPPER, _BLACKWELL)
    return [
        trtllm.legal("pages-of-32"),
        trtllm.legal("pages-of-64-128-heads", page=64, heads=128),
        trtllm.current().legal("pages-of-128-by-falling-back", page=128),
        trtllm.legal("drafts", each=2),
        trtllm.current().legal("ragged-drafts", queries=_DRAFTS),
        trtllm.current().legal("ragged-drafts-any-row-length", queries=_DRAFTS, columns=7),
        trtllm.legal("sparse", top_k=256),
        trtllm.refused("fp16", dtype="float16"),
        trtllm.refused("row-not-a-multiple-of-128", columns=7),
        trtllm.refused("extra-table-row", extra_rows=1),
        trtllm.given(top_k=256).refused("sparse-table-of-another-width", columns=384),
        trtllm_alone.refused("pages-of-16", page=16),
        trtllm_alone.current().refused("96-heads", heads=96),
        trtllm_fp8.legal("fp8"),
        trtllm_fp8.given(out_dtype="bfloat16").refused("fp8-with-fp16-out", out_dtype="float16"),
        share.legal("second-of-two-ranks"),
        share.refused("ranks-without-lse", return_lse=False),
        cutlass.legal("bf16"),
        cutlass.legal("fp16-pages-of-32", dtype="float16", page=32),
        cutlass.legal("fp8", dtype=_FP8),
        cutlass.refused("pages-of-256", page=256),
        cutlass.refused("fp32", dtype="float32"),
        dense.legal("bf16"),
        dense.legal("drafts-fp16", each=2, dtype="float16"),
        dense.legal("schedule-reused", scheduled_for=(199, 77, 131)),
        dense.refused("pages-of-32", page=32),
        dense.refused("int64-table", table_dtype="int64"),
        dense.refused("extra-table-row", extra_rows=1),
        dense.goes_wrong("stale-schedule", scheduled_for=(60, 60, 60)),
        dense_fp8.legal("fp8"),
        dense_fp8.refused("fp8-with-a-bf16-query", dtype="bfloat16"),
        packed.legal("sparse-deepseek-fp8"),
        packed.refused("sparse-24-heads", heads=24),
        sparse.legal("64-heads"),
        sparse.legal("128-heads-with-lengths", heads=128, has_lengths=True),
        sparse.on(_HOPPER).current().legal("16-heads", heads=16),
        sparse.on(_BLACKWELL).refused("16-heads", heads=16),
        sparse.refused("24-heads", heads=24),
        sparse.refused("fp16", dtype="float16"),
        sparse.on(_HOPPER).refused("top-k-of-320", top_k=320),
    ]


def _sparse_mla() -> list[Trial]:
    hopper = Trial("mla_wrapper", "sparse_mla:hopper").on(_HOPPER).current()
    blackwell = Trial("sparse_mla_wrapper", "sparse_mla:blackwell").on(_BLACKWELL).current()
    packed = Trial("trtllm_mla", "sparse_mla:packed").on(_BLACKWELL_RTX).current()
    return [
        hopper.legal("bf16"),
        hopper.legal("fp8-cache", cache_dtype=_FP8),
        hopper.legal("work-cut-short-on-the-device", surplus=57),
        hopper.refused("tokens-not-as-planned", tokens=4),
        blackwell.legal("fp8"),
        blackwell.refused("top-k-not-as-planned", top_k=384),
        Trial("trtllm_mla", "sparse_mla:with_log_totals").on(_BLACKWELL).current().legal("sparse-with-lse"),
        packed.legal("sparse-deepseek-fp8"),
        packed.refused("sparse-with-a-value-scale", value_scale=0.5),
    ]


def _other_libraries() -> list[Trial]:
    decode, prefill = (
        Trial("tokenspeed_mla", f"tokenspeed:{call}").on(_BLACKWELL).current()
        for call in ("decode", "prefill")
    )
    b12x = Trial("b12x", "b12x:paged").on(_BLACKWELL_RTX).current().given(mode="decode")
    return [
        decode.legal("fp8"),
        decode.legal("drafts-on-the-second-of-two-ranks", each=3, rank=1),
        decode.given(rank=1).refused("ranks-without-totals", has_totals=False),
        decode.refused("pages-of-48", page=48),
        prefill.legal("prefill", causal=True),
        prefill.legal("context", causal=False),
        b12x.legal("decode"),
        b12x.legal("fp8-decode", cache_dtype=_FP8),
        b12x.legal("prefill-in-a-window", mode="extend", window_left=39),
        b12x.refused("table-wider-than-planned", missing_columns=1),
    ]


def _indexer() -> list[Trial]:
    def kernel(name: str, call: str) -> Trial:
        return Trial(name, f"indexer:{call}").on(_HOPPER, _BLACKWELL)

    write = kernel("indexer_k_quant_and_cache", "quantise_and_cache")
    logits = kernel("mqa_logits", "mqa_logits")
    paged = kernel("paged_mqa_logits", "paged_mqa_logits")
    decode = kernel("top_k_per_row_decode", "top_k_decode")
    cooperative, persistent = (
        kernel(name, "top_k_of_many").given(kernel=name) for name in ("cooperative_topk", "persistent_topk")
    )
    merge = kernel("dcp_topk_merge", "top_k_of_ranks").current()
    return [
        write.legal("ue8m0"),
        write.on(_BLACKWELL).current().legal("mxfp8", scale_format="mxfp8"),
        write.refused("int32-slots", slots_dtype="int32"),
        kernel("cp_gather_indexer_k_quant_cache", "gather_keys").legal("whole"),
        logits.legal("32-heads"),
        logits.legal("64-heads", heads=64),
        logits.refused("6-heads", heads=6),
        paged.legal("pages-of-64"),
        paged.current().legal("pages-of-32", page=32),
        paged.on(_BLACKWELL).current().legal("pages-of-128", page=128),
        paged.on(_HOPPER).legal("two-tokens-each", each=2),
        paged.refused("pages-of-16", page=16),
        paged.on(_HOPPER).refused("pages-of-128", page=128),
        paged.on(_HOPPER).refused("three-tokens-each", each=3),
        paged.on(_BLACKWELL).current().refused("no-indices", has_indices=False),
        paged.refused("6-heads", heads=6),
        paged.refused("flat-lengths", has_flat_lengths=True),
        # Made while the first row was padding. One made for longer rows could write out of bounds.
        paged.goes_wrong("stale-schedule", scheduled_for=(0, 77, 131)),
        kernel("top_k_per_row_prefill", "top_k_prefill").legal("from-starts"),
        decode.legal("a-length-for-each-token", has_flat_lengths=False),
        decode.legal("a-length-for-each-request", has_flat_lengths=True),
        kernel("deep_select_topk", "deep_select").on(_BLACKWELL).current().legal("fp32"),
        cooperative.legal("top-k-of-512"),
        cooperative.refused("65-rows", rows=65),
        persistent.legal("top-k-of-512"),
        persistent.refused("top-k-of-128", top_k=128),
        merge.legal("two-ranks"),
        merge.refused("top-k-of-128", top_k=128),
    ]


def _model_ops() -> list[Trial]:
    def kernel(call: str) -> Trial:
        return Trial(call, f"model_ops:{call}")

    fused_q = kernel("fused_q").on(_HOPPER, _BLACKWELL).current()
    return [
        kernel("concat_mla_q").legal("padded-heads"),
        kernel("concat_mla_k").on(_HOPPER, _BLACKWELL).legal("128-heads"),
        kernel("vocab_parallel_embedding").current().legal("second-rank"),
        kernel("per_token_group_quant_fp8").on(_HOPPER, _BLACKWELL).legal("ue8m0"),
        kernel("static_scaled_fp8_quant").on(_HOPPER, _BLACKWELL).legal("one-scale"),
        kernel("rms_norm").legal("one-weight"),
        kernel("rms_norm").current().legal("a-weight-for-each-layer", rows=(2,)),
        kernel("rotary_embedding").legal("halves", is_neox=True),
        kernel("rotary_embedding").legal("interleaved", is_neox=False),
        kernel("hadacore_transform").legal("bf16"),
        fused_q.legal("halves", interleaved=False),
        fused_q.legal("interleaved", interleaved=True),
        kernel("greedy_sample").current().legal("fp32"),
        kernel("token_logprobs").legal("bf16"),
        kernel("token_ranks").legal("bf16"),
    ]


def _experts() -> list[Trial]:
    softmax, sigmoid = (
        Trial(kernel, "experts:choose").given(kernel=kernel) for kernel in ("topk_softmax", "topk_sigmoid")
    )
    experts = Trial("triton_experts", "experts:experts").current()
    return [
        softmax.legal("plain", renormalises=False),
        softmax.legal("renormalised", renormalises=True),
        sigmoid.legal("with-a-bias", renormalises=True, has_bias=True),
        Trial("router", "experts:router").current().legal("bf16"),
        experts.legal("silu", activation="silu"),
        experts.legal("gelu", activation="gelu_tanh"),
        experts.legal("squared-relu", activation="relu2_no_mul", is_gated=False),
        experts.legal("clamped-with-biases", activation="swigluoai", has_biases=True),
    ]


def _states() -> list[Trial]:
    def kernel(name: str, call: str) -> Trial:
        return Trial(name, call).on(_HOPPER, _BLACKWELL).current()

    delta_rule = kernel("chunk_gated_delta_rule", "states:delta_rule")
    kimi = [kernel(f"kimi_{call}", f"kimi:{call}") for call in ("prefill", "decode", "context")]
    return [
        delta_rule.legal("bf16"),
        delta_rule.legal("checkpoints", every=64),
        delta_rule.given(every=64).refused("checkpoints-inside-a-chunk", every=48),
        kernel("flash_kda", "states:kimi_delta_rule").legal("bf16"),
        kernel("gdn_prefill_conv", "states:convolution").legal("bf16"),
        kernel("gemma_rmsnorm", "states:gemma_norms").legal("bf16"),
        *(each.legal("bf16") for each in kimi),
        *(each.legal("fp8", dtype=_FP8) for each in kimi),
    ]


TRIALS = (
    *_cuda(),
    *_triton(),
    *_flex(),
    *_cache(),
    *_flash_attention(),
    *_flashinfer(),
    *_mla(),
    *_sparse_mla(),
    *_other_libraries(),
    *_indexer(),
    *_model_ops(),
    *_experts(),
    *_states(),
)
