"""The compiled kernels of state layers. Nearly all that address the pool are Triton's, and stay vLLM's."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pytest_kvguard.virtual_gpu.kernels import paged, rules, target
from pytest_kvguard.virtual_gpu.kernels.registry import Kernels

_GDN_CHUNK, _HEAD_SIZE, _CONVOLUTION = 64, 128, 4


def _delta_rule(
    state: Tensor, row: slice, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, out: Tensor
) -> Iterator[int]:
    """Advances a (heads, values, keys) state in place, and says after each token how many it has taken."""
    for token in range(row.start, row.stop):
        state *= decay[token, :, None]
        surprise = v[token] - (state @ k[token, ..., None])[..., 0]
        state.baddbmm_((beta[token, :, None] * surprise)[..., None], k[token, :, None])
        out[token] = (state @ q[token, ..., None])[..., 0]
        yield token + 1 - row.start


def _unit(x: Tensor) -> Tensor:
    return x.float() * (x.float().square().sum(-1, keepdim=True) + 1e-6).rsqrt()


@rules.in_order(
    "q k v g beta scale initial_state output_final_state cu_seqlens use_qk_l2norm_in_kernel output"
)
def chunk_gated_delta_rule(
    *,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor,
    cu_seqlens: Tensor,
    scale: float | None = None,
    output_final_state: bool = False,
    output: Tensor | None = None,
    output_state: Tensor | None = None,
    state_indices: Tensor | None = None,
    output_state_indices: Tensor | None = None,
    state_checkpoints: Tensor | None = None,
    checkpoint_cu_starts: Tensor | None = None,
    checkpoint_every_n_tokens: int = 0,
    checkpoint_state_indices: Tensor | None = None,
    use_cp: Any = None,  # these two only choose among kernels
    backend: str = "auto",
    **others: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """States are (heads, values, keys): one for each request, or a pool. `g` is the decay itself."""
    kernel, every = "chunk_gated_delta_rule", checkpoint_every_n_tokens
    target.require_generation(kernel, 9, 10, 12)
    rules.require_dtype(kernel, *rules.HALVES, q=q)
    rules.require_dtype(kernel, q.dtype, k=k, v=v)
    rules.require_dtype(kernel, torch.float32, g=g, beta=beta)
    rules.require_contiguous(kernel, q=q, k=k, v=v, g=g, beta=beta)
    rules.require_one_of(kernel, "the head size", q.shape[-1], [_HEAD_SIZE])
    rules.require_grouped_heads(kernel, v.shape[1], q.shape[1])
    rules.require_multiple(kernel, "checkpoint_every_n_tokens", every, _GDN_CHUNK)
    rows = paged.spans_within(kernel, "cu_seqlens", cu_seqlens, q=q, k=k, v=v, g=g, beta=beta)
    if state_indices is None:
        rules.require_contiguous(kernel, initial_state=initial_state)
        rules.refuse_unknown(kernel, {"output_state": output_state})
        rules.require(output_state_indices is None, kernel, "output_state_indices needs state_indices")
    else:
        has_pool = output_state is not None and output_final_state
        rules.require(has_pool, kernel, "state_indices needs output_state and output_final_state")
        rules.require(output_state_indices is None or use_cp is not True, kernel, "use_cp writes in place")
        initial_state = _from_pool(kernel, initial_state, state_indices, output_state_indices)
    rules.require_shape(kernel, (len(rows), *v.shape[1:], k.shape[-1]), initial_state=initial_state)
    rules.refuse_unknown(kernel, others)
    output = rules.output(kernel, output, v.shape, v.dtype)

    q, k = (each.repeat_interleave(v.shape[1] // each.shape[1], 1) for each in (q, k))
    inputs = (q.float() * (scale or _HEAD_SIZE**-0.5), k.float(), v.float(), g[..., None], beta)
    states = initial_state.float().clone()
    for request, row in enumerate(rows):
        for done in _delta_rule(states[request], row, *inputs, output):
            if every and done % every == 0:
                assert state_checkpoints is not None
                assert checkpoint_cu_starts is not None
                index = int(checkpoint_cu_starts[request]) + done // every - 1
                index = index if checkpoint_state_indices is None else int(checkpoint_state_indices[index])
                if index >= 0:
                    rules.require_rows(kernel, index + 1, state_checkpoints=state_checkpoints)
                    state_checkpoints[index] = states[request]
    if state_indices is not None and output_state is not None:
        targets = state_indices if output_state_indices is None else output_state_indices
        for state, row, index in zip(states, rows, targets.tolist(), strict=True):
            if index >= 0 and row.stop > row.start:
                rules.require_rows(kernel, index + 1, output_state=output_state)
                output_state[index] = state
        return output, output_state
    return (output, states.to(initial_state.dtype)) if output_final_state else output


def _from_pool(kernel: str, pool: Tensor, reads: Tensor, writes: Tensor | None) -> Tensor:
    """Where the two lists are apart, -1 reads zeros and writes nothing."""
    rules.require_contiguous(kernel, state_indices=reads, output_state_indices=writes)
    rules.require_shape(kernel, reads.shape, output_state_indices=writes)
    least = 0 if writes is None else -1
    is_inside = all(least <= index < len(pool) for index in reads.tolist())
    rules.require(is_inside, kernel, f"a state index lies outside a pool of {len(pool)}")
    states = pool[reads.clamp(min=0).long()]
    states[reads < 0] = 0
    return states


def flash_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float,
    out: Tensor,
    _workspace: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    lower_bound: float,
    cu_seqlens: Tensor,
    initial_state: Tensor,
    final_state: Tensor,
    checkpoint_state: Tensor | None = None,
    checkpoint_offsets: Tensor | None = None,
) -> None:
    """Kimi's delta rule, with a decay for each key channel. It is given raw inputs, in a batch of one."""
    kernel = "FlashKDA"
    target.require_generation(kernel, 9, 10, 12)
    rules.require_dtype(kernel, torch.bfloat16, q=q, k=k, v=v, g=g, beta=beta, out=out)
    rules.require_shape(kernel, (1, *q.shape[1:3], _HEAD_SIZE), q=q, k=k, v=v, g=g, out=out)
    rules.require_contiguous(kernel, g=g, out=out, initial_state=initial_state)
    rules.require_contiguous(kernel, **{"a token's q": q[0, :1], "its k": k[0, :1], "its v": v[0, :1]})
    rows = paged.spans_within(kernel, "cu_seqlens", cu_seqlens, q=q[0])
    shape = (len(rows), q.shape[2], _HEAD_SIZE, _HEAD_SIZE)
    rules.require_shape(kernel, shape, initial_state=initial_state, final_state=final_state)
    decay = (lower_bound * (a_log.view(-1, 1).exp() * (g[0].float() + dt_bias)).sigmoid()).exp()
    inputs = (_unit(q[0]) * scale, _unit(k[0]), v[0].float(), decay, beta[0].float().sigmoid())
    offsets = [0] * len(rows) if checkpoint_offsets is None else checkpoint_offsets.tolist()
    states = initial_state.float().clone()
    for request, row in enumerate(rows):
        for done in _delta_rule(states[request], row, *inputs, out[0]):
            if checkpoint_state is not None and done == offsets[request]:
                checkpoint_state[request] = states[request]
    final_state.copy_(states)


def gdn_prefill_conv(
    x: Tensor,
    weight: Tensor,
    states: Tensor,
    cumulative: Tensor,
    blocks: Tensor,
    has_state: Tensor,
    a: Tensor,
    b: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    key_heads: int,
    head_size: int,
    gives_decay: bool,
    beta_scale: float,
    null_block: int,
) -> None:
    """A prefill's convolution, and from it the delta rule's inputs. A null block's row is left unwritten."""
    kernel, kept = "gdn_prefill_conv", _CONVOLUTION - 1
    rules.require_dtype(kernel, torch.bfloat16, x=x, weight=weight, conv_states=states)
    rules.require_dtype(kernel, torch.float32, A_log=a_log)
    rules.require_dtype(kernel, torch.int32, query_start_loc=cumulative, cache_indices=blocks)
    rules.require_one_of(kernel, "the head size", head_size, [_HEAD_SIZE])
    rules.require_shape(kernel, (x.shape[1], _CONVOLUTION), weight=weight)
    rows = paged.spans_within(kernel, "query_start_loc", cumulative, x=x)
    rules.require_rows(kernel, len(rows), cache_indices=blocks, has_initial_state=has_state)
    for row, block, has in zip(rows, blocks.tolist(), has_state.tolist(), strict=False):
        if block == null_block or row.stop == row.start:
            continue
        rules.require(0 <= block < len(states), kernel, f"block {block} is outside a cache of {len(states)}")
        earlier = states[block, :, :kept]
        tokens = torch.cat([earlier if has else torch.zeros_like(earlier), x[row].T], dim=1)
        earlier.copy_(tokens[:, -kept:])
        mixed = F.silu((tokens.float().unfold(1, _CONVOLUTION, 1) * weight[:, None]).sum(-1))
        heads = mixed.T.unflatten(1, (-1, head_size)).tensor_split([key_heads, 2 * key_heads], dim=1)
        q[row], k[row], v[row] = _unit(heads[0]), _unit(heads[1]), heads[2]
        log_decay = -a_log.exp() * F.softplus(a[row].float() + dt_bias)
        g[row] = log_decay.exp() if gives_decay else log_decay
        beta[row] = beta_scale * b[row].float().sigmoid()


def gemma_rmsnorm(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    return F.rms_norm(x.float(), x.shape[-1:], 1 + weight.float(), eps).to(x.dtype)


def gemma_fused_add_rmsnorm(x: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6) -> None:
    total = x.float() + residual
    residual.copy_(total)
    x.copy_(gemma_rmsnorm(total, weight, eps))


def register(kernels: Kernels) -> None:
    kernels.op("_C::gdn_prefill_conv", gdn_prefill_conv)
    kernels.op("_flashkda_C::fwd", flash_kda)
    kernels.replace("flashinfer.gdn_prefill:chunk_gated_delta_rule", chunk_gated_delta_rule)
    kernels.replace("flashinfer.norm:gemma_rmsnorm", gemma_rmsnorm)
    kernels.replace("flashinfer.norm:gemma_fused_add_rmsnorm", gemma_fused_add_rmsnorm)
