"""Faults in the hand-over from a prefiller to a decoder."""

from collections.abc import Callable
from typing import Any

from pytest_kvguard.inside.faults.startup import Fired
from pytest_kvguard.support.patching import around


def swapped_blocks(scheduler: Any, fired: Fired) -> None:
    """Keys carry their own positions, so two whole blocks in the wrong order change no logprob."""

    def swap(original: Callable[..., Any], request: Any) -> Any:
        is_held, parameters = original(request)
        groups = [list(blocks) for blocks in (parameters or {}).get("remote_block_ids", ())]
        for blocks in groups:
            if len(blocks) > 2:
                fired()
                blocks[0], blocks[1] = blocks[1], blocks[0]
                parameters["remote_block_ids"] = groups
        return is_held, parameters

    around(scheduler, "_connector_finished", swap)
