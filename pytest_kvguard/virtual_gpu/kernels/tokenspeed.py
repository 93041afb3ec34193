"""TokenSpeed's MLA kernels for Blackwell."""

from typing import Any

import torch
from torch import Tensor

from pytest_kvguard.support.patching import returns
from pytest_kvguard.virtual_gpu.kernels import context_shards, paged, rules, target
from pytest_kvguard.virtual_gpu.kernels.registry import Kernels
from pytest_kvguard.virtual_gpu.kernels.trtllm import LOG2_E, Attended

_TILE = 128


@rules.in_order(
    "query kv_cache workspace_buffer kv_lora_rank qk_rope_head_dim block_tables seq_lens max_seq_len "
    "softmax_scale output_scale out"
)
def decode(
    *,
    query: Tensor,
    kv_cache: Tensor,
    workspace_buffer: Tensor,
    kv_lora_rank: int,
    qk_rope_head_dim: int,
    block_tables: Tensor,
    seq_lens: Tensor,
    max_seq_len: int,
    softmax_scale: float,
    output_scale: float = 1.0,
    out: Tensor | None = None,
    causal_mask: bool = True,
    return_lse: bool = False,
    causal_seqs: Tensor | None = None,
    cp_world: int = 1,
    cp_rank: int = 0,
    cp_interleave_size: int = 1,
    min_split_kv: int = 1,
    **others: Any,
) -> Attended:
    kernel = "tokenspeed_mla_decode"
    target.require_generation(kernel, 10)
    rules.require_dtype(kernel, *rules.HALVES, rules.FP8, query=query)
    rules.require_dtype(kernel, query.dtype, kv_cache=kv_cache)
    rules.require_dtype(kernel, torch.int8, workspace_buffer=workspace_buffer)
    rules.require_dimensions(kernel, 4, query=query)
    rules.require_dimensions(kernel, 3, 4, kv_cache=kv_cache)
    sizes = (kv_lora_rank, qk_rope_head_dim, query.shape[-1], kv_cache.shape[-1])
    rules.require_one_of(kernel, "the latent, rotary and head sizes", sizes, [(512, 64, 576, 576)])
    page_size, (requests, each, heads, _) = kv_cache.shape[-2], query.shape
    rules.require(page_size > 1 and _TILE % page_size == 0, kernel, f"no kernel has pages of {page_size}")
    rules.require(heads <= 128, kernel, f"no kernel has {heads} heads")
    rules.require(1 <= min_split_kv <= 256, kernel, "min_split_kv must be from 1 to 256")
    rules.require(max_seq_len > 0, kernel, "max_seq_len must be above 0")  # it only sizes the splits
    rules.require_indices(kernel, block_tables=block_tables)
    rules.require_shape(kernel, (requests, block_tables.shape[-1]), block_tables=block_tables)
    rules.require_shape(kernel, [requests], seq_lens=seq_lens)
    is_whole = cp_world == 1 and causal_seqs is None
    rules.require(is_whole or query.dtype == rules.FP8, kernel, "context parallelism needs an fp8 query")
    totals = None if causal_seqs is None else causal_seqs.int()
    context_shards.require_shards(kernel, cp_world, cp_rank, requests, causal_seqs=totals)
    rules.refuse_unknown(kernel, others, {"is_var_seq": True, "window_left": -1})

    out_dtype = torch.bfloat16 if query.dtype == rules.FP8 else query.dtype
    out = rules.output(kernel, out, (*query.shape[:-1], kv_lora_rank), out_dtype)
    cache = kv_cache.squeeze(1) if kv_cache.dim() == 4 else kv_cache
    latents = paged.read_requests(kernel, cache, block_tables, seq_lens.tolist())
    tokens, rows, flat_out = query.flatten(0, 1), paged.even_rows(requests, each), out.flatten(0, 1)
    variant = paged.Variant(value_scale=output_scale)
    if totals is not None and causal_mask:
        shards = context_shards.Shards(cp_world, cp_rank, totals.tolist(), cp_interleave_size)
        contexts = paged.latent_contexts(latents, kv_lora_rank)
        log_totals = shards.attend(tokens, rows, contexts, flat_out, softmax_scale, variant)
    else:
        log_totals = paged.attend_latents(
            tokens, rows, latents, flat_out, softmax_scale, causal_mask, variant
        )
    return (out, log_totals.view(requests, each, heads) * LOG2_E) if return_lse else out


@rules.in_order(
    "query key value seq_lens cum_seq_lens max_seq_len batch_size softmax_scale is_causal return_lse "
    "cum_seq_lens_q max_seq_len_q enable_pdl out"
)
def prefill(
    *,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    seq_lens: Tensor,  # it goes by cum_seq_lens
    cum_seq_lens: Tensor,
    max_seq_len: int,
    batch_size: int,
    softmax_scale: float,
    is_causal: bool = True,
    return_lse: bool = False,
    cum_seq_lens_q: Tensor | None = None,
    max_seq_len_q: int | None = None,
    out: Tensor | None = None,
    **others: Any,
) -> Attended:
    kernel = "tokenspeed_mla_prefill"
    target.require_generation(kernel, 10)
    rules.require_dtype(kernel, *rules.HALVES, rules.FP8, query=query)
    rules.require_dtype(kernel, query.dtype, key=key, value=value)
    rules.require_grouped_heads(kernel, query.shape[1], key.shape[1])
    rules.require_contiguous(kernel, value=value, out=out)
    out = rules.output(kernel, out, (*query.shape[:2], value.shape[2]), torch.bfloat16)
    starts = cum_seq_lens if cum_seq_lens_q is None else cum_seq_lens_q
    rules.require_rows(kernel, batch_size + 1, cum_seq_lens=cum_seq_lens, cum_seq_lens_q=starts)
    rows = paged.spans_within(kernel, "cum_seq_lens_q", starts[: batch_size + 1], query=query)
    spans = paged.spans_within(kernel, "cum_seq_lens", cum_seq_lens[: batch_size + 1], key=key, value=value)
    rules.require_within(kernel, "max_seq_len_q", max_seq_len_q or max_seq_len, paged.sizes(rows))
    rules.require_within(kernel, "max_seq_len", max_seq_len, paged.sizes(spans))
    rules.refuse_unknown(kernel, others)
    contexts = [(key[span], value[span]) for span in spans]
    log_totals = paged.attend_batch(query, rows, contexts, out, softmax_scale, is_causal)
    return (out, log_totals) if return_lse else out


def register(kernels: Kernels) -> None:
    if target.generation(default=10) != 10:  # its import takes a second, and no other GPU can run it
        return
    kernels.replace("tokenspeed_mla:tokenspeed_mla_decode", decode)
    kernels.replace("tokenspeed_mla:tokenspeed_mla_prefill", prefill)
    kernels.replace("tokenspeed_mla:warmup_compile_prefill", returns())
    kernels.replace("tokenspeed_mla:get_num_sm", returns(target.PROCESSORS))
