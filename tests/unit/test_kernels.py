"""What each reference kernel computes, against torch's dense attention or plain arithmetic."""

import ast
import importlib.util
from pathlib import Path

import kernel_calls as calls
import numpy as np
import pytest
import torch
from kernel_calls import BF16, FP8, FP16, assert_right, ints

from pytest_kvguard.domain.errors import KernelRuleError, MissingKernelError
from pytest_kvguard.virtual_gpu import matmul
from pytest_kvguard.virtual_gpu.kernels import (
    flash_attention,
    flashinfer,
    flashmla,
    index_cache,
    mla,
    model_ops,
    planned_mla,
    tokenspeed,
    trtllm,
)

GROUPED = [
    calls.flash,
    calls.flash3,
    calls.flash4,
    calls.flash_ragged,
    calls.context,
    calls.decode,
    calls.uneven_decode,
    calls.xqa,
    calls.ragged,
    calls.planned_prefill,
    calls.planned_decode,
    calls.planned_ragged,
]
OTHERS = [
    "flash_absorbed", "flash_sparse", "trtllm_mla", "uneven_mla", "sparse_mla", "cutlass", "flashmla_dense",
    "flashmla_sparse", "flex_attention", "write", "write_latents", "gather", "gather_dequant", "merge",
    "index_gather", "logits", "paged_logits", "top_k_prefill", "top_k_decode", "deep_select", "concat_query",
    "concat_keys", "embedding", "group_quant",
]  # fmt: skip


@pytest.mark.parametrize("window", [-1, 20])
@pytest.mark.parametrize("build", GROUPED)
def test_grouped_attention(build, window):
    assert_right(build(window=window, dtype=FP16))


@pytest.mark.parametrize(("left", "right"), [(20, 2), (-1, 2), (3, 0), (20, 20)])
def test_flash_attention_with_a_window_on_both_sides(left, right):
    paged, call, expected = calls.Paged(queries=(9, 5, 1)), calls.flash(), []
    for query, keys, values in zip(paged.query.split(paged.queries), paged.keys, paged.values, strict=True):
        for position, token in enumerate(query, start=len(keys) - len(query)):
            seen = slice(max(position - left, 0) if left >= 0 else 0, position + right + 1)
            seen_keys, seen_values = (each[seen].float().repeat_interleave(2, 1) for each in (keys, values))
            weights = (torch.einsum("hd,thd->th", token.float(), seen_keys) * calls.SCALE).softmax(0)
            expected.append(torch.einsum("th,thd->hd", weights, seen_values))
    call.expected = torch.stack(expected)
    assert_right(call, causal=False, window_size=[left, right])


@pytest.mark.parametrize("name", OTHERS)
def test_every_other_kernel(name):
    assert_right(getattr(calls, name)())


@pytest.mark.parametrize("build", [calls.decode, calls.xqa, calls.flashmla_dense])
def test_several_decode_tokens_a_request(build):
    assert_right(build(each=3))


def test_flashmla_without_a_causal_mask():
    assert_right(calls.flashmla_dense(each=3, causal=False))


@pytest.mark.parametrize("build", [calls.index_gather, calls.logits, calls.paged_logits])
def test_the_indexer_with_blackwells_packed_scales(build):
    assert_right(build(gpu=10))


@pytest.mark.parametrize("byte", range(4))
def test_each_byte_of_a_packed_scale_is_for_a_quarter_of_the_values(byte):
    scale = torch.tensor([0x7F7F7F7F - (1 << 8 * byte)], dtype=torch.int32)
    values = index_cache.dequantise(torch.ones(1, 128).to(FP8), scale, packed=True)
    assert values.view(4, 32).tolist() == [[0.5 if quarter == byte else 1.0] * 32 for quarter in range(4)]


def test_the_indexers_cache_keeps_keys_to_within_fp8s_rounding():
    keys = calls.Index().keys.float()
    torch.testing.assert_close(calls.index_gather()(), keys, atol=1e-2, rtol=2**-4)


def test_logits_have_the_real_row_stride_which_vllm_picks_its_top_k_by():
    assert calls.logits()().stride() == (256, 1)


@pytest.mark.parametrize("build", [calls.logits, calls.paged_logits])
def test_logits_follow_the_weights_dtype_in_releases_that_cannot_ask_for_one(build):
    assert build(gpu=10)(release="between", weights=torch.Tensor.bfloat16).dtype == BF16


def test_flex_attention_reads_just_the_listed_blocks():
    call = calls.flex_attention(counts=(4, 1, 9))
    found, paged = call().float(), calls.Paged()
    cut_short = calls.attend(paged.query[:1], paged.keys[0][:64], paged.values[0][:64], torch.ones(1, 64) > 0)
    torch.testing.assert_close(found, torch.cat([cut_short, call.expected[1:]]), atol=4e-3, rtol=4e-3)
    assert not torch.allclose(found, call.expected, atol=0.02)


def test_xqa_reads_its_cache_as_nhd_unless_told():
    call = calls.xqa()
    del call.arguments["kv_layout"]
    assert_right(call, kv_cache=lambda halves: tuple(half.transpose(1, 2) for half in halves))


@pytest.mark.parametrize("queries", [(3, 3, 3), (3, 1, 2), (40, 5, 33)])
@pytest.mark.parametrize("window", [-1, 20])
@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_xqa_follows_each_bit_of_its_mask(queries, window, share):
    paged, longest = calls.Paged(queries=queries, window=window), max(queries)
    sees = torch.rand(sum(queries), -(-longest // 32) * 32) < share
    expected = []
    for query, rows, keys, values in zip(
        paged.query.split(queries), sees.split(queries), paged.keys, paged.values, strict=True
    ):
        first = len(keys) - len(query)
        for index, row in enumerate(rows):
            oldest = max(first + index - window, 0) if window >= 0 else 0
            seen = [at for at in range(oldest, len(keys)) if at < first or row[at - first]]
            seen_keys, seen_values = (each[seen].float().repeat_interleave(2, 1) for each in (keys, values))
            weights = (torch.einsum("hd,thd->th", query[index].float(), seen_keys) * calls.SCALE).softmax(0)
            expected.append(torch.einsum("th,thd->hd", weights, seen_values))
    arguments = {
        **calls.trtllm_arguments(paged),
        "kv_layout": "HND",
        "q_len_per_req": longest,
        "q_cu_seq_lens": paged.starts if len(set(queries)) > 1 else None,
        "mask": torch.from_numpy(np.packbits(sees.numpy(), axis=1, bitorder="little")).view(torch.uint16),
    }
    assert_right(calls.Call(trtllm.xqa_decode, 9, arguments, torch.stack(expected)))


@pytest.mark.parametrize(
    "wrapper", [flashinfer.PagedPrefill, flashinfer.PagedDecode, flashinfer.RaggedPrefill]
)
def test_a_wrapper_refuses_a_backend_or_a_variant_that_it_does_not_stand_for(wrapper):
    wrapper(calls.WORKSPACE, backend="fa2", paged_kv_indptr_buffer=ints([1]), jit_args=None)
    with pytest.raises(MissingKernelError, match="backend cudnn"):
        wrapper(calls.WORKSPACE, backend="cudnn")
    with pytest.raises(MissingKernelError, match="jit_args"):
        wrapper(calls.WORKSPACE, jit_args=["a variant"])
    with pytest.raises(KernelRuleError, match="float_workspace_buffer"):
        wrapper(None)


def test_trtllm_mla_gives_bfloat16_whatever_it_is_given():
    assert calls.trtllm_mla(dtype=FP16)(backend="cute-dsl").dtype == BF16


@pytest.mark.parametrize(("version", "shape"), [(3, (16, 3)), (4, (3, 16))])
def test_absorbed_attentions_log_sum_exp_has_each_versions_layout(version, shape):
    assert calls.flash_absorbed(version)(return_softmax_lse=True)[1].shape == shape


def test_a_plan_keeps_its_own_copy_of_the_pages():
    arguments = calls.planned_decode().arguments
    run = {name: arguments.pop(name) for name in ("q", "paged_kv_cache", "out")}
    wrapper = flashinfer.PagedDecode(calls.WORKSPACE)
    wrapper.plan(**arguments)
    arguments["indices"].zero_()
    assert torch.equal(wrapper.run(**run), calls.planned_decode()())


def test_positional_arguments_reach_the_right_names():
    call = calls.trtllm_mla()
    query, cache, *sizes, scale = call.arguments.values()
    assert torch.equal(mla.trtllm_mla(query, cache, None, *sizes, 0, None, scale)[:, 0], call())


@pytest.mark.parametrize(
    ("reference", "file", "name"),
    [
        (flash_attention.flash_attn_varlen_func, "vllm/vllm_flash_attn/flash_attn_interface.py", None),
        (flash_attention.get_scheduler_metadata, "vllm/vllm_flash_attn/flash_attn_interface.py", None),
        (flashmla.flash_mla_with_kvcache, "vllm/third_party/flashmla/flash_mla_interface.py", None),
        (flashmla.flash_mla_sparse_fwd, "vllm/third_party/flashmla/flash_mla_interface.py", None),
        (
            model_ops.per_token_group_quant_fp8,
            "vllm/model_executor/layers/quantization/utils/fp8_utils.py",
            None,
        ),
        (mla.trtllm_mla, "flashinfer/mla/_core.py", "trtllm_batch_decode_with_kv_cache_mla"),
        (tokenspeed.decode, "tokenspeed_mla/mla_decode.py", "tokenspeed_mla_decode"),
        (tokenspeed.prefill, "tokenspeed_mla/mla_prefill.py", "tokenspeed_mla_prefill"),
        (
            planned_mla.PlannedMla.plan,
            "flashinfer/mla/_batch_mla/_wrapper.py",
            f"{planned_mla.PlannedMla.kernel}.plan",
        ),
        (trtllm.trtllm_context, "flashinfer/prefill.py", "trtllm_batch_context_with_kv_cache"),
        (trtllm.trtllm_ragged, "flashinfer/prefill.py", "trtllm_ragged_attention_deepseek"),
        (trtllm.trtllm_decode, "flashinfer/decode.py", "trtllm_batch_decode_with_kv_cache"),
        (trtllm.xqa_decode, "flashinfer/decode.py", "xqa_batch_decode_with_kv_cache"),
        (
            flashinfer.PagedPrefill._make_plan,
            "flashinfer/prefill.py",
            f"{flashinfer.PagedPrefill.kernel}.plan",
        ),
        (
            flashinfer.RaggedPrefill._make_plan,
            "flashinfer/prefill.py",
            f"{flashinfer.RaggedPrefill.kernel}.plan",
        ),
        (flashinfer.PagedDecode._make_plan, "flashinfer/decode.py", f"{flashinfer.PagedDecode.kernel}.plan"),
    ],
)
def test_positional_arguments_are_in_the_installed_librarys_order(reference, file, name):
    package, _, path = file.partition("/")
    node = ast.parse((Path(importlib.util.find_spec(package).origin).parent / path).read_text())
    for part in (name or reference.__name__).split("."):
        *_overloads, node = (child for child in node.body if getattr(child, "name", None) == part)
    real = [argument.arg for argument in node.args.args]
    shared = min(len(real), len(reference.positional))
    assert reference.positional[:shared] == real[:shared]


def fp8(value):
    return tuple(map(fp8, value)) if isinstance(value, tuple) else value.to(FP8)


@pytest.mark.parametrize(
    ("build", "changes", "named"),
    [
        (calls.flash, {"new_in_a_fork": True}, "new_in_a_fork"),
        (calls.decode, {"backend": "another"}, "backend"),
        (calls.ragged, {"backend": "another"}, "backend"),
        (calls.ragged, {"backend": "cute-dsl"}, "backend"),
        (calls.decode, {"skip_all_rows_active_check": True}, "skip_all_rows_active_check"),
        (calls.trtllm_mla, {"return_lse": True}, "return_lse"),
        (calls.flex_attention, {"return_lse": True}, "return_lse"),
        (calls.flash4, {"out": fp8, "output_scale": torch.ones(1)}, "output_scale"),
        (calls.write, {"dtype": "nvfp4"}, "nvfp4"),
    ],
)
def test_what_is_not_implemented_is_never_ignored(build, changes, named):
    with pytest.raises(MissingKernelError, match=named):
        build()(**changes)


def test_the_virtual_bmm_refuses_mixed_dtypes_as_the_real_one_does():
    halves, others = torch.ones(1, 2, 2).half(), torch.ones(1, 2, 2).bfloat16()
    assert matmul._bmm(torch.bmm, halves, halves, out=torch.empty_like(halves)).tolist() == [[[2, 2], [2, 2]]]
    for right, out in ((others, None), (halves, others)):
        with pytest.raises(RuntimeError, match=r"(?i)expected"):
            matmul._bmm(torch.bmm, halves, right, out=out)
