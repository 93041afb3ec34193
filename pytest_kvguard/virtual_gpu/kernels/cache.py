"""vLLM's own kernels that write the KV cache, gather from it, and merge partial attention."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pytest_kvguard.virtual_gpu.kernels import fp8, paged, rules, target
from pytest_kvguard.virtual_gpu.kernels.registry import Kernels


def _require_cache_of(kernel: str, cache_dtype: str, tokens: Tensor, **caches: Tensor) -> None:
    """These kernels take the cache's element type from the tokens and the name, and never from the cache."""
    rules.require_dtype(kernel, *rules.FLOATS, tokens=tokens)
    if cache_dtype in ("auto", "float16", "bfloat16"):
        rules.require_dtype(kernel, tokens.dtype, **caches)
    elif cache_dtype in fp8.PER_TENSOR:
        rules.require_dtype(kernel, torch.uint8, rules.FP8, torch.float8_e5m2, **caches)
    else:
        rules.refuse_quantised(kernel, cache_dtype)
    rules.require_last_contiguous(kernel, **caches)


def _write(
    kernel: str, cache: Tensor, slots: Tensor, tokens: Tensor, dtype: str, scale: Tensor | None
) -> None:
    if dtype in fp8.PER_TENSOR:
        assert scale is not None
        rules.require_dtype(kernel, torch.float32, scale=scale)
        narrow = fp8.quantise(tokens, scale.reshape(-1, 1), fp8.PER_TENSOR[dtype])
        cache, tokens = cache.view(torch.uint8), narrow.view(torch.uint8)
    paged.write_slots(kernel, cache, slots, tokens)


def reshape_and_cache_flash(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    dtype: str,
    *scales: Tensor,
) -> None:
    kernel = "reshape_and_cache_flash"
    rules.require_dtype(kernel, key.dtype, value=value)
    _require_cache_of(kernel, dtype, key, key_cache=key_cache, value_cache=value_cache)
    for scale in scales:
        rules.require_one_of(kernel, "the number of scales", scale.numel(), (1, key.shape[1]))
        rules.require_shape(kernel, scales[0].shape, v_scale=scale)
    rules.require_shape(kernel, (*key_cache.shape[:2], *key.shape[1:]), key_cache=key_cache)
    rules.require_shape(kernel, (*key_cache.shape[:2], *value.shape[1:]), value_cache=value_cache)
    rules.require_contiguous(kernel, **{"each key": key[:1], "each value": value[:1]})
    same_strides = key_cache.stride()[:2] == value_cache.stride()[:2]
    rules.require(same_strides, kernel, "key_cache and value_cache must have the same strides")
    key_scale, value_scale = scales or (None, None)
    _write(kernel, key_cache, slots, key, dtype, key_scale)
    _write(kernel, value_cache, slots, value, dtype, value_scale)


def concat_and_cache_mla(
    latent: Tensor,
    rotary: Tensor,
    cache: Tensor,
    slots: Tensor,
    dtype: str,
    scale: Tensor | None = None,
    skips_scale: bool = False,
) -> None:
    kernel = "concat_and_cache_mla"
    rules.require_dtype(kernel, latent.dtype, k_pe=rotary)
    rules.require_last_contiguous(kernel, kv_c=latent, k_pe=rotary)
    scale = torch.ones(()) if skips_scale else scale
    if dtype == fp8.DEEPSEEK:
        rules.require_dtype(kernel, *rules.HALVES, kv_c=latent)
        rules.require_one_of(
            kernel, "the sizes", (latent.shape[1], rotary.shape[1]), [(fp8.LATENT, fp8.ROTARY)]
        )
        entries = cache.view(torch.uint8)
        rules.require_shape(kernel, (*cache.shape[:2], fp8.DEEPSEEK_BYTES), kv_cache=entries)
        paged.write_slots(kernel, entries, slots, fp8.pack_latents(latent, rotary))
        return
    _require_cache_of(kernel, dtype, latent, kv_cache=cache)
    rules.require_shape(kernel, (*cache.shape[:2], latent.shape[1] + rotary.shape[1]), kv_cache=cache)
    _write(kernel, cache, slots, torch.cat([latent, rotary], dim=-1), dtype, scale)


def _gather(
    kernel: str,
    cache: Tensor,
    out: Tensor,
    table: Tensor,
    cumulative: Tensor,
    starts: Tensor | None,
    decode: Callable[[Tensor], Tensor] = lambda entries: entries,
) -> None:
    rules.require_indices(kernel, cu_seq_lens=cumulative, seq_starts=starts)
    rules.require_dtype(kernel, torch.int32, block_table=table)
    rules.require_last_contiguous(kernel, block_table=table, dst=out)
    rules.require_shape(kernel, (len(out), *decode(cache[0, :1]).shape[1:]), dst=out)
    rows = paged.spans_within(kernel, "cu_seq_lens", cumulative, dst=out)
    for index, row in enumerate(rows):
        if row.stop == row.start:
            continue
        rules.require_rows(kernel, index + 1, block_table=table)
        start = 0
        if starts is not None:
            rules.require_rows(kernel, index + 1, seq_starts=starts)
            start = int(starts[index])
        out[row] = decode(paged.read_pages(kernel, cache, table[index], start + row.stop - row.start)[start:])


def gather_cache(
    cache: Tensor,
    out: Tensor,
    table: Tensor,
    cumulative: Tensor,
    requests: int,
    starts: Tensor | None = None,
) -> None:
    kernel = "cp_gather_cache"
    rules.require_dtype(kernel, cache.dtype, dst=out)
    if target.is_newer(target.VLLM):
        rules.require_shape(kernel, (requests + 1,), cu_seq_lens=cumulative)
    rules.require_rows(kernel, requests + 1, cu_seq_lens=cumulative)
    _gather(kernel, cache, out, table, cumulative[: requests + 1], starts)


def gather_and_maybe_dequant_cache(
    cache: Tensor,
    out: Tensor,
    table: Tensor,
    cumulative: Tensor,
    token_to_request: Tensor,
    tokens: int,
    dtype: str,
    scale: Tensor,
    starts: Tensor | None = None,
) -> None:
    kernel = "gather_and_maybe_dequant_cache"
    head_sizes = (320, 576) if target.is_older(target.VLLM) else (320, 512, 576)
    rules.require_one_of(kernel, "the head size", out.shape[-1], head_sizes)
    _require_cache_of(kernel, dtype, out, src_cache=cache)
    total = int(cumulative[-1])
    rules.require(tokens >= total, kernel, f"num_tokens is {tokens}, but cu_seq_lens covers {total}")
    if not target.is_newer(target.VLLM):  # the newer kernel does not read token_to_seq
        agree = token_to_request[:tokens].tolist() == torch.repeat_interleave(cumulative.diff()).tolist()
        rules.require(agree, kernel, "token_to_seq disagrees with cu_seq_lens")
    if dtype in fp8.PER_TENSOR:
        cache = cache.view(fp8.PER_TENSOR[dtype])
        _gather(kernel, cache, out, table, cumulative, starts, lambda entries: entries.float() * scale)
    else:
        _gather(kernel, cache, out, table, cumulative, starts)


def gather_and_upconvert(
    cache: Tensor,
    out: Tensor,
    table: Tensor,
    workspace_starts: Tensor,
    requests: int,
    starts: Tensor | None = None,
    *on_host: Tensor | None,
) -> None:
    """From DeepSeek's fp8 layout. The last request runs to the end of `out`."""
    kernel = "cp_gather_and_upconvert_fp8_kv_cache"
    rules.require_dtype(kernel, torch.bfloat16, dst=out)
    rules.require_dtype(kernel, torch.int32, workspace_starts=workspace_starts)
    rules.require_rows(kernel, requests, workspace_starts=workspace_starts)
    rules.require_shape(kernel, (*cache.shape[:2], fp8.DEEPSEEK_BYTES), src_cache=cache)
    rules.refuse_unknown(kernel, {"host_cache": any(each is not None for each in on_host)})
    cumulative = torch.cat([workspace_starts[:requests], workspace_starts.new_tensor([len(out)])])
    _gather(kernel, cache, out, table, cumulative, starts, fp8.unpack_latents)


def _gather_and_upconvert_in_any_release(cache: Tensor, out: Tensor, table: Tensor, *rest: Any) -> None:
    """Older ones take the requests' lengths next, which their starts imply."""
    has_lengths = isinstance(rest[1], Tensor)
    gather_and_upconvert(cache, out, table, *(rest[1:] if has_lengths else rest))


def merge_attn_states(
    out: Tensor,
    out_lse: Tensor | None,
    prefix: Tensor,
    prefix_lse: Tensor,
    suffix: Tensor,
    suffix_lse: Tensor,
    tokens_with_context: int | None = None,
    output_scale: Tensor | None = None,
) -> None:
    kernel, (tokens, heads, size) = "merge_attn_states", out.shape
    rules.require_dtype(kernel, *rules.FLOATS, prefix_output=prefix)
    rules.require_dtype(kernel, prefix.dtype, suffix_output=suffix)
    rules.require_dtype(kernel, prefix.dtype if output_scale is None else rules.FP8, output=out)
    rules.require_dtype(
        kernel, torch.float32, output_lse=out_lse, prefix_lse=prefix_lse, suffix_lse=suffix_lse
    )
    rules.require_shape(kernel, out.shape, prefix_output=prefix, suffix_output=suffix)
    rules.require_shape(
        kernel, (heads, tokens), output_lse=out_lse, prefix_lse=prefix_lse, suffix_lse=suffix_lse
    )
    rules.require_multiple(kernel, "the head size", size, 16 // prefix.element_size())
    rules.require_within(kernel, "the output's length", tokens, [tokens_with_context or 0])
    _require_head_stride(kernel, out.stride(1), output=out)
    _require_head_stride(kernel, prefix.stride(1), prefix_output=prefix, suffix_output=suffix)
    rules.refuse_unknown(kernel, {"output_scale": output_scale})

    # FlashAttention 2 marks an empty context with +inf.
    lses = torch.stack([prefix_lse, suffix_lse]).nan_to_num(torch.nan, -torch.inf, -torch.inf)
    if tokens_with_context is not None:
        lses[0, :, tokens_with_context:] = -torch.inf
    shares = lses.softmax(0).transpose(1, 2)[..., None]
    empty = lses.isneginf().transpose(1, 2)[..., None]
    out.copy_((shares * torch.stack([prefix, suffix])).masked_fill(empty, 0).sum(0))
    if out_lse is not None:
        out_lse.copy_(lses.logsumexp(0))


def _require_head_stride(kernel: str, head_stride: int, **tensors: Tensor) -> None:
    """The kernel works out every address from this one stride."""
    for name, tensor in tensors.items():
        assumed = (tensor.shape[1] * head_stride, head_stride, 1)
        axes = zip(tensor.shape, tensor.stride(), assumed, strict=True)
        holds = all(size <= 1 or stride == expected for size, stride, expected in axes)
        rules.require(holds, kernel, f"{name} is read with the strides {assumed}, but has {tensor.stride()}")


def register(kernels: Kernels) -> None:
    kernels.op("_C_cache_ops::reshape_and_cache_flash", reshape_and_cache_flash)
    kernels.op("_C_cache_ops::concat_and_cache_mla", concat_and_cache_mla)
    kernels.op("_C_cache_ops::cp_gather_cache", gather_cache)
    kernels.op("_C_cache_ops::gather_and_maybe_dequant_cache", gather_and_maybe_dequant_cache)
    kernels.op("_C_cache_ops::cp_gather_and_upconvert_fp8_kv_cache", _gather_and_upconvert_in_any_release)
    kernels.op("_C::merge_attn_states", merge_attn_states)
