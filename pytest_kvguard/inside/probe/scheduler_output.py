"""Reads what the scheduler sends a worker for one step."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from pytest_kvguard.domain.steps import Scheduled
from pytest_kvguard.inside.ledger.ledger import Ledger
from pytest_kvguard.inside.ledger.operations import AttentionGroup, Copy, Operation, Unzeroed, Zero
from pytest_kvguard.inside.probe import notes
from pytest_kvguard.inside.request_ids import request_name
from pytest_kvguard.support.patching import need


def known_tokens(new_request: Any) -> list[int]:
    """Its prompt, and its outputs too where a resumed request is sent as a new one."""
    tokens: list[int] | None = getattr(new_request, "prefill_token_ids", None) or new_request.prompt_token_ids
    return tokens or []  # a prompt of embeddings may have no ids


def preempted(output: Any) -> list[str]:
    return list(dict.fromkeys([*(need(output, "preempted_req_ids") or ()), *notes.of(output).restarted]))


def scheduled(output: Any, running: Collection[str]) -> dict[str, Scheduled]:
    """By request id. Any request that is not among the `running` is being admitted."""
    new, cached = need(output, "scheduled_new_reqs"), need(output, "scheduled_cached_reqs")
    requests = [(data.req_id, data.num_computed_tokens, data.block_ids) for data in new]
    requests += zip(cached.req_ids, cached.num_computed_tokens, cached.new_block_ids, strict=True)
    loaded = notes.of(output).loaded
    return {
        request_id: Scheduled(
            request=request_name(request_id),
            computed=computed,
            tokens=output.num_scheduled_tokens[request_id],
            drafts=len(output.scheduled_spec_decode_tokens.get(request_id, ())),
            admitted=request_id not in running,
            new_blocks=[int(block) for group in blocks or () for block in group],
            loaded=loaded.get(request_id, 0),
        )
        for request_id, computed, blocks in requests
    }


def announce_requests(output: Any, ledger: Ledger) -> None:
    if failed := notes.of(output).failed_blocks:
        ledger.fail_loads(np.array(failed))
    for request_id in preempted(output):
        ledger.preempt(request_id)
    for request_id in output.finished_req_ids:
        ledger.finish(request_id)
    for data in output.scheduled_new_reqs:
        ledger.admit(data.req_id, known_tokens(data), request_name(data.req_id))


def block_operations(
    output: Any, groups: Iterable[AttentionGroup], unzeroed: Sequence[Unzeroed] = ()
) -> list[Operation]:
    """The blocks that the worker is told to zero and to copy. Older releases copy none."""
    operations: list[Operation] = []
    to_zero = need(output, "new_block_ids_to_zero")
    copies = getattr(output, "kv_cache_block_copies", None)
    for group in groups:
        if to_zero:
            own = tuple(each for each in unzeroed if each.kv_group == group.kv_group)
            operations.append(Zero(group, "target", np.array(to_zero), own))
        if copies:
            sources = np.array([need(copy, "src_block_id") for copy in copies])
            destinations = np.array([need(copy, "dst_block_id") for copy in copies])
            operations.append(Copy(group, "target", sources, destinations))
    return operations
