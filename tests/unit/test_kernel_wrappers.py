"""The references that keep a plan or take a mask of their own, against dense attention."""

import kernel_calls as calls
import pytest
import torch
from kernel_calls import BF16, FP8, LENGTHS, PREFILLS, SCALE, Paged, assert_right, cumulative, ints, on

from pytest_kvguard.domain.errors import KernelRuleError, MissingKernelError
from pytest_kvguard.virtual_gpu.kernels import (
    b12x,
    flashinfer,
    fp8,
    planned_mla,
    prims_ts,
    rules,
    tokenspeed,
)


def assert_close(found, expected):
    torch.testing.assert_close(found.float(), expected.float(), atol=8e-3, rtol=8e-3)


def masked_attention(requests, masks):
    outputs = [
        calls.attend(query, keys, values, mask)
        for query, keys, values, mask in zip(
            requests.query.split(requests.queries), requests.keys, requests.values, masks, strict=True
        )
    ]
    return torch.cat(outputs)


def b12x_prefill(requests, columns=4, **changes):
    sizes = {"num_q_heads": 4, "num_kv_heads": 2, "head_dim_qk": 64, "head_dim_vo": 64, "page_size": 64}
    limits = {"max_total_q": 16, "max_batch": 3, "max_page_table_width": columns, "num_cache_pages": 12}
    scratch = {"max_work_items": 1, "max_partial_rows": 0, "use_cuda_graph": True}
    caps = b12x.Caps(device=None, mode="extend", dtype=BF16, kv_dtype=BF16, **sizes, **limits, **scratch)
    plan = on(12, b12x.plan, caps)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "is_current_stream_capturing", bool)
        plan.prepare_graph_replay_state(
            page_table=requests.table[:, :columns], active_total_q=16, window_left=requests.window
        )
    arguments = {
        "q": requests.query * (SCALE * 8),  # it always takes the plain scale
        "k_cache": requests.key_cache,
        "v_cache": requests.value_cache,
        "output": torch.empty_like(requests.query),
        "page_table": requests.table,
        "cache_seqlens": requests.lengths,
        "cu_seqlens_q": requests.starts,
        "window_left": requests.window,
    }
    b12x.run(binding=plan.bind(scratch=None, **arguments | changes))
    return arguments["output"]


@pytest.mark.parametrize("window", [-1, 20])
def test_b12x(window):
    requests = Paged(64, queries=PREFILLS, window=window)
    assert_close(b12x_prefill(requests), requests.dense())


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"columns": 3}, "page_table"),
        ({"window_left": 5}, "window_left"),
        ({"cache_seqlens": ints([70])}, "cache_seqlens"),
    ],
)
def test_b12x_holds_a_call_to_its_plan(changes, named):
    with pytest.raises(KernelRuleError, match=named):
        b12x_prefill(Paged(64, queries=PREFILLS), **changes)


def planned_for(requests):
    lists = {
        "qo_indptr": requests.starts,
        "kv_indptr": cumulative(LENGTHS),
        "kv_indices": torch.cat(requests.slots).int(),
        "kv_len_arr": requests.lengths,
    }
    buffers = {name: torch.zeros_like(each) for name, each in lists.items()}
    wrapper = planned_mla.PlannedMla(torch.zeros(1), use_cuda_graph=True, backend="fa3", **buffers)
    on(9, wrapper.plan, *lists.values(), 16, 512, 64, 1, False, SCALE, BF16, BF16)
    return wrapper


def run_planned(wrapper, requests):
    tensors = (requests.query, requests.key_cache.flatten(0, 1))
    return wrapper.run(*(part for each in tensors for part in each.split([512, 64], dim=-1)))


def test_hoppers_mla_wrapper_goes_by_the_work_on_the_device():
    requests = calls.latents()
    wrapper = planned_for(requests)
    assert_close(run_planned(wrapper, requests), requests.dense(latent=512))

    work = wrapper._planned_backend._int_workspace_buffer.view(torch.int32)
    starts, ends = (work[wrapper._plan_info[place] // 4 :][:8] for place in (13, 14))
    ends.copy_(ends.clamp(max=40).maximum(starts))
    requests.keys = [keys[:40] for keys in requests.keys]
    assert_close(run_planned(wrapper, requests), requests.dense(latent=512))


def test_hoppers_mla_wrapper_takes_only_the_planned_tokens():
    with pytest.raises(KernelRuleError, match="the shape of query"):
        run_planned(planned_for(calls.latents()), calls.latents(queries=(2, 1, 1)))


def test_blackwells_sparse_wrapper():
    requests, wrapper = calls.latents(), prims_ts.SparseMla()
    chosen = requests.every_other_slot(128)
    on(10, wrapper.plan, None, 4, 16, max_topk=128, packed_query=True, qk_rope_head_dim=64)
    tensors = (requests.query, requests.key_cache.flatten(0, 2), chosen, (chosen >= 0).sum(1).int())
    found = wrapper.run(*tensors, qo_indptr=ints([0, 1, 2, 3, 3]), softmax_scale=SCALE)
    assert_close(found, requests.dense(latent=512))
    with pytest.raises(KernelRuleError, match="the end of qo_indptr"):
        wrapper.run(*tensors, qo_indptr=ints([0, 1, 2, 3, 4]))


@pytest.mark.parametrize("mask", ["dense", "causal"])
def test_blackwells_dense_wrapper(mask):
    requests, wrapper = Paged(queries=(3, 3, 3)), prims_ts.Dense()
    tensors = (requests.query.unflatten(0, (3, 3)), requests.halves, requests.lengths, requests.table)
    on(10, wrapper.plan, None, 3, 4, 2, 64, 16, 129, max_q_len=3, q_dtype=BF16, mask_type=mask)
    found = wrapper.run(*tensors, softmax_scale=SCALE)
    assert_close(found.flatten(0, 1), requests.dense(causal=mask == "causal"))
    on(10, wrapper.plan, None, 3, 4, 2, 64, 16, 128, max_q_len=3, q_dtype=BF16, mask_type=mask)
    with pytest.raises(KernelRuleError, match="max_kv_len"):
        wrapper.run(*tensors)


def test_the_sparse_kernel_of_compute_capability_12_reads_deepseeks_layout():
    call = calls.sparse_mla(page=64)
    latent, rotary = call.arguments["kv_cache"].split([512, 64], dim=-1)
    packed = fp8.pack_latents(latent, rotary)
    expected = call(kv_cache=fp8.unpack_latents(packed))
    assert_close(call(gpu=12, kv_cache=packed, seq_lens=None), expected)
    with pytest.raises(KernelRuleError, match="kv_cache must be uint8"):
        call(gpu=12, seq_lens=None)


@pytest.mark.parametrize("run", [1, 4])
def test_tokenspeeds_ranks_together_see_the_whole_context(run):
    requests, outputs, log_totals = calls.latents(queries=(3, 3, 3), dtype=FP8), [], []
    for rank in range(2):
        own = [keys[torch.arange(len(keys)) // run % 2 == rank, 0] for keys in requests.keys]
        cache = torch.zeros(3, 128, 576, dtype=FP8)
        for page, keys in zip(cache, own, strict=True):
            page[: len(keys)] = keys
        tensors = (requests.query.unflatten(0, (3, 3)), cache, torch.zeros(1, dtype=torch.int8))
        lists = (ints([[0], [1], [2]]), ints([len(keys) for keys in own]))
        shares = {"cp_world": 2, "cp_rank": rank, "cp_interleave_size": run, "causal_seqs": requests.lengths}
        out, lse = on(10, tokenspeed.decode, *tensors, 512, 64, *lists, 129, SCALE, return_lse=True, **shares)
        outputs.append(out.float())
        log_totals.append(lse)
    weights = (torch.stack(log_totals) * torch.tensor(2.0).log()).softmax(0)[..., None]
    assert_close((torch.stack(outputs) * weights).sum(0).flatten(0, 1), requests.dense(latent=512))


def test_a_span_of_keys_is_seen_from_both_sides():
    requests = Paged(queries=PREFILLS)
    masks = [
        torch.ones(queries, keys).tril(keys - queries) > 0
        for queries, keys in zip(PREFILLS, LENGTHS, strict=True)
    ]
    masks[0][2:6, 63:67] = True
    spans = ints([[-1, -1]] * 2 + [[63, 66]] * 4 + [[-1, -1]] * 9)
    wrapper = flashinfer.SpanPrefill(calls.WORKSPACE, "HND", head_dim_qk=64, head_dim_vo=64)
    on(9, wrapper.plan, requests.starts, *calls.page_lists(requests), 4, 2, 64, 16, sm_scale=SCALE)
    assert_close(wrapper.run(requests.query, requests.halves, spans), masked_attention(requests, masks))
    assert not torch.allclose(masked_attention(requests, masks), requests.dense(), atol=0.02)


def dense_mask_mod():
    pass


def offset_dense_mask_mod():
    pass


@pytest.mark.parametrize(("mask_mod", "first"), [(dense_mask_mod, 0), (offset_dense_mask_mod, 37)])
def test_flash_attention_follows_a_mask_of_bits(mask_mod, first):
    call, requests = calls.flash_ragged(), Paged(queries=PREFILLS)
    bits = torch.rand(3, 9, 8, 32) < 0.5
    bits.flatten(2)[..., first] = True
    words = (bits.long() << torch.arange(32)).sum(-1).int()
    words[:, 0, -1] = first
    masks = [
        bits[index, :queries].flatten(1)[:, first : first + keys]
        for index, (queries, keys) in enumerate(zip(PREFILLS, LENGTHS, strict=True))
    ]
    call.expected = masked_attention(requests, masks)
    masked = {"gpu": 10, "fa_version": 4, "causal": False, "aux_tensors": [words]}
    call.arguments["mask_mod"] = mask_mod
    assert_right(call, **masked)
    with pytest.raises(KernelRuleError, match="the mask's width"):
        call(**masked | {"aux_tensors": [words[..., :4]]})
    call.arguments["mask_mod"] = print
    with pytest.raises(MissingKernelError, match="mask_mod print"):
        call(**masked)


def test_a_kernel_that_is_promised_powers_of_two_reads_only_a_scales_exponent():
    entries = fp8.pack_latents(torch.randn(2, fp8.LATENT), torch.randn(2, fp8.ROTARY).bfloat16())
    honest = fp8.unpack_latents(entries)
    entries[1, fp8.LATENT : fp8.LATENT + 4].view(torch.float32).mul_(1.5)
    assert not torch.equal(fp8.unpack_latents(entries), honest)
    assert torch.equal(fp8.unpack_with_powers_of_two(entries), honest)


def test_a_tensor_of_zeros_is_no_absent_argument():
    rules.refuse_unknown("kernel", {"sinks": None, "scale": torch.ones(1)}, neutral={"scale": 1})
    with pytest.raises(MissingKernelError, match="the argument sinks"):
        rules.refuse_unknown("kernel", {"sinks": torch.zeros(4)})
