"""`history-matches-inputs`. Penalties, bad words and ngram read the runner's record of each request."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from pytest_kvguard.domain.steps import Lapse
from pytest_kvguard.inside.ledger.operations import Ints
from pytest_kvguard.inside.probe.host_copies import host_copy, unseen
from pytest_kvguard.inside.request_ids import request_name
from pytest_kvguard.support.patching import has

_NOT_RUN = -1


def is_kept(runner: Any) -> bool:
    """A pipeline's earlier stages sample nothing, and need not keep it."""
    states, stages = (
        getattr(runner, "req_states", None),
        runner.vllm_config.parallel_config.pipeline_parallel_size,
    )
    return has(states, "all_token_ids", "req_id_to_index") and stages == 1


class TokenHistory:
    def __init__(self, runner: Any) -> None:
        self._runner = runner
        self._run: dict[
            str, Ints
        ] = {}  # by request id: the token that the model was last given at each position

    def lapses(self, batch: Any) -> Iterator[Lapse]:
        """Of a step's batch. Up to each request's first token, all that it has run is settled."""
        states = self._runner.req_states
        starts = host_copy(batch.query_start_loc)[: len(batch.req_ids) + 1].tolist()
        tokens, positions = host_copy(batch.input_ids), host_copy(batch.positions)
        self._run = {each: run for each, run in self._run.items() if each in states.req_id_to_index}
        for request_id, (start, end) in zip(batch.req_ids, itertools.pairwise(starts), strict=True):
            first = int(positions[start]) if start < end else -1
            if not 0 <= first < states.all_token_ids.gpu.shape[1]:
                continue  # which is the ledger's to name
            earlier = self._run.get(request_id, tokens[:0])[:first]
            unknown = np.full(first - len(earlier), _NOT_RUN)
            run = self._run[request_id] = np.concatenate([earlier, unknown, tokens[start:end]])
            with unseen():
                kept = host_copy(states.all_token_ids.gpu[states.req_id_to_index[request_id], : first + 1])
            for at in np.flatnonzero((run[: first + 1] != kept) & (run[: first + 1] != _NOT_RUN))[:1]:
                name = request_name(request_id)
                what = f"ran token {run[at]} at position {at}, and all_token_ids has {kept[at]}"
                yield Lapse("history-matches-inputs", f"Request {name!r} {what}.", name)
