"""Faults that spoil only a drafter's own work. The target's logprobs stay right."""

import inspect
from collections.abc import Callable
from typing import Any

from pytest_kvguard.inside.faults.startup import Fired
from pytest_kvguard.inside.probe.watcher import StepWatcher
from pytest_kvguard.support.patching import around, need


def no_blocks_for_drafts(scheduler: Any, fired: Fired) -> None:
    if need(scheduler, "num_lookahead_tokens"):
        fired()
        scheduler.num_lookahead_tokens = 0


def rejections_ignored(watcher: StepWatcher, fired: Fired) -> None:
    def propose(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(original).bind(*args, **kwargs)
        if call.arguments["num_rejected"].any():
            fired()
            call.arguments["num_rejected"] = call.arguments["num_rejected"] * 0
        return original(*call.args, **call.kwargs)

    watcher.on_attach.append(
        lambda: around(need(watcher.worker, "model_runner.speculator"), "propose", propose)
    )


def decodes_unattended(watcher: StepWatcher, fired: Fired) -> None:
    from vllm.v1.attention.backends.flash_attn import FlashAttentionImpl

    def forward(original: Callable[..., Any], impl: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
        metadata, target = args[-1], watcher.worker.model_runner.get_model()
        if metadata is None or metadata.max_query_len > 1 or layer in target.modules():
            return original(impl, layer, *args, **kwargs)
        fired()
        return kwargs["output"].zero_()

    around(FlashAttentionImpl, "forward", forward)
