"""The compiled kernels of state layers."""

import importlib

import torch
import torch.nn.functional as F

from pytest_kvguard.inside.conformance.lab import (
    PREFILLS,
    TOLERANCES,
    Lab,
    Outputs,
    close,
    exact,
    ints,
    starts,
    unwritten,
)

_HEADS, _SIZE, _TOKENS, _REQUESTS = 2, 128, sum(PREFILLS), len(PREFILLS)
_STATE = (_HEADS, _SIZE, _SIZE)
_FROM_BF16 = TOLERANCES[torch.bfloat16]  # a state is fp32, but is summed from bf16 products


def delta_rule(lab: Lab, every: int = 0) -> Outputs:
    """`every` is the distance between checkpoints."""
    q, k = (F.normalize(lab.normal(_TOKENS, _HEADS, _SIZE), dim=-1).bfloat16() for _ in range(2))
    counts = [length // every if every else 0 for length in PREFILLS]
    checkpoints = unwritten(sum(counts), *_STATE, dtype="float32")
    more = {"state_checkpoints": checkpoints, "checkpoint_cu_starts": starts(counts).long()} if every else {}
    out, states = lab.call(
        "flashinfer.gdn_prefill:chunk_gated_delta_rule",
        q=q,
        k=k,
        v=lab.normal(_TOKENS, _HEADS, _SIZE, dtype="bfloat16"),
        g=(lab.normal(_TOKENS, _HEADS) + 4).sigmoid(),
        beta=lab.normal(_TOKENS, _HEADS).sigmoid(),
        initial_state=lab.normal(_REQUESTS, *_STATE),
        output_final_state=True,
        cu_seqlens=starts(PREFILLS),
        checkpoint_every_n_tokens=every,
        **more,
    )
    return {
        "out": close(out),
        "states": close(states, _FROM_BF16),
        "checkpoints": close(checkpoints, _FROM_BF16),
    }


def kimi_delta_rule(lab: Lab) -> Outputs:
    importlib.import_module("vllm._flashkda_C")
    ops = torch.ops._flashkda_C
    q, k, v, gate = (lab.normal(1, _TOKENS, _HEADS, _SIZE, dtype="bfloat16") for _ in range(4))
    out, states = unwritten(*q.shape, dtype="bfloat16"), unwritten(_REQUESTS, *_STATE, dtype="float32")
    workspace = torch.empty(
        ops.get_workspace_size(_TOKENS, _HEADS, _REQUESTS), dtype=torch.uint8, device="cuda"
    )
    beta, a_log = lab.normal(1, _TOKENS, _HEADS, dtype="bfloat16"), lab.normal(_HEADS) / 4
    lab.call(
        ops.fwd,
        *(q, k, v, gate, beta, _SIZE**-0.5, out, workspace, a_log, lab.normal(_HEADS, _SIZE) - 5, -5.0),
        cu_seqlens=starts(PREFILLS),
        initial_state=lab.normal(_REQUESTS, *_STATE),
        final_state=states,
    )
    return {"out": close(out), "states": close(states, _FROM_BF16)}


def convolution(lab: Lab) -> Outputs:
    """The second row is shorter than the state, and the third has none yet."""
    channels = 3 * _HEADS * _SIZE
    states = lab.normal(6, 3, channels, dtype="bfloat16").transpose(1, 2)
    outputs = lab.call(
        "vllm.model_executor.layers.mamba.ops.gdn_prefill_conv:gdn_prefill_conv",
        lab.normal(_TOKENS, channels, dtype="bfloat16"),
        lab.normal(channels, 4, dtype="bfloat16"),
        states,
        starts(PREFILLS),
        ints([4, 1, 3]),
        ints([True, True, False], "bool"),
        *(lab.normal(_TOKENS, _HEADS, dtype="bfloat16") for _ in range(2)),
        *(lab.normal(_HEADS) for _ in range(2)),
        _HEADS,
        _SIZE,
    )
    named = zip(("q", "k", "v", "decay", "beta"), outputs, strict=True)
    return {name: close(each) for name, each in named} | {"states": exact(states)}


def gemma_norms(lab: Lab) -> Outputs:
    x, residual = (lab.normal(5, 256, dtype="bfloat16") for _ in range(2))
    weight = lab.normal(256, dtype="bfloat16")
    alone = lab.call("flashinfer.norm:gemma_rmsnorm", x, weight, 1e-6)
    lab.call("flashinfer.norm:gemma_fused_add_rmsnorm", x, residual, weight, 1e-6)
    return {"alone": close(alone), "after the sum": close(x), "sum": close(residual)}
