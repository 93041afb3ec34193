"""Mixtures of experts: the router, and the experts themselves. None of it touches the KV cache."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pytest_kvguard.domain.errors import MissingKernelError
from pytest_kvguard.virtual_gpu import launches
from pytest_kvguard.virtual_gpu.kernels import rules
from pytest_kvguard.virtual_gpu.kernels.registry import Kernels

_PACKAGE = "vllm.model_executor.layers.fused_moe"
_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu2": lambda x: x.relu().square(),
}
_OPENAI_ALPHA, _OPENAI_LIMIT = 1.702, 7.0


def _choose(
    kernel: str,
    scores: Tensor,
    weights: Tensor,
    experts: Tensor,
    renormalise: bool,
    bias: Tensor | None,
    factor: float,
    is_padding: Tensor | None,
) -> None:
    """The bias sways the choice, and not the shares."""
    rules.require_dtype(kernel, torch.float32, topk_weights=weights, bias=bias)
    rules.require_shape(kernel, (len(scores), weights.shape[1]), topk_weights=weights, topk_indices=experts)
    chosen = (scores if bias is None else scores + bias).topk(experts.shape[1]).indices
    shares = scores.gather(1, chosen)
    weights.copy_(factor * (shares / shares.sum(1, keepdim=True) if renormalise else shares))
    experts.copy_(chosen if is_padding is None else chosen.masked_fill(is_padding[: len(chosen), None], -1))


def topk_softmax(
    weights: Tensor,
    experts: Tensor,
    _sources: Tensor,
    logits: Tensor,
    renormalise: bool,
    bias: Tensor | None = None,
    is_padding: Tensor | None = None,
) -> None:
    _choose("topk_softmax", logits.float().softmax(1), weights, experts, renormalise, bias, 1, is_padding)


def topk_sigmoid(
    weights: Tensor,
    experts: Tensor,
    _sources: Tensor,
    logits: Tensor,
    renormalise: bool,
    bias: Tensor | None = None,
    factor: float = 1.0,
    is_padding: Tensor | None = None,
) -> None:
    _choose("topk_sigmoid", logits.float().sigmoid(), weights, experts, renormalise, bias, factor, is_padding)


def _activate(name: str, x: Tensor, settings: Any) -> Tensor:
    limit = getattr(settings, "clamp_limit", None)
    if name == "swigluoai":
        gate, up = x[:, ::2].clamp(max=_OPENAI_LIMIT), x[:, 1::2].clamp(-_OPENAI_LIMIT, _OPENAI_LIMIT)
        return gate * torch.sigmoid(_OPENAI_ALPHA * gate) * (up + 1)
    gate, up = x.tensor_split(2, dim=1)
    if name == "situ":
        beta, up_beta = settings.activation_situ_beta, settings.activation_situ_linear_beta
        up = up_beta * (up / up_beta).tanh() if up_beta else up
        return torch.mul(beta * (gate / beta).tanh() * gate.sigmoid(), up)
    function = _FUNCTIONS.get(name.removesuffix("_no_mul"))
    if function is None:
        raise MissingKernelError(f"experts with the activation {name}")
    if name.endswith("_no_mul"):
        return function(x)
    return function(gate.clamp(max=limit)) * up.clamp(-limit, limit) if limit else function(gate) * up


def refuse_adapters(lora: Any) -> None:
    """One that leaves the experts alone has zeros there."""
    if lora is not None and any(each.any() for each in (*lora.w13_lora_b_stacked, *lora.w2_lora_b_stacked)):
        raise MissingKernelError("a LoRA adapter on the experts")


def _run_experts(
    owner: Any,
    output: Tensor,
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    activation: Any,
    expert_map: Tensor | None,
    apply_router_weight_on_input: bool,
    **_scratch: Any,
) -> None:
    kernel = "TritonExperts.apply"
    rules.refuse_unknown(kernel, {"quant_dtype": owner.quant_config.quant_dtype})
    rules.require_dtype(kernel, hidden_states.dtype, w1=w1, w2=w2)
    refuse_adapters(getattr(owner, "_lora_context", None))
    local = topk_ids.long()
    if expert_map is not None:
        local = torch.where(local >= 0, expert_map[local], -1)
    shares = torch.ones_like(topk_weights) if apply_router_weight_on_input else topk_weights
    total = torch.zeros(output.shape, dtype=torch.float32)
    for expert in range(len(w1)):
        tokens, ranks = (local == expert).nonzero(as_tuple=True)
        first, second = (
            None if bias is None else bias[expert].float() for bias in (owner.w1_bias, owner.w2_bias)
        )
        inner = F.linear(hidden_states[tokens].float(), w1[expert].float(), first)
        inner = _activate(activation.value, inner, getattr(owner, "activation_config", None))
        total.index_add_(0, tokens, F.linear(inner, w2[expert].float(), second) * shares[tokens, ranks, None])
    output.copy_(total)


def experts(owner: Any, **arguments: Any) -> None:
    launches.launch(_run_experts, owner, **arguments)


def router(layer: Any, x: Tensor) -> Any:
    """vLLM picks among several compiled products for this one."""
    bias = None if layer.bias is None else layer.bias.float()
    logits = F.linear(x.float(), layer.weight.float(), bias).to(layer.out_dtype or x.dtype)
    return (logits, None) if layer.return_bias else logits


def register(kernels: Kernels) -> None:
    kernels.op("_moe_C::topk_softmax", topk_softmax)
    kernels.op("_moe_C::topk_sigmoid", topk_sigmoid)
    kernels.replace(f"{_PACKAGE}.router.gate_linear:GateLinear.forward", router)
    kernels.replace(f"{_PACKAGE}.experts.triton_moe:TritonExperts.apply", experts)
