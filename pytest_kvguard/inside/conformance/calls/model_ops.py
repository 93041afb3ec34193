"""Kernels that models call on the way to attention, and the sampler's."""

import pkgutil

import torch

from pytest_kvguard.inside.conformance.lab import Lab, Outputs, close, exact, ints, unwritten

_OPS, _SAMPLE = "vllm._custom_ops", "vllm.v1.worker.gpu.sample"
_TOKENS, _VOCABULARY = 5, 3000
_FP8_STEP = 0.13  # one unit in e4m3's last place


def concat_mla_q(lab: Lab) -> Outputs:
    latent, rotary = (lab.normal(_TOKENS, 16, size, dtype="bfloat16") for size in (512, 64))
    out = lab.normal(_TOKENS, 64, 576, dtype="bfloat16")  # the further heads are padding
    lab.call(f"{_OPS}:concat_mla_q", latent, rotary, out)
    return {"out": exact(out)}


def concat_mla_k(lab: Lab) -> Outputs:
    out = unwritten(_TOKENS, 128, 192, dtype="bfloat16")
    latent, rotary = (lab.normal(_TOKENS, *shape, dtype="bfloat16") for shape in ((128, 128), (1, 64)))
    lab.call("flashinfer.concat_ops:concat_mla_k", out, latent, rotary)
    return {"out": exact(out)}


def vocab_parallel_embedding(lab: Lab) -> Outputs:
    """The second of two ranks."""
    tokens, weight = ints([0, 255, 256, 300, 511]), lab.normal(256, 256, dtype="bfloat16")
    return {"out": exact(lab.call(f"{_OPS}:vocab_parallel_embedding", tokens, weight, 256, 512, 0, 512, 512))}


def rms_norm(lab: Lab, rows: tuple[int, ...] = ()) -> Outputs:
    values, out = (
        lab.normal(2, _TOKENS, 4, 64, dtype="bfloat16"),
        unwritten(2, _TOKENS, 4, 64, dtype="bfloat16"),
    )
    lab.call(f"{_OPS}:rms_norm", out, values, lab.normal(*rows, 64, dtype="bfloat16"), 1e-6)
    return {"out": close(out)}


def rotary_embedding(lab: Lab, is_neox: bool) -> Outputs:
    keys, table = lab.normal(_TOKENS, 128, dtype="bfloat16"), lab.normal(16, 32, dtype="bfloat16")
    lab.call(f"{_OPS}:rotary_embedding", ints([0, 3, 15, 3, 7], "int64"), keys, None, 64, table, is_neox)
    return {"keys": close(keys)}


def per_token_group_quant_fp8(lab: Lab) -> Outputs:
    values, scales = lab.call(
        "vllm.model_executor.layers.quantization.utils.fp8_utils:per_token_group_quant_fp8",
        lab.normal(_TOKENS * 32, 128, dtype="bfloat16"),
        128,
        column_major_scales=False,
        use_ue8m0=True,
    )
    return {"values": exact(values), "scales": close(scales)}


def static_scaled_fp8_quant(lab: Lab) -> Outputs:
    values, scale = lab.normal(_TOKENS, 256, dtype="bfloat16"), ints([1 / 256], "float32")  # some saturate
    return {"values": exact(lab.call(f"{_OPS}:scaled_fp8_quant", values, scale)[0])}


def hadacore_transform(lab: Lab) -> Outputs:
    return {"out": close(lab.call(f"{_OPS}:hadacore_transform", lab.normal(_TOKENS, 128, dtype="bfloat16")))}


def fused_q(lab: Lab, interleaved: bool) -> Outputs:
    angles = lab.normal(64, 32)
    cos_sin = torch.cat([angles.cos(), angles.sin()], dim=-1).to(torch.bfloat16)
    index_q, weights, rotated = lab.call(
        "vllm.models.deepseek_v32.common.kernels:fused_q",
        ints([0, 1, 17, 40, 63], "int64"),
        lab.normal(_TOKENS, 16, 64, dtype="bfloat16"),
        cos_sin,
        lab.normal(_TOKENS, 32, 128, dtype="bfloat16"),
        cos_sin,
        lab.normal(_TOKENS, 16, 512, dtype="bfloat16"),
        ints([1.0], "float32"),
        lab.normal(_TOKENS, 32, dtype="bfloat16"),
        128**-0.5,
        32**-0.5,
        has_indexer=True,
        index_rope_interleave=interleaved,
        quantize_mqa=False,
    )
    return {
        "rotated": close(rotated),
        # Rounding may move a factor of two between the query and its weight, so only their product is fixed.
        "weighted query": close(index_q.float() * weights[..., None], _FP8_STEP),
        "query's dtype": exact(index_q[:0]),
        "weights' dtype": exact(weights[:0]),
    }


def greedy_sample(lab: Lab) -> Outputs:
    rows = list(range(_TOKENS))
    sampled = lab.call(
        f"{_SAMPLE}.gumbel:gumbel_sample",
        lab.normal(_TOKENS, _VOCABULARY) + lab.normal(_TOKENS, _VOCABULARY),  # one alone is clipped, and ties
        ints(rows),
        ints([0.0] * _TOKENS, "float32"),
        ints(rows, "int64"),
        ints(rows, "int64"),
        apply_temperature=False,
        is_drafting=False,
    )
    return {"tokens": exact(sampled)}


def token_logprobs(lab: Lab) -> Outputs:
    tokens = ints([lab.shuffled(_VOCABULARY)[:6] for _ in range(_TOKENS)], "int64")
    logits = lab.normal(_TOKENS, _VOCABULARY, dtype="bfloat16")
    return {"logprobs": close(lab.call(f"{_SAMPLE}.logprob:compute_token_logprobs", logits, tokens), 1e-4)}


def token_ranks(lab: Lab) -> Outputs:
    logits, ranks = lab.normal(_TOKENS, _VOCABULARY, dtype="bfloat16"), ints([-1] * _TOKENS, "int64")
    tokens = ints(lab.shuffled(_VOCABULARY)[:_TOKENS], "int64")
    kernel = pkgutil.resolve_name(f"{_SAMPLE}.logprob:_ranks_kernel")[(_TOKENS,)]
    lab.call(kernel, ranks, logits, logits.stride(0), tokens, _VOCABULARY, BLOCK_SIZE=8192)
    return {"ranks": exact(ranks)}
