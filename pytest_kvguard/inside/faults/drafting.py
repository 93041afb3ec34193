"""Faults that spoil only a drafter's own cache. The target's logprobs stay right."""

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
