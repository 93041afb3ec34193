"""Mixtures of experts: the router's product, its choice, and the experts."""

import contextlib
import importlib
from collections.abc import Iterator
from unittest import mock

import torch

from pytest_kvguard.inside.conformance.lab import Lab, Outputs, close, exact, ints, unwritten

_PACKAGE = "vllm.model_executor.layers.fused_moe"
_TOKENS, _EXPERTS, _CHOSEN, _WIDTH, _INNER = 5, 8, 2, 256, 128


@contextlib.contextmanager
def _in_an_engine() -> Iterator[None]:
    from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config
    from vllm.distributed import parallel_state

    alone = mock.Mock(rank_in_group=0, world_size=1)
    config = VllmConfig(device_config=DeviceConfig("cuda"))
    with set_current_vllm_config(config), mock.patch.object(parallel_state, "_TP", alone):
        yield


def choose(lab: Lab, kernel: str, renormalises: bool, has_bias: bool = False) -> Outputs:
    weights = unwritten(_TOKENS, _CHOSEN, dtype="float32")
    chosen, sources = (ints([[-1] * _CHOSEN] * _TOKENS) for _ in range(2))
    logits, bias = lab.normal(_TOKENS, _EXPERTS), lab.normal(_EXPERTS) / 4 if has_bias else None
    lab.call(f"vllm._custom_ops:{kernel}", weights, chosen, sources, logits, renormalises, bias)
    return {"weights": close(weights), "experts": exact(chosen)}


def router(lab: Lab) -> Outputs:
    gate = importlib.import_module(f"{_PACKAGE}.router.gate_linear").GateLinear
    with _in_an_engine():
        layer = gate(_WIDTH, _EXPERTS, out_dtype=torch.float32, params_dtype=torch.bfloat16).to("cuda")
        layer.weight.copy_(lab.normal(_EXPERTS, _WIDTH))
        logits, _ = lab.call(layer.forward, lab.normal(_TOKENS, _WIDTH, dtype="bfloat16"))
    return {"logits": close(logits)}


def experts(lab: Lab, activation: str, is_gated: bool = True, has_biases: bool = False) -> Outputs:
    config = importlib.import_module(f"{_PACKAGE}.config")
    function = importlib.import_module(f"{_PACKAGE}.activation").MoEActivation(activation)
    first_size = 2 * _INNER if is_gated else _INNER
    first, second = (
        lab.normal(_EXPERTS, rows, columns, dtype="bfloat16") / 16
        for rows, columns in ((first_size, _WIDTH), (_WIDTH, _INNER))
    )
    quantisation = config.FUSED_MOE_UNQUANTIZED_CONFIG
    if has_biases:
        biases = (lab.normal(_EXPERTS, size, dtype="bfloat16") for size in (first_size, _WIDTH))
        quantisation = config.biased_moe_quant_config(*biases)
    out, dtype = unwritten(_TOKENS, _WIDTH, dtype="bfloat16"), torch.bfloat16
    with _in_an_engine():
        sizes = config.FusedMoEConfig(
            num_experts=_EXPERTS,
            num_local_experts=_EXPERTS,
            num_logical_experts=_EXPERTS,
            experts_per_token=_CHOSEN,
            hidden_dim=_WIDTH,
            intermediate_size=_INNER,
            moe_parallel_config=config.FusedMoEParallelConfig.make_no_parallel(),
            activation=function,
            in_dtype=dtype,
            device="cuda",
            routing_method=config.RoutingMethodType.TopK,
        )
        layer = importlib.import_module(f"{_PACKAGE}.experts.triton_moe").TritonExperts(sizes, quantisation)
        lab.call(
            layer.apply,
            output=out,
            hidden_states=lab.normal(_TOKENS, _WIDTH, dtype="bfloat16"),
            w1=first,
            w2=second,
            topk_weights=lab.normal(_TOKENS, _CHOSEN).softmax(1),
            topk_ids=ints([lab.shuffled(_EXPERTS)[:_CHOSEN] for _ in range(_TOKENS)]),
            activation=function,
            global_num_experts=_EXPERTS,
            expert_map=None,
            a1q_scale=None,
            a2_scale=None,
            workspace13=unwritten(_TOKENS, _CHOSEN, _WIDTH, dtype="bfloat16"),
            workspace2=unwritten(_TOKENS, _CHOSEN, _WIDTH, dtype="bfloat16"),
            expert_tokens_meta=None,
            apply_router_weight_on_input=False,
        )
    return {"out": close(out)}
