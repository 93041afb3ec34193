"""A healthy call of each reference kernel, on a shuffled paged cache, for tests to run or to spoil."""

import functools
import itertools
import types
from dataclasses import dataclass, field
from unittest import mock

import torch
from torch.nn.functional import scaled_dot_product_attention

from pytest_kvguard.virtual_gpu.kernels import (
    cache,
    deep_gemm,
    flash_attention,
    flashinfer,
    flashmla,
    flex,
    index_cache,
    indexer,
    mla,
    model_ops,
    releases,
    trtllm,
)

torch.set_num_threads(1)  # on tensors this small, more threads only wait for each other

FP32, FP16, BF16, FP8 = torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn
WORKSPACE = torch.zeros(16, dtype=torch.uint8)
LENGTHS = [70, 5, 129]
SCALE = 0.07


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def cumulative(counts):
    return ints([0, *itertools.accumulate(counts)])


def on(gpu, function, *args, release="newer", **kwargs):
    with (
        mock.patch.object(torch.cuda, "get_device_capability", return_value=(gpu, 0)),
        mock.patch.object(releases, "era", return_value=release),
    ):
        return function(*args, **kwargs)


@dataclass
class Call:
    """Calling it with `name=function` passes that argument through the function; other values replace it."""

    function: object
    gpu: int
    arguments: dict
    expected: torch.Tensor = None
    result: object = field(default=lambda returned: returned)

    def __call__(self, gpu=None, release="newer", **changes):
        arguments = dict(self.arguments)
        for name, change in changes.items():
            arguments[name] = change(arguments[name]) if callable(change) else change
        return self.result(on(gpu or self.gpu, self.function, release=release, **arguments))


class Paged:
    def __init__(self, page=16, heads=4, kv_heads=2, size=64, queries=(1, 1, 1), dtype=BF16, window=-1):
        torch.manual_seed(0)
        self.page, self.queries, self.window = page, queries, window
        width = -(-256 // page)
        self.lengths, self.starts = ints(LENGTHS), cumulative(queries)
        self.table = torch.randperm(3 * width).view(3, width).int()
        self.keys, self.values = ([torch.randn(n, kv_heads, size).to(dtype) for n in LENGTHS] for _ in "kv")
        self.key_cache, self.value_cache = torch.randn(2, 3 * width, page, kv_heads, size).to(dtype)
        self.slots = [
            row[torch.arange(length) // page].long() * page + torch.arange(length) % page
            for row, length in zip(self.table, LENGTHS, strict=True)
        ]
        self.key_cache.flatten(0, 1)[torch.cat(self.slots)] = torch.cat(self.keys)
        self.value_cache.flatten(0, 1)[torch.cat(self.slots)] = torch.cat(self.values)
        self.query = torch.randn(sum(queries), heads, size).to(dtype)
        self.halves = (self.key_cache.transpose(1, 2), self.value_cache.transpose(1, 2))

    def dense(self, latent=None, causal=True):
        outputs = []
        for query, keys, values in zip(self.query.split(self.queries), self.keys, self.values, strict=True):
            back = torch.arange(len(keys))[-len(query) :, None] - torch.arange(len(keys))
            visible = (back >= 0) & (back <= (self.window if self.window >= 0 else 10**6))
            tensors = (query, keys, keys[..., :latent] if latent else values)
            outputs.append(
                scaled_dot_product_attention(
                    *(tensor.float().transpose(0, 1) for tensor in tensors),
                    visible if causal else None,
                    scale=SCALE,
                    enable_gqa=True,
                )
            )
        return torch.cat(outputs, dim=1).transpose(0, 1)

    def every_other_slot(self, top_k):
        self.keys = [keys[::2][:top_k] for keys in self.keys]
        rows = [torch.cat([slots[::2], torch.full((top_k,), -1)])[:top_k] for slots in self.slots]
        return torch.stack(rows).int()


def latents(page=64, heads=16, **options):
    return Paged(page, heads, 1, 576, **options)


def flash(version=2, queries=(9, 5, 1), **options):
    paged = Paged(queries=queries, **options)
    arguments = {
        "q": paged.query,
        "k": paged.key_cache,
        "v": paged.value_cache,
        "max_seqlen_q": max(queries),
        "cu_seqlens_q": paged.starts,
        "max_seqlen_k": 129,
        "seqused_k": paged.lengths,
        "block_table": paged.table,
        "softmax_scale": SCALE,
        "causal": True,
        "window_size": [paged.window, 0] if paged.window >= 0 else None,
        "out": torch.empty_like(paged.query),
        "fa_version": version,
    }
    return Call(flash_attention.flash_attn_varlen_func, 10 if version == 4 else 9, arguments, paged.dense())


flash3, flash4 = functools.partial(flash, 3), functools.partial(flash, 4)


def flash_ragged(**options):
    paged, call = Paged(queries=(9, 5, 1), **options), flash(**options)
    ragged = {"k": torch.cat(paged.keys), "v": torch.cat(paged.values), "cu_seqlens_k": cumulative(LENGTHS)}
    call.arguments.update(ragged, seqused_k=None, block_table=None)
    return call


def flash_absorbed(version=3):
    paged, call = latents(), flash(version, queries=(1, 1, 1), page=64)
    (q_v, q), (v, k) = paged.query.split(512, -1), paged.key_cache.split(512, -1)
    call.arguments.update(q=q, k=k, v=v, q_v=q_v, block_table=paged.table, out=None)
    call.expected = paged.dense(latent=512)
    return call


def flash_sparse(top_k=128):
    paged, call = latents(), flash_absorbed(4)
    chosen, rows = paged.every_other_slot(top_k), 12 * 64
    call.arguments.update(
        {name: call.arguments[name].flatten(0, 1) for name in "kv"},
        cu_seqlens_k=ints([0] * 4),
        seqused_k=ints([rows] * 3),
        max_seqlen_k=rows,
        block_table=None,
        causal=False,
        gather_kv_indices=chosen,
        gather_kv_valid_length=(chosen >= 0).sum(1).int(),
    )
    call.expected = paged.dense(latent=512)
    return call


def trtllm_arguments(paged):
    return {
        "query": paged.query,
        "kv_cache": paged.halves,
        "block_tables": paged.table,
        "seq_lens": paged.lengths,
        "bmm1_scale": SCALE,
        "window_left": paged.window,
        "out": torch.empty_like(paged.query),
    }


def context(**options):
    paged = Paged(queries=(9, 5, 1), **options)
    sizes = {"max_q_len": 9, "max_kv_len": 129, "batch_size": 3}
    totals = {"cum_seq_lens_q": paged.starts, "cum_seq_lens_kv": cumulative(LENGTHS)}
    return Call(trtllm.trtllm_context, 10, {**trtllm_arguments(paged), **sizes, **totals}, paged.dense())


def decode(each=1, **options):
    paged = Paged(queries=(each,) * 3, **options)
    arguments = {**trtllm_arguments(paged), "max_seq_len": 129, "q_len_per_req": each}
    return Call(trtllm.trtllm_decode, 10, arguments, paged.dense())


def uneven_decode(**options):
    paged = Paged(queries=(3, 1, 2), **options)
    rows = {"q_len_per_req": None, "max_q_len": 3, "cum_seq_lens_q": paged.starts}
    return Call(
        trtllm.trtllm_decode, 10, {**trtllm_arguments(paged), "max_seq_len": 129, **rows}, paged.dense()
    )


def xqa(each=1, **options):
    call = decode(each, **options)
    mask = ints([[[(2 << token) - 1] for token in range(each)]] * 3)
    arguments = {**call.arguments, "kv_layout": "HND", "mask": mask if each > 1 else None}
    return Call(trtllm.xqa_decode, 9, arguments, call.expected)


def ragged(size=128, **options):
    paged = Paged(queries=(9, 5, 1), size=size, **options)
    arguments = {
        "query": paged.query,
        "key": torch.cat(paged.keys),
        "value": torch.cat(paged.values),
        "seq_lens": paged.lengths,
        "max_q_len": 9,
        "max_kv_len": 129,
        "bmm1_scale": SCALE,
        "batch_size": 3,
        "window_left": paged.window,
        "cum_seq_lens_q": paged.starts,
        "cum_seq_lens_kv": cumulative(LENGTHS),
        "is_causal": True,
        "return_lse": False,
    }
    return Call(trtllm.trtllm_ragged, 10, arguments, paged.dense())


def _planned(wrapper, paged, plan, run, layout):
    def plan_and_run(**arguments):
        running = {name: arguments.pop(name) for name in [*run, "out"]}
        instance = wrapper(WORKSPACE, layout)
        instance.plan(**arguments)
        return instance.run(**running)

    settings = {
        "num_qo_heads": 4,
        "num_kv_heads": 2,
        "sm_scale": SCALE,
        "window_left": paged.window,
        "q_data_type": paged.query.dtype,
        "out": torch.empty_like(paged.query),
    }
    return Call(plan_and_run, 9, {**settings, **plan, **run}, paged.dense())


def page_lists(paged):
    counts = [-(-length // paged.page) for length in LENGTHS]
    pages = torch.cat([row[:count] for row, count in zip(paged.table, counts, strict=True)])
    return cumulative(counts), pages, (paged.lengths - 1) % paged.page + 1


def planned_prefill(size=64, wrapper=flashinfer.PagedPrefill, **options):
    paged = Paged(queries=(9, 5, 1), size=size, **options)
    plan = dict(
        zip(("paged_kv_indptr", "paged_kv_indices", "paged_kv_last_page_len"), page_lists(paged), strict=True)
    )
    plan.update(qo_indptr=paged.starts, head_dim_qk=size, page_size=16, causal=True)
    return _planned(wrapper, paged, plan, {"q": paged.query, "paged_kv_cache": paged.halves}, "HND")


def planned_decode(**options):
    paged = Paged(**options)
    plan = dict(zip(("indptr", "indices", "last_page_len"), page_lists(paged), strict=True))
    plan.update(head_dim=64, page_size=16, seq_lens=paged.lengths)
    whole = torch.stack([paged.key_cache, paged.value_cache], dim=1)
    return _planned(flashinfer.PagedDecode, paged, plan, {"q": paged.query, "paged_kv_cache": whole}, "NHD")


def planned_ragged(**options):
    paged = Paged(queries=(9, 5, 1), **options)
    plan = {"qo_indptr": paged.starts, "kv_indptr": cumulative(LENGTHS), "head_dim_qk": 64, "causal": True}
    run = {"q": paged.query, "k": torch.cat(paged.keys), "v": torch.cat(paged.values)}
    return _planned(flashinfer.RaggedPrefill, paged, plan, run, "NHD")


def trtllm_mla(page=32, uneven=False, top_k=0, **options):
    paged = latents(page, queries=(3, 1, 2) if uneven else (1, 1, 1), **options)
    arguments = {
        "query": paged.query if uneven else paged.query[:, None],
        "kv_cache": paged.halves[0],
        "qk_nope_head_dim": 128,
        "kv_lora_rank": 512,
        "qk_rope_head_dim": 64,
        "block_tables": paged.table,
        "seq_lens": paged.lengths,
        "max_seq_len": 129,
        "bmm1_scale": SCALE,
    }
    if uneven:
        arguments.update(cum_seq_lens_q=paged.starts, max_q_len=3)
    if top_k:
        chosen = paged.every_other_slot(top_k)
        arguments.update(
            block_tables=chosen[:, None], seq_lens=(chosen >= 0).sum(1).int(), sparse_mla_top_k=top_k
        )
    return Call(mla.trtllm_mla, 10, arguments, paged.dense(latent=512), lambda out: out.flatten(0, -3))


uneven_mla = functools.partial(trtllm_mla, uneven=True)
sparse_mla = functools.partial(trtllm_mla, top_k=128)


def cutlass(page=32, **options):
    paged = latents(page, **options)
    out = torch.empty(3, 128, 512, dtype=paged.query.dtype)
    heads = paged.query.shape[1]
    with_room = torch.cat([paged.query, torch.full((3, 128, 576), torch.nan).to(paged.query.dtype)], dim=1)
    arguments = {
        "out": out,
        "lse": torch.Tensor(),
        **dict(zip(("q_nope", "q_pe"), with_room[:, :heads].split(512, -1), strict=True)),
        "cache": paged.key_cache[:, :, 0],
        "seq_lens": paged.lengths,
        "table": paged.table,
        "_workspace": None,
        "scale": SCALE,
        "_splits": 1,
    }
    return Call(mla.cutlass_mla, 10, arguments, paged.dense(latent=512), lambda _: out[:, :16])


def empty_holder():
    """What FlashMLA's get_mla_metadata gives."""
    return types.SimpleNamespace(
        have_initialized=False, config=None, tile_scheduler_metadata=None, num_splits=None
    )


def flashmla_dense(each=1, causal=True, **options):
    paged = latents(queries=(each,) * 3, **options)
    arguments = {
        "q": paged.query.unflatten(0, (3, each)),
        "k_cache": paged.key_cache,
        "block_table": paged.table,
        "cache_seqlens": paged.lengths,
        "head_dim_v": 512,
        "tile_scheduler_metadata": empty_holder(),
        "softmax_scale": SCALE,
        "causal": causal,
    }
    expected = paged.dense(latent=512, causal=causal)
    return Call(flashmla.flash_mla_with_kvcache, 9, arguments, expected, lambda both: both[0].flatten(0, 1))


def flashmla_sparse(heads=64, top_k=128, **options):
    paged = latents(heads=heads, **options)
    indices = paged.every_other_slot(top_k)[:, None]
    arguments = {"q": paged.query, "kv": paged.key_cache.flatten(0, 1), "indices": indices, "sm_scale": SCALE}
    return Call(flashmla.flash_mla_sparse_fwd, 9, arguments, paged.dense(latent=512), lambda found: found[0])


def attend(query, keys, values, mask):
    """torch's own attention, for one request."""
    heads_first = [tensor.float().transpose(0, 1) for tensor in (query, keys, values)]
    attention = torch.nn.functional.scaled_dot_product_attention
    return attention(*heads_first, attn_mask=mask, scale=SCALE, enable_gqa=True).transpose(0, 1)


def flex_attention(counts=(5, 1, 9), mask_lengths=(3, 768), **options):
    paged = Paged(**options)
    owned = torch.zeros(3, 768, dtype=torch.bool)
    for row, slots in enumerate(paged.slots):
        owned[row, slots] = True
    mask = types.SimpleNamespace(
        BLOCK_SIZE=(1, 16),
        seq_lengths=mask_lengths,
        kv_num_blocks=ints([[counts]]),
        kv_indices=paged.table[None, None],
        full_kv_num_blocks=None,
        full_kv_indices=None,
        mask_mod=lambda _b, _h, query, slot: owned[query, slot],
    )
    tensors = {
        "query": paged.query,
        "key": paged.key_cache.flatten(0, 1),
        "value": paged.value_cache.flatten(0, 1),
    }
    arguments = {name: tensor.transpose(0, 1)[None] for name, tensor in tensors.items()}
    arguments.update(block_mask=mask, scale=SCALE, enable_gqa=True, kernel_options={"BLOCK_N": 16})
    return Call(flex.flex_attention, 9, arguments, paged.dense(), lambda out: out[0].transpose(0, 1))


def write():
    paged = Paged()
    caches, slots = torch.zeros(2, 48, 16, 2, 64, dtype=BF16), torch.cat(paged.slots)
    arguments = {
        "key": torch.cat(paged.keys),
        "value": torch.cat(paged.values),
        "key_cache": caches[0],
        "value_cache": caches[1],
        "slots": slots,
        "dtype": "auto",
    }
    expected = torch.stack([arguments["key"], arguments["value"]])
    return Call(
        cache.reshape_and_cache_flash, 9, arguments, expected, lambda _: caches.flatten(1, 2)[:, slots]
    )


def write_latents():
    paged = latents()
    pages, keys, slots = torch.zeros(12, 64, 576, dtype=BF16), paged.keys[2][:, 0], paged.slots[2]
    arguments = {
        "latent": keys[:, :512],
        "rotary": keys[:, 512:],
        "cache": pages,
        "slots": slots,
        "dtype": "auto",
    }
    return Call(cache.concat_and_cache_mla, 9, arguments, keys, lambda _: pages.flatten(0, 1)[slots])


def gather(size=576):
    paged, out = Paged(kv_heads=1, size=size), torch.empty(45, size, dtype=BF16)
    arguments = {
        "cache": paged.key_cache[:, :, 0],
        "out": out,
        "table": paged.table[1:],
        "cumulative": ints([0, 5, 45]),
        "starts": ints([0, 30]),
        "requests": 2,
    }
    expected = torch.cat([paged.keys[1], paged.keys[2][30:70]])[:, 0]
    return Call(cache.gather_cache, 9, arguments, expected, lambda _: out)


def gather_dequant(size=576):
    call = gather(size)
    del call.arguments["requests"]
    call.arguments.update(token_to_request=ints([0] * 5 + [1] * 40), tokens=45, dtype="auto", scale=None)
    call.function = cache.gather_and_maybe_dequant_cache
    return call


def merge():
    paged, out = Paged(), torch.empty(1, 4, 64, dtype=BF16)
    arguments = {"out": out, "out_lse": None}
    for name, part in (("prefix", slice(50)), ("suffix", slice(50, 70))):
        keys, values = paged.keys[0][part], paged.values[0][part]
        arguments[name], arguments[f"{name}_lse"] = flash_attention.flash_attn_varlen_func(
            *(paged.query[:1], keys, values, 1, ints([0, 1]), 70, ints([0, len(keys)])),
            softmax_scale=SCALE,
            return_softmax_lse=True,
        )
    return Call(cache.merge_attn_states, 9, arguments, paged.dense()[:1], lambda _: out)


class Index:
    """The indexer's cache for the longest request, in the format of one generation of GPU."""

    def __init__(self, gpu=9, page=64, heads=32, each=1, packed=None):
        self.paged = paged = Paged(page, heads, 1, 128, queries=(each,) * 3)
        packed = gpu == 10 if packed is None else packed
        self.pages = torch.zeros(len(paged.key_cache), page, 132, dtype=torch.uint8)
        self.keys, self.format = paged.keys[2][:, 0], "mxfp8" if packed else "ue8m0"
        index_cache.quantise_and_cache(self.keys, self.pages, paged.slots[2], 128, self.format)
        self.query, self.weights = paged.query[:each].to(FP8), torch.rand(each, heads) / heads
        self.scales = torch.full((each, heads), 0x7F7F7F7F, dtype=torch.int32) if packed else None
        values, scales = index_cache.quantise(self.keys)
        self.rounded = values.float() * scales
        self.scores = (self.weights[:, None] @ (self.query.float() @ self.rounded.T).relu())[:, 0]


def index_write():
    index = Index()
    arguments = {
        "keys": index.keys,
        "cache": torch.zeros_like(index.pages),
        "slots": index.paged.slots[2],
        "group_size": 128,
        "scale_format": "ue8m0",
    }
    return Call(index_cache.quantise_and_cache, 9, arguments)


def index_gather(**options):
    index = Index(**options)
    keys, scales = torch.empty(129, 128, dtype=FP8), torch.empty(129, 4, dtype=torch.uint8)
    arguments = {
        "cache": index.pages,
        "keys": keys,
        "scales": scales,
        "table": index.paged.table[2:],
        "cumulative": ints([0, 129]),
    }

    def dequantised(_):
        return index_cache.dequantise(keys, scales, packed=index.scales is not None)

    return Call(index_cache.gather_keys, 9, arguments, index.rounded, dequantised)


def logits(gpu=9, **options):
    index, gathering = Index(gpu, **options), index_gather(gpu=gpu, **options)
    gathering()
    scales = gathering.arguments["scales"].view(FP32 if index.scales is None else torch.int32)[:, 0]
    arguments = {
        "q": (index.query, index.scales),
        "kv": (gathering.arguments["keys"], scales),
        "weights": index.weights,
        "starts": ints([9]),
        "ends": ints([129]),
        "max_seqlen_k": 120,
    }
    return Call(deep_gemm.mqa_logits, gpu, arguments, index.scores[:, 9:])


def paged_logits(gpu=9, each=1, **options):
    index = Index(gpu, each=each, **options)

    def schedule_and_score(schedule, **arguments):
        if schedule is None:
            tasks = 66 if (gpu, each) == (9, 4) else 132
            sizes = (arguments["context_lens"], arguments["cache"].shape[1], tasks)
            schedule = deep_gemm.paged_schedule(*sizes, indices=arguments["indices"])
        return deep_gemm.paged_mqa_logits(schedule=schedule, **arguments)

    arguments = {
        "q": (index.query[None], None if index.scales is None else index.scales[None]),
        "cache": index.pages[:, :, None],
        "weights": index.weights,
        "context_lens": ints([[129] * each]),
        "table": index.paged.table[2:],
        "schedule": None,
        "max_model_len": 256,
        "indices": None if index.scales is None else ints([0]),
    }
    return Call(schedule_and_score, gpu, arguments, index.scores, lambda out: out[:, :129])


def _top_k(function, expected, **arguments):
    scores = torch.tensor([[1.0, 9, 3, 8, 2, 7], [5, 4, 6, 0, 9, 9]])
    out = torch.zeros(2, 3, dtype=torch.int32)
    arguments.update(logits=scores, out=out, rows=2, stride0=6, stride1=1, count=3)
    return Call(function, 9, arguments, ints(expected), lambda _: out)


def top_k_prefill():
    return _top_k(indexer.top_k_prefill, [[0, 2, 4], [0, 1, -1]], starts=ints([1, 0]), ends=ints([6, 2]))


def top_k_decode():
    return _top_k(indexer.top_k_decode, [[1, 2, 3], [0, 2, 4]], each=2, lengths=ints([5]))


def deep_select():
    arguments = {"input": top_k_decode().arguments["logits"], "topk": 3, "end": ints([6, 2])}
    return Call(indexer.deep_select_topk, 10, arguments, ints([[1, 3, 5], [0, 1, -1]]))


def concat_query():
    query, out = latents().query, torch.zeros(3, 64, 576, dtype=BF16)
    arguments = {"latent": query[..., :512], "rotary": query[..., 512:], "out": out}
    return Call(model_ops.concat_mla_q, 9, arguments, query, lambda _: out[:, :16])


def concat_keys():
    plain, rotary, out = (
        torch.randn(2, 128, 128).half(),
        torch.randn(2, 1, 64).half(),
        torch.empty(2, 128, 192).half(),
    )
    expected = torch.cat([plain, rotary.repeat(1, 128, 1)], dim=-1)
    return Call(
        model_ops.concat_mla_k, 9, {"k": out, "k_nope": plain, "k_rope": rotary}, expected, lambda _: out
    )


def embedding():
    weight, out = torch.randn(4, 8), torch.empty(3, 8)
    arguments = {"out": out, "tokens": ints([5, 1, 7]), "weight": weight, "start": 4, "end": 8}
    arguments.update(_padding=0, added_start=8, added_end=8)
    expected = torch.stack([weight[1], torch.zeros(8), weight[3]])
    return Call(model_ops.vocab_parallel_embedding, 9, arguments, expected, lambda _: out)


def group_quant():
    values = torch.tensor([[1.0, -2.0, 64.0, 16.0]])

    def restored(both):
        return both[0].float() * both[1].repeat_interleave(2, -1)

    return Call(model_ops.per_token_group_quant_fp8, 9, {"x": values, "group_size": 2}, values, restored)


def assert_right(call, **changes):
    """Right to within the rounding of the output. A merge rounds its parts too."""
    found = call(**changes)
    tolerance = {BF16: 4e-3, FP16: 5e-4}.get(found.dtype, 1e-4)
    torch.testing.assert_close(found.float(), call.expected.float(), atol=tolerance, rtol=tolerance)


PREFILLS = (9, 5, 1)
