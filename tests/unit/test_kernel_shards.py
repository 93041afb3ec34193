"""The references that context parallelism needs. The ranks' parts must add up to dense attention."""

import math

import kernel_calls as calls
import pytest
import torch
from kernel_calls import BF16, LENGTHS, SCALE, ints, on

from pytest_kvguard.domain.errors import KernelRuleError
from pytest_kvguard.virtual_gpu import work
from pytest_kvguard.virtual_gpu.kernels import flash_attention, flashinfer, indexer, mla, schedules

RANKS, DRAFTS = 2, (3, 3, 3)


def share_of(paged, rank):
    """A cache that holds every other position, with a table and lengths for it."""
    cache = torch.randn(3, 128, 1, 576).to(BF16)
    for pages, keys in zip(cache, paged.keys, strict=True):
        pages[: len(keys[rank::RANKS])] = keys[rank::RANKS]
    lengths = ints([len(keys[rank::RANKS]) for keys in paged.keys])
    return cache.view(6, 64, 1, 576), torch.arange(6).view(3, 2).int(), lengths


def flash_share(paged, rank, **changes):
    cache, table, lengths = share_of(paged, rank)
    (q_v, q), (v, k) = paged.query.split(512, -1), cache.split(512, -1)
    arguments = {
        "q": q, "k": k, "v": v, "q_v": q_v, "block_table": table, "seqused_k": lengths, "max_seqlen_k": 65,
        "cu_seqlens_q": paged.starts, "max_seqlen_q": 3, "softmax_scale": SCALE, "causal": True,
        "return_softmax_lse": True, "fa_version": 3,
        "cp_world_size": RANKS, "cp_rank": rank, "cp_tot_seqused_k": paged.lengths,
    }  # fmt: skip
    out, lse = on(9, flash_attention.flash_attn_varlen_func, **arguments | changes)
    return out, lse.T


def flashinfer_share(paged, rank, **changes):
    cache, table, lengths = share_of(paged, rank)
    arguments = {
        "query": paged.query.unflatten(0, (3, 3)), "kv_cache": cache.transpose(1, 2), "block_tables": table,
        "seq_lens": lengths, "max_seq_len": 65, "qk_nope_head_dim": 128, "kv_lora_rank": 512,
        "qk_rope_head_dim": 64, "bmm1_scale": SCALE, "return_lse": True,
        "enable_dcp": True, "cp_world": RANKS, "cp_rank": rank, "causal_seqlens_kv_global": paged.lengths,
    }  # fmt: skip
    return tuple(each.flatten(0, 1) for each in on(10, mla.trtllm_mla, **arguments | changes))


@pytest.mark.parametrize("share", [flash_share, flashinfer_share])
def test_the_ranks_parts_add_up_to_dense_attention(share):
    paged = calls.latents(queries=DRAFTS)
    outs, lses = map(torch.stack, zip(*(share(paged, rank) for rank in range(RANKS)), strict=True))
    merged = (outs.float() * lses.softmax(0)[..., None]).sum(0)
    torch.testing.assert_close(merged, paged.dense(latent=512), atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize(
    ("share", "changes", "words"),
    [
        (flash_share, {"cp_rank": 2}, "no context-parallel rank 2 of 2"),
        (flash_share, {"cp_world_size": -1}, "no context-parallel rank 0 of -1"),
        (flash_share, {"cp_tot_seqused_k": None}, "needs cp_tot_seqused_k"),
        (flash_share, {"cp_tot_seqused_k": ints([70])}, "shape of cp_tot_seqused_k"),
        (flash_share, {"window_size": (8, 0)}, "takes no window"),
        (flashinfer_share, {"enable_dcp": False}, "needs enable_dcp"),
        (flashinfer_share, {"return_lse": False}, "needs return_lse"),
        (flashinfer_share, {"backend": "trtllm-gen"}, "backend under enable_dcp"),
        (flashinfer_share, {"causal_seqlens_kv_global": torch.tensor(LENGTHS)}, "must be int32"),
    ],
)
def test_a_share_is_held_to_the_kernels_rules(share, changes, words):
    with pytest.raises(KernelRuleError, match=words):
        share(calls.latents(queries=DRAFTS), 0, **changes)


def test_a_stale_schedule_over_empty_contexts_gives_junk_and_over_any_other_is_refused():
    call, stale = calls.flash3(), schedules.make([5], [1], [1])
    settings = {"causal": False, "return_softmax_lse": True}
    _, lse = call(seqused_k=ints([0, 0, 0]), **settings)
    assert lse.isneginf().all()
    out, lse = call(seqused_k=ints([0, 0, 0]), scheduler_metadata=stale, **settings)
    assert out.all()
    assert lse.isfinite().all()
    with pytest.raises(KernelRuleError, match="stale schedule"):
        call(seqused_k=ints([0, 1, 0]), scheduler_metadata=stale, **settings)


def test_a_stale_schedule_gives_junk_while_graphs_are_captured_but_must_have_its_size(monkeypatch):
    monkeypatch.setattr(work.STATE, "is_rehearsing", True)
    call = calls.flash3()
    assert len(call(scheduler_metadata=schedules.make([9], [1], [1])).unique()) == 1
    with pytest.raises(KernelRuleError, match="shape of scheduler_metadata"):
        call(scheduler_metadata=schedules.make([7], [1], [1]))


def base_two_totals(paged):
    scores = (
        torch.einsum("hd,thd->th", query.float(), keys.float().repeat_interleave(2, 1)) * SCALE
        for query, keys in zip(paged.query, paged.keys, strict=True)
    )
    return torch.stack([each.logsumexp(0) for each in scores]) / math.log(2)


def test_trtllm_gives_its_totals_in_base_two_and_skips_an_empty_request():
    out, lse = torch.full((3, 4, 64), 7, dtype=BF16), torch.full((3, 4), 7.0)
    calls.decode()(seq_lens=ints([70, 0, 129]), out=out, lse=lse, return_lse=True)
    torch.testing.assert_close(lse[::2], base_two_totals(calls.Paged())[::2])
    assert (lse[1].unique().tolist(), out[1].unique().tolist()) == ([7], [7])


def test_a_planned_run_fills_the_totals_that_it_is_given():
    paged, lse, wrapper = calls.Paged(), torch.zeros(3, 4), flashinfer.PagedDecode(calls.WORKSPACE, "HND")
    wrapper.plan(*calls.page_lists(paged), 4, 2, 64, 16, q_data_type=BF16, sm_scale=SCALE)
    wrapper.run(paged.query, paged.halves, lse=lse, return_lse=True)
    torch.testing.assert_close(lse, base_two_totals(paged))


def test_a_plans_table_must_agree_with_its_pages():
    call, table = calls.planned_prefill(), calls.Paged().table
    assert torch.equal(call(block_tables=table).clone(), call())
    with pytest.raises(KernelRuleError, match="block_tables differs"):
        call(block_tables=table.flip(0))


def candidates(scores):
    """Of two ranks, from (rows, positions). One with no score is padding."""
    positions = torch.arange(scores.shape[1]).expand_as(scores).masked_fill(scores.isneginf(), -1)
    pairs = torch.stack([scores, positions.float()], dim=-1)
    return torch.stack([pairs[:, rank::RANKS] for rank in range(RANKS)])


def test_the_merge_picks_the_best_of_all_ranks_and_the_earlier_of_equals():
    scores = torch.stack([torch.randperm(1024) - 700.0, torch.ones(1024), torch.randn(1024)])
    scores[2, 5:] = -torch.inf
    best, tied, short = indexer.merge_top_k(candidates(scores), 512, id_bits=10).tolist()
    assert sorted(best) == sorted(scores[0].topk(512).indices.tolist())
    assert sorted(tied) == list(range(512))
    assert (sorted(short[:5]), short[5:]) == (list(range(5)), [-1] * 507)
    with pytest.raises(KernelRuleError, match="needs over 9 bits"):
        indexer.merge_top_k(candidates(scores), 512, id_bits=9)
    with pytest.raises(KernelRuleError, match="multiple of 512"):
        indexer.merge_top_k(candidates(scores[:, :256]), 128)


def pick(kernel, logits, lengths, count=512, longest=1024):
    out = torch.zeros(len(logits), count, dtype=torch.int32)
    on(9, kernel, logits, ints(lengths), out, None, count, longest)
    return out.tolist()


@pytest.mark.parametrize("kernel", [indexer.cooperative_top_k, indexer.persistent_top_k])
def test_a_large_top_k_stops_at_each_rows_length(kernel):
    logits = torch.arange(1024.0).repeat(3, 1)
    assert pick(kernel, logits, [600, 2, -1]) == [list(range(88, 600)), [0, 1] + [-1] * 510, [-1] * 512]
    with pytest.raises(KernelRuleError, match="the top-k must be 512 or"):
        pick(kernel, logits, [1, 1, 1], count=128)


def test_each_large_top_k_has_limits_of_its_own():
    with pytest.raises(KernelRuleError, match="64 rows at most"):
        pick(indexer.cooperative_top_k, torch.zeros(65, 8), [1] * 65)
    with pytest.raises(KernelRuleError, match="stride must be a multiple of 4"):
        pick(indexer.cooperative_top_k, torch.zeros(2, 6), [1, 1])
    with pytest.raises(KernelRuleError, match="max_seq_len is 4"):
        pick(indexer.persistent_top_k, torch.zeros(1, 8), [5], longest=4)


def test_a_decode_of_one_token_reads_all_of_its_share_however_positions_were_dealt():
    paged = calls.latents(queries=[1, 1, 1])
    whole, _ = flash_share(paged, 0, max_seqlen_q=1, cp_world_size=1)
    out, _ = flash_share(paged, 0, max_seqlen_q=1, cp_tot_seqused_k=paged.lengths - 2)
    assert torch.equal(out, whole)
