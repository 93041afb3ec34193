"""Faults in a connector that keeps blocks on the host."""

from collections.abc import Callable
from typing import Any

from pytest_kvguard.inside.faults.startup import Fired
from pytest_kvguard.support.patching import around, need


def load_misplaced(scheduler: Any, fired: Fired) -> None:
    """The connector is given the request's first two blocks in the wrong order."""

    def allocated(original: Callable[..., Any], request: Any, blocks: Any, tokens: int) -> Any:
        first, *others = blocks.blocks
        if tokens and len(first) > 1 and not first[0].block_hash:
            fired()
            blocks = type(blocks)(([first[1], first[0], *first[2:]], *others))
        return original(request, blocks, tokens)

    around(need(scheduler, "connector"), "update_state_after_alloc", allocated)
