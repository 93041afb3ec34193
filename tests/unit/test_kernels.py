"""Each reference kernel against torch's dense attention, on a shuffled paged cache."""

import itertools
import types

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from pytest_kvguard.errors import KernelRuleError, MissingKernelError
from pytest_kvguard.virtual_gpu.kernels import cache, flash_attention, flashinfer, flex, indexer, mla

LENGTHS = [70, 5, 129]
SCALE = 0.07


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def cumulative(counts):
    return ints([0, *itertools.accumulate(counts)])


class Paged:
    def __init__(self, page, heads, size, queries=(1, 1, 1)):
        torch.manual_seed(0)
        self.page, self.queries, self.lengths = page, queries, ints(LENGTHS)
        width = 256 // page
        self.table = torch.randperm(3 * width).view(3, width).int()
        self.keys, self.values = ([torch.randn(length, heads, size) for length in LENGTHS] for _ in range(2))
        self.key_cache, self.value_cache = torch.randn(2, 3 * width, page, heads, size)
        self.slots = [
            row[torch.arange(length) // page].long() * page + torch.arange(length) % page
            for row, length in zip(self.table, LENGTHS, strict=True)
        ]
        cache.reshape_and_cache_flash(
            torch.cat(self.keys),
            torch.cat(self.values),
            self.key_cache,
            self.value_cache,
            torch.cat(self.slots),
            "auto",
        )
        self.query, self.starts = torch.randn(sum(queries), 4, size), cumulative(queries)

    def dense(self, window=10**6, latent=None):
        outputs = []
        for query, keys, values in zip(self.query.split(self.queries), self.keys, self.values, strict=True):
            back = torch.arange(len(keys))[-len(query) :, None] - torch.arange(len(keys))
            tensors = (t.transpose(0, 1) for t in (query, keys, keys[..., :latent] if latent else values))
            outputs.append(
                scaled_dot_product_attention(
                    *tensors, (back >= 0) & (back <= window), scale=SCALE, enable_gqa=True
                )
            )
        return torch.cat(outputs, dim=1).transpose(0, 1)

    def flash(self, **changes):
        arguments = {
            "max_seqlen_q": 9,
            "max_seqlen_k": 129,
            "seqused_k": self.lengths,
            "block_table": self.table,
            "softmax_scale": SCALE,
            "causal": True,
        }
        return flash_attention.flash_attn_varlen_func(
            self.query, self.key_cache, self.value_cache, cu_seqlens_q=self.starts, **{**arguments, **changes}
        )

    def trtllm_mla(self, **changes):
        arguments = {
            "block_tables": self.table,
            "seq_lens": self.lengths,
            "max_seq_len": 129,
            "bmm1_scale": SCALE,
            **changes,
        }
        return mla.trtllm_mla(
            self.query[:, None],
            self.key_cache.transpose(1, 2),
            qk_nope_head_dim=128,
            kv_lora_rank=512,
            qk_rope_head_dim=64,
            **arguments,
        )[:, 0]


def assert_close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual.float(), expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("window", [-1, 20])
def test_flash_attention_and_flashinfer(window):
    paged = Paged(16, 2, 64, queries=(9, 5, 1))
    expected = paged.dense(window if window > 0 else 10**6)
    assert_close(paged.flash(window_size=[window, 0]), expected)

    halves = (paged.key_cache.transpose(1, 2), paged.value_cache.transpose(1, 2))
    common = {
        "kv_cache": halves,
        "block_tables": paged.table,
        "seq_lens": paged.lengths,
        "bmm1_scale": SCALE,
        "window_left": window,
        "cum_seq_lens_q": paged.starts,
        "max_q_len": 9,
    }
    assert_close(
        flashinfer.trtllm_context(paged.query, max_kv_len=129, batch_size=3, cum_seq_lens_kv=None, **common),
        expected,
    )
    assert_close(flashinfer.trtllm_decode(paged.query, max_seq_len=129, **common), expected)

    counts = [-(-length // 16) for length in LENGTHS]
    pages = torch.cat([row[:count] for row, count in zip(paged.table, counts, strict=True)])
    settings = {
        "num_qo_heads": 4,
        "num_kv_heads": 2,
        "sm_scale": SCALE,
        "causal": True,
        "window_left": window,
    }
    wrapper = flashinfer.PagedPrefill(None, "HND")
    wrapper.plan(
        paged.starts, cumulative(counts), pages, (paged.lengths - 1) % 16 + 1, page_size=16, **settings
    )
    assert_close(wrapper.run(paged.query, halves), expected)

    keys, values = torch.cat(paged.keys), torch.cat(paged.values)
    ragged = flashinfer.RaggedPrefill(None)
    ragged.plan(paged.starts, cumulative(LENGTHS), **settings)
    assert_close(ragged.run(paged.query, keys, values), expected)
    sizes = {
        "seq_lens": paged.lengths,
        "max_q_len": 9,
        "max_kv_len": 129,
        "batch_size": 3,
        "cum_seq_lens_q": paged.starts,
        "cum_seq_lens_kv": cumulative(LENGTHS),
    }
    assert_close(
        flashinfer.trtllm_ragged(
            paged.query,
            keys,
            values,
            bmm1_scale=SCALE,
            window_left=window,
            is_causal=True,
            return_lse=False,
            **sizes,
        ),
        expected,
    )


def test_dense_mla_kernels():
    paged = Paged(64, 1, 576)
    expected, latents = paged.dense(latent=512), paged.key_cache
    assert_close(paged.trtllm_mla(), expected)
    flash = mla.flash_mla_with_kvcache(
        paged.query[:, None], latents, paged.table, paged.lengths, 512, None, softmax_scale=SCALE, causal=True
    )
    assert_close(flash[0][:, 0], expected)
    out = torch.empty(3, 128, 512)
    mla.cutlass_mla(
        out,
        torch.Tensor(),
        *paged.query.split(512, -1),
        latents[:, :, 0],
        paged.lengths,
        paged.table,
        None,
        SCALE,
        1,
    )
    assert_close(out[:, :4], expected)
    (plain, paged.query), (paged.value_cache, paged.key_cache) = (
        paged.query.split(512, -1),
        latents.split(512, -1),
    )
    assert_close(paged.flash(q_v=plain, fa_version=3), expected)


def test_sparse_mla_kernels_read_just_the_listed_slots():
    paged = Paged(64, 1, 576)
    paged.keys = [keys[::2] for keys in paged.keys]
    chosen = torch.stack(
        [torch.cat([slots[::2], torch.full((128,), -1)])[:128] for slots in paged.slots]
    ).int()
    expected = paged.dense(latent=512)
    assert_close(
        paged.trtllm_mla(block_tables=chosen[:, None], seq_lens=(chosen >= 0).sum(1), sparse_mla_top_k=128),
        expected,
    )
    query = paged.query.repeat(1, 16, 1).bfloat16()
    assert_close(
        mla.flash_mla_sparse_fwd(query, paged.key_cache.flatten(0, 1).bfloat16(), chosen[:, None], SCALE)[0][
            :, :4
        ],
        expected,
        0.05,
    )


def test_flex_attention_reads_just_the_listed_blocks():
    paged = Paged(16, 2, 64)
    owned = torch.zeros(3, 48 * 16, dtype=torch.bool)
    for row, slots in enumerate(paged.slots):
        owned[row, slots] = True
    mask = types.SimpleNamespace(
        BLOCK_SIZE=(1, 16),
        kv_num_blocks=ints([[[5, 1, 9]]]),
        kv_indices=paged.table[None, None],
        full_kv_num_blocks=None,
        full_kv_indices=None,
        mask_mod=lambda _b, _h, query, slot: owned[query, slot],
    )
    tensors = [
        t.transpose(0, 1)[None]
        for t in (paged.query, paged.key_cache.flatten(0, 1), paged.value_cache.flatten(0, 1))
    ]
    assert_close(
        flex.flex_attention(*tensors, None, mask, SCALE, enable_gqa=True)[0].transpose(0, 1), paged.dense()
    )
    mask.kv_num_blocks[0, 0, 0] = 4
    assert not torch.allclose(
        flex.flex_attention(*tensors, None, mask, SCALE, enable_gqa=True)[0].transpose(0, 1),
        paged.dense(),
        atol=1e-3,
    )


def test_gathered_context_merges_into_whole_attention():
    paged = Paged(16, 1, 64)
    gathered = torch.empty(40, 64)
    cache.gather_cache(paged.key_cache[:, :, 0], gathered, paged.table[2:], ints([0, 40]), 1, ints([30]))
    assert torch.equal(gathered, paged.keys[2][30:70, 0])
    parts = [
        flash_attention.flash_attn_varlen_func(
            paged.query[:1],
            keys,
            values,
            1,
            ints([0, 1]),
            70,
            ints([0, len(keys)]),
            softmax_scale=SCALE,
            return_softmax_lse=True,
        )
        for keys, values in zip(paged.keys[0].split(50), paged.values[0].split(50), strict=True)
    ]
    merged = torch.empty(1, 4, 64)
    cache.merge_attn_states(merged, None, *parts[0], *parts[1])
    assert_close(merged, paged.dense()[:1])


@pytest.mark.parametrize("scale_format", ["ue8m0", "mxfp8"])
def test_the_indexer_scores_and_picks_as_plain_arithmetic_does(scale_format):
    paged = Paged(64, 1, 128)
    pages, keys = torch.zeros(12, 64, 132, dtype=torch.uint8), paged.keys[2][:, 0]
    indexer.quantise_and_cache(keys, pages, paged.slots[2], 128, scale_format)
    query, weights = paged.query[:1].to(indexer.FP8), torch.rand(1, 4)
    unit = torch.full((1, 4), 0x7F7F7F7F, dtype=torch.int32) if scale_format == "mxfp8" else None
    expected = weights @ (query[0].float() @ keys.T).relu()

    decode = indexer.paged_mqa_logits(
        (query[None], None if unit is None else unit[None]),
        pages[:, :, None],
        weights,
        ints([129]),
        paged.table[2:],
        None,
        256,
    )
    values, scales = torch.empty(129, 128, dtype=indexer.FP8), torch.empty(129, 4, dtype=torch.uint8)
    indexer.gather_keys(pages, values, scales, paged.table[2:], ints([0, 129]))
    prefill = indexer.mqa_logits(
        (query, unit), (values, scales.view(torch.int32)[:, 0]), weights, ints([0]), ints([129])
    )
    assert_close(decode[:, :129], prefill)
    assert (prefill - expected).abs().max() < 0.1 * expected.max()

    picked = torch.empty(1, 16, dtype=torch.int32)
    indexer.top_k_decode(decode, 1, ints([129]), picked, 1, 256, 1, 16)
    assert set(picked[0].tolist()) == set(prefill[0].topk(16).indices.tolist())


@pytest.mark.parametrize(
    ("call", "rule"),
    [
        (lambda: Paged(16, 1, 576).trtllm_mla(), "32 or 64"),
        (lambda: (paged := Paged(32, 1, 576)).trtllm_mla(block_tables=paged.table[:, :7]), "multiple of 128"),
        (lambda: Paged(8, 2, 64).flash(), "multiple of 16"),
        (lambda: Paged(16, 2, 64).flash(max_seqlen_k=128), "max_seqlen_k is 128"),
        (lambda: (paged := Paged(16, 2, 64)).flash(block_table=paged.table[:, :8]), "table row has 8"),
        (lambda: (paged := Paged(16, 2, 64)).flash(block_table=paged.table - 100), "outside a cache"),
        (
            lambda: cache.concat_and_cache_mla(
                torch.ones(1, 2), torch.ones(1, 2), torch.ones(2, 4, 4), torch.tensor([8]), "auto"
            ),
            "outside a cache",
        ),
    ],
)
def test_the_real_kernels_rules_are_enforced(call, rule):
    with pytest.raises(KernelRuleError, match=rule):
        call()


@pytest.mark.parametrize(
    "argument", [{"softcap": 30.0}, {"k_descale": torch.full((3, 2), 0.5)}, {"new_in_a_fork": True}]
)
def test_an_argument_that_is_not_implemented_is_never_ignored(argument):
    with pytest.raises(MissingKernelError, match=next(iter(argument))):
        Paged(16, 2, 64).flash(**argument)
