"""Soft caps, sinks, fp8 and state in the reference kernels, against plain arithmetic and transformers."""

import functools
import types

import kernel_calls as calls
import pytest
import torch
import torch.nn.functional as F
from kernel_calls import BF16, FP8, PREFILLS, SCALE, cumulative, ints, on
from transformers.models.qwen3_next.modeling_qwen3_next import torch_recurrent_gated_delta_rule

from pytest_kvguard.domain.errors import KernelRuleError, MissingKernelError
from pytest_kvguard.support import installation
from pytest_kvguard.virtual_gpu.kernels import cache, experts, flashinfer, fp8, states

SINKS = torch.tensor([4.0, 2.0, -1.0, 5.0])


def plain_attention(paged, cap=None, sinks=None):
    outputs = []
    for queries, keys, values in zip(paged.query.split(paged.queries), paged.keys, paged.values, strict=True):
        for index, query in enumerate(queries):
            end = len(keys) - len(queries) + index + 1
            seen_keys, seen_values = (each[:end].float().repeat_interleave(2, 1) for each in (keys, values))
            scores = torch.einsum("hd,thd->th", query.float(), seen_keys) * SCALE
            scores = cap * (scores / cap).tanh() if cap else scores
            weights = (
                torch.cat([scores, sinks[None]]).softmax(0)[:-1] if sinks is not None else scores.softmax(0)
            )
            outputs.append(torch.einsum("th,thd->hd", weights, seen_values))
    return torch.stack(outputs)


@pytest.mark.parametrize(
    ("build", "queries", "given", "meant"),
    [
        (calls.flash, PREFILLS, {"softcap": 0.5}, {"cap": 0.5}),
        (calls.planned_decode, (1, 1, 1), {"logits_soft_cap": 0.5}, {"cap": 0.5}),
        (calls.flash3, PREFILLS, {"s_aux": SINKS.to(BF16)}, {"sinks": SINKS}),
        (calls.context, PREFILLS, {"sinks": SINKS}, {"sinks": SINKS}),
        (calls.decode, (1, 1, 1), {"sinks": SINKS}, {"sinks": SINKS}),
        (calls.xqa, (1, 1, 1), {"sinks": SINKS}, {"sinks": SINKS}),
    ],
)
def test_a_cap_or_a_sink_changes_attention_as_it_should(build, queries, given, meant):
    expected = plain_attention(calls.Paged(queries=queries), **meant)
    torch.testing.assert_close(build()(**given).float(), expected, atol=6e-3, rtol=6e-3)
    assert not torch.allclose(build().expected, expected, atol=0.05)


def sink_wrapper(sinks=SINKS, **built):
    def make(workspace, layout):
        sizes = {"head_dim_qk": 64, "head_dim_vo": 64}
        wrapper = flashinfer.SinkPrefill(workspace, layout, **sizes | built)
        wrapper.run = functools.partial(wrapper.run, sinks=sinks, sm_scale=SCALE)
        return wrapper

    return calls.planned_prefill(wrapper=make)


def test_the_sink_wrapper_takes_its_scale_from_the_run_and_has_no_cap():
    found = sink_wrapper()(sm_scale=1.0, logits_soft_cap=0.5)
    expected = plain_attention(calls.Paged(queries=PREFILLS), sinks=SINKS)
    torch.testing.assert_close(found.float(), expected, atol=6e-3, rtol=6e-3)


@pytest.mark.parametrize(
    ("change", "rule"),
    [
        ({"window_left": 39}, "but planned for"),
        ({"head_dim_qk": 128}, "but planned for"),
        ({"sinks": SINKS.to(BF16)}, "float32"),
        ({"sinks": SINKS[:2]}, "shape of sinks"),
        ({"sinks": SINKS.repeat_interleave(2)[::2]}, "contiguous"),
    ],
)
def test_the_sink_wrapper_refuses_what_it_was_not_built_for(change, rule):
    with pytest.raises(KernelRuleError, match=rule):
        sink_wrapper(**change)()


def narrowed(value, scale):
    return (
        tuple(narrowed(each, scale) for each in value)
        if isinstance(value, tuple)
        else (value / scale).to(FP8)
    )


def rounded(paged):
    paged.keys, paged.values = (
        [each.to(FP8).float() for each in part] for part in (paged.keys, paged.values)
    )
    return paged


def test_flash_attention_applies_each_of_an_fp8_caches_scales():
    paged, scales = rounded(calls.Paged(queries=PREFILLS)), {"q": 1 / 2, "k": 1 / 4, "v": 1 / 8}
    paged.query = paged.query.to(FP8).float()
    changes = {name: lambda value, scale=scale: narrowed(value, scale) for name, scale in scales.items()}
    changes |= {f"{name}_descale": torch.full((3, 2), scale) for name, scale in scales.items()}
    torch.testing.assert_close(calls.flash3()(**changes).float(), paged.dense(), atol=0.01, rtol=0.01)


@pytest.mark.parametrize("build", [calls.decode, calls.xqa])
def test_trtllm_takes_an_fp8_caches_scales_in_its_two_products(build):
    found = build()(kv_cache=lambda halves: narrowed(halves, 1 / 4), bmm1_scale=SCALE / 4, bmm2_scale=1 / 4)
    torch.testing.assert_close(found.float(), rounded(calls.Paged()).dense(), atol=0.01, rtol=0.01)


def test_an_fp8_write_divides_by_its_scales_and_saturates():
    key, value = (torch.tensor([[[1.0, -300.0] * 8]], dtype=BF16) for _ in "kv")
    keys, values = torch.zeros(2, 1, 16, 1, 16, dtype=torch.uint8)
    scales = torch.tensor(0.5), torch.tensor(2.0)
    on(9, cache.reshape_and_cache_flash, key, value, keys, values, torch.tensor([3]), "fp8", *scales)
    assert keys.view(FP8)[0, 3, 0, :2].float().tolist() == [2, -448]
    assert values.view(FP8)[0, 3, 0, :2].float().tolist() == [0.5, -144]


def test_deepseeks_layout_has_a_scale_for_each_group_and_keeps_the_rotary_key():
    torch.manual_seed(0)
    sizes = torch.tensor([1e-2, 1, 100, 3]).repeat_interleave(128)
    latent, rotary = (torch.randn(5, 512) * sizes).to(BF16), torch.randn(5, 64).to(BF16)
    packed = fp8.pack_latents(latent, rotary)
    assert packed.shape == (5, 656)
    unpacked = fp8.unpack_latents(packed)
    assert torch.equal(unpacked[:, 512:], rotary)
    torch.testing.assert_close(unpacked[:, :512] / sizes, latent / sizes, atol=2e-2, rtol=2**-4)


def test_the_delta_rule_and_its_checkpoints_are_transformers_own():
    torch.manual_seed(0)
    q, k = (F.normalize(torch.randn(70, 2, 128), dim=-1).to(BF16) for _ in "qk")
    v, start = torch.randn(70, 2, 128).to(BF16), torch.randn(1, 2, 128, 128)
    decay, beta = (torch.randn(70, 2) + 3).sigmoid(), torch.rand(70, 2)

    def theirs(length):
        inputs = (each[None, :length].float() for each in (q, k, v, decay.log(), beta))
        out, state = torch_recurrent_gated_delta_rule(*inputs, start.mT.clone(), True)
        return out[0], state.mT

    checkpoints = torch.zeros(1, 2, 128, 128)
    arguments = {"q": q, "k": k, "v": v, "g": decay, "beta": beta, "initial_state": start}
    arguments |= {"cu_seqlens": cumulative([70]), "output_final_state": True}
    arguments |= {"state_checkpoints": checkpoints, "checkpoint_cu_starts": ints([0, 1])}
    out, state = on(9, states.chunk_gated_delta_rule, **arguments, checkpoint_every_n_tokens=64)
    torch.testing.assert_close((out.float(), state), theirs(70), atol=2e-3, rtol=1e-2)
    torch.testing.assert_close(checkpoints, theirs(64)[1], atol=1e-4, rtol=1e-4)
    with pytest.raises(KernelRuleError, match="checkpoint_every_n_tokens"):
        on(9, states.chunk_gated_delta_rule, **arguments, checkpoint_every_n_tokens=48)


def test_the_delta_rule_reads_and_writes_just_the_named_rows_of_a_pool():
    torch.manual_seed(0)
    q, k, v = (F.normalize(torch.randn(9, 2, 128), dim=-1).to(BF16) for _ in "qkv")
    inputs = {"q": q, "k": k, "v": v, "g": torch.rand(9, 2), "beta": torch.rand(9, 2)}
    inputs |= {"cu_seqlens": cumulative([4, 3, 2]), "output_final_state": True}
    before = torch.randn(5, 2, 128, 128)
    gathered = torch.stack([before[3], torch.zeros_like(before[0]), before[1]])
    expected, ends = on(9, states.chunk_gated_delta_rule, **inputs, initial_state=gathered)

    pool = before.clone()
    inputs |= {"initial_state": pool, "output_state": pool, "state_indices": ints([3, -1, 1])}
    out, _ = on(9, states.chunk_gated_delta_rule, **inputs, output_state_indices=ints([3, 2, -1]))
    assert torch.equal(out, expected)
    assert torch.equal(pool, torch.stack([before[0], before[1], ends[1], ends[0], before[4]]))
    for change, rule in (
        ({}, "outside a pool"),  # -1 needs a list of rows to write
        ({"output_state_indices": ints([3, 2, 5])}, "output_state"),
        ({"output_state_indices": ints([3, 2, 1]), "use_cp": True}, "use_cp"),
        ({"output_state": None}, "needs output_state"),
    ):
        with pytest.raises(KernelRuleError, match=rule):
            on(9, states.chunk_gated_delta_rule, **inputs | change)


@pytest.mark.parametrize(
    ("vllm", "size", "is_taken"), [("0.35.0", 64, False), ("0.36.0", 64, True), ("0.36.0", 80, False)]
)
def test_flash_attention_4_takes_fp8_on_hopper_only_in_later_releases(monkeypatch, vllm, size, is_taken):
    monkeypatch.setattr(installation, "version", lambda _library: vllm)
    call = calls.flash4(dtype=FP8, size=size)
    call.arguments["out"] = torch.empty(call.expected.shape, dtype=torch.float16)
    if is_taken:
        torch.testing.assert_close(call(gpu=9).float(), call.expected, atol=1e-3, rtol=1e-3)
    else:
        with pytest.raises(KernelRuleError, match="q must be"):
            call(gpu=9)


def test_an_adapter_on_the_experts_is_never_ignored():
    lora = types.SimpleNamespace(
        w13_lora_b_stacked=[torch.zeros(2, 4)], w2_lora_b_stacked=[torch.zeros(2, 4)]
    )
    experts.refuse_adapters(lora)
    lora.w2_lora_b_stacked[0][1, 2] = 1
    with pytest.raises(MissingKernelError, match="adapter on the experts"):
        experts.refuse_adapters(lora)
