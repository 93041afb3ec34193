"""The compiled kernels of state layers. Those that address the pool are Triton's, and run as they are."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pytest_kvguard.virtual_gpu.kernels import paged, rules, target
from pytest_kvguard.virtual_gpu.kernels.registry import Kernels

_CHUNK = 64


def _delta_chunk(state: Tensor, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
    """The gated delta rule over a few tokens at once. Heads come first, and `state` is advanced in place."""
    faded = decay.clamp(min=1e-30).log().cumsum(-1)  # since the chunk began
    between = (faded[..., None] - faded[:, None]).tril().exp().tril()
    from_start = faded.exp()[..., None]
    # Each token's correction depends on those before it, which makes a triangular system.
    overlaps = (beta[..., None] * between * (k @ k.mT)).tril(-1)
    surprise = beta[..., None] * (v - from_start * (k @ state.mT))
    corrections = torch.linalg.solve_triangular(overlaps, surprise, upper=False, unitriangular=True)
    output: Tensor = from_start * (q @ state.mT) + (between * (q @ k.mT)) @ corrections
    state.mul_(from_start[:, -1:]).add_((corrections * between[:, -1, :, None]).mT @ k)
    return output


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
    state_checkpoints: Tensor | None = None,
    checkpoint_cu_starts: Tensor | None = None,
    checkpoint_every_n_tokens: int = 0,
    checkpoint_state_indices: Tensor | None = None,
    use_cp: Any = None,  # only chooses among kernels
    **others: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """States are (heads, values, keys), and already gathered from the pool. `g` is the decay itself."""
    kernel, every = "chunk_gated_delta_rule", checkpoint_every_n_tokens
    target.require_generation(kernel, 9, 10, 12)
    rules.require_dtype(kernel, *rules.HALVES, q=q)
    rules.require_dtype(kernel, q.dtype, k=k, v=v)
    rules.require_dtype(kernel, torch.float32, g=g, beta=beta)
    rules.require_contiguous(kernel, q=q, k=k, v=v, g=g, beta=beta, initial_state=initial_state)
    rules.require_one_of(kernel, "the head size", q.shape[-1], [128])
    rules.require_grouped_heads(kernel, v.shape[1], q.shape[1])
    rules.require_multiple(kernel, "checkpoint_every_n_tokens", every, _CHUNK)
    rows = paged.spans_within(kernel, "cu_seqlens", cu_seqlens, q=q, k=k, v=v, g=g, beta=beta)
    rules.require_shape(kernel, (len(rows), *v.shape[1:], k.shape[-1]), initial_state=initial_state)
    rules.refuse_unknown(kernel, others)
    output = rules.output(kernel, output, v.shape, v.dtype)

    q, k = (each.repeat_interleave(v.shape[1] // each.shape[1], 1) for each in (q, k))
    inputs = [each.float().transpose(0, 1) for each in (q, k, v, g, beta)]
    states = initial_state.float().clone()
    for request, row in enumerate(rows):
        for start in range(row.start, row.stop, _CHUNK):
            chunk = slice(start, min(start + _CHUNK, row.stop))
            result = _delta_chunk(states[request], *(each[:, chunk] for each in inputs))
            output[chunk] = result.transpose(0, 1) * (scale or q.shape[-1] ** -0.5)
            done = chunk.stop - row.start
            if every and done % every == 0:
                assert state_checkpoints is not None
                assert checkpoint_cu_starts is not None
                index = int(checkpoint_cu_starts[request]) + done // every - 1
                index = index if checkpoint_state_indices is None else int(checkpoint_state_indices[index])
                if index >= 0:
                    rules.require_rows(kernel, index + 1, state_checkpoints=state_checkpoints)
                    state_checkpoints[index] = states[request]
    return (output, states.to(initial_state.dtype)) if output_final_state else output


def gemma_rmsnorm(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    return F.rms_norm(x.float(), x.shape[-1:], 1 + weight.float(), eps).to(x.dtype)


def gemma_fused_add_rmsnorm(x: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6) -> None:
    total = x.float() + residual
    residual.copy_(total)
    x.copy_(gemma_rmsnorm(total, weight, eps))


def register(kernels: Kernels) -> None:
    kernels.replace("flashinfer.gdn_prefill:chunk_gated_delta_rule", chunk_gated_delta_rule)
    kernels.replace("flashinfer.norm:gemma_rmsnorm", gemma_rmsnorm)
    kernels.replace("flashinfer.norm:gemma_fused_add_rmsnorm", gemma_fused_add_rmsnorm)
