"""Keeps the queries and outputs of a drafter's attention, which no logprob shows."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pytest_kvguard.inside.ledger.operations import Attention
from pytest_kvguard.inside.probe import groups
from pytest_kvguard.inside.probe.attention_groups import DRAFTS_AT_ONCE
from pytest_kvguard.inside.probe.host_copies import host_copy, unseen
from pytest_kvguard.inside.probe.slot_bytes import SlotBytes
from pytest_kvguard.support.patching import around, need

_PLAIN_LAYERS = ("Attention", "MLAAttention")
_UNQUANTISED = ("auto", "float16", "bfloat16")
# With any of these, a layer or its backend computes more than a softmax over all that is cached.
_VARIATIONS = ("sliding_window", "sinks", "alibi_slopes", "logits_soft_cap", "indexer")
_FINEST_ROUNDING = torch.finfo(torch.float16).eps  # a GPU may multiply float32 with as few digits


class Tap:
    """One layer's. Make it before any capture, so that a graph repeats its copies."""

    def __init__(self, layer: Any, config: Any) -> None:
        self.is_latent = hasattr(layer, "kv_lora_rank")  # then only its decodes pass through the tap
        self._scale, self._is_causal = need(layer, "impl.scale"), _is_causal(config.speculative_config)
        key_size = need(layer, "head_size")
        value_size = layer.kv_lora_rank if self.is_latent else getattr(layer, "head_size_v", key_size)
        shape = (_most_tokens(config), need(layer, "num_heads"))
        like = {"dtype": need(config, "model_config.dtype"), "device": need(layer, "_k_scale.device")}
        self._queries = torch.empty(*shape, key_size, **like)
        self._outputs = torch.empty(*shape, value_size, **like)
        self._is_seen = torch.zeros(shape[0], dtype=torch.bool, device=like["device"])
        if self.is_latent:
            around(layer.impl, "forward_mqa", self._decode_latent)
        else:
            around(layer.impl, "forward", self._attend)

    @torch.inference_mode()
    def clear(self) -> None:
        with unseen():
            self._is_seen.fill_(False)

    def read(self, name: str, memory: SlotBytes, tokens: int) -> Attention:
        dtype = self._queries.dtype
        with unseen():
            queries, outputs = (host_copy(each[:tokens].float()) for each in (self._queries, self._outputs))
        return Attention(
            layer=name,
            is_seen=host_copy(self._is_seen[:tokens]),
            queries=queries,
            outputs=outputs,
            cached=lambda slots: memory.numbers(name, slots, dtype),
            scale=self._scale,
            is_causal=self._is_causal,
            rounding=max(torch.finfo(dtype).eps, _FINEST_ROUNDING),
        )

    def _attend(
        self, original: Callable[..., Any], layer: Any, query: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        _keep(self._queries, query)
        result = original(layer, query, *args, **kwargs)
        self._keep_outputs(kwargs["output"])
        return result

    def _decode_latent(self, original: Callable[..., Any], query: Any, *args: Any, **kwargs: Any) -> Any:
        _keep(self._queries, torch.cat(query, dim=-1) if isinstance(query, tuple) else query)
        result = original(query, *args, **kwargs)
        self._keep_outputs(result[0])
        return result

    def _keep_outputs(self, outputs: Tensor) -> None:
        _keep(self._outputs, outputs)
        self._is_seen[: len(outputs)].fill_(True)


def of_drafter(worker: Any) -> dict[str, Tap]:
    """By layer, for those whose attention is plain."""
    config = worker.vllm_config
    own = groups.drafter_modules(worker.model_runner, config)
    if not own or need(config, "parallel_config.decode_context_parallel_size") > 1:
        return {}
    return {
        name: Tap(layer, config)
        for name, layer in groups.layers(config).items()
        if layer in own and _is_plain(layer)
    }


def _is_plain(layer: Any) -> bool:
    if type(layer).__name__ not in _PLAIN_LAYERS or need(layer, "kv_cache_dtype") not in _UNQUANTISED:
        return False
    return not any(
        _is_on(getattr(owner, name, None)) for owner in (layer, layer.impl) for name in _VARIATIONS
    )


def _is_on(setting: Any) -> bool:
    return isinstance(setting, Tensor) or setting not in (None, 0, (-1, -1))


def _is_causal(speculation: Any) -> bool:
    if need(speculation, "method") != DRAFTS_AT_ONCE:
        return True
    head = need(speculation, "draft_model_config.hf_config")
    return bool(getattr(head, "is_causal", None) or getattr(head, "dflash_config", {}).get("causal"))


def _most_tokens(config: Any) -> int:
    """A drafter may add its drafts to each request's tokens."""
    scheduler, drafts = config.scheduler_config, need(config, "speculative_config.num_speculative_tokens")
    return int(scheduler.max_num_batched_tokens + scheduler.max_num_seqs * (drafts + 1))


def _keep(buffer: Tensor, given: Tensor) -> None:
    """Less any tokens or heads that were added as padding."""
    given = given[: len(buffer), : buffer.shape[1]]
    buffer[: len(given)].copy_(given)
