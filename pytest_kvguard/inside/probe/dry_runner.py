"""Stands in for the model runner while the fuzzer searches: real scheduling, and no arithmetic."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np

from pytest_kvguard.domain.steps import Scheduled
from pytest_kvguard.inside.ledger.operations import AttentionGroup, Batch, Operation, Read, Write
from pytest_kvguard.inside.probe import scheduler_output


@dataclass
class _Request:
    prompt: list[int]
    blocks: list[list[int]]  # for each KV group
    num_tokens: int  # with its outputs so far

    def token(self, position: int) -> int:
        """An output depends on its position alone, so a resumed request repeats itself."""
        return self.prompt[position] if position < len(self.prompt) else 3 + position % 200


class DryRunner:
    """Addresses the cache just as the scheduler says, so what the ledger then finds is the scheduler's."""

    def __init__(self, groups: list[AttentionGroup]) -> None:
        # Splitting blocks, and giving each chunk a row, are the real runner's work.
        self.groups = [
            dataclasses.replace(group, kernel_block_size=group.block_size, kernel_block_stride=1, chunk=0)
            for group in groups
        ]
        self._requests: dict[str, _Request] = {}

    def step(self, output: Any, scheduled: dict[str, Scheduled]) -> tuple[Batch | None, list[Operation], Any]:
        """The batch, what attention would do with it, and the reply that the scheduler expects."""
        self._follow(output)
        ids = list(scheduled)
        requests = [self._requests[request_id] for request_id in ids]
        ranges = [range(each.computed, each.computed + each.tokens) for each in scheduled.values()]
        tokens, sampled = [], []
        for request, positions in zip(requests, ranges, strict=True):
            tokens += [request.token(position) for position in positions]
            sampled.append([request.token(positions.stop)] if positions.stop >= request.num_tokens else [])
        if not ids:
            return None, [], _reply(ids, sampled)
        batch = Batch(ids, np.array(tokens), np.concatenate(ranges), scheduled)
        return batch, self._operations(batch, requests, ranges), _reply(ids, sampled)

    def _operations(self, batch: Batch, requests: list[_Request], ranges: list[range]) -> list[Operation]:
        counts = [len(positions) for positions in ranges]
        rows, starts = np.repeat(np.arange(len(requests)), counts), np.cumsum([0, *counts])
        lengths = np.array([positions.stop for positions in ranges])
        operations: list[Operation] = []
        for group in self.groups:
            table = np.zeros((len(requests), lengths.max() // group.block_size + 1), dtype=np.int64)
            for row, request in zip(table, requests, strict=True):
                blocks = request.blocks[group.kv_group][: len(row)]
                row[: len(blocks)] = blocks
            columns, offsets = np.divmod(batch.positions, group.block_size)
            slots = table[rows, columns] * group.block_size + offsets
            operations.append(Write(group, "target", "the dry runner", slots))
            operations.append(Read(group, "target", table, starts, lengths))
        return operations

    def _follow(self, output: Any) -> None:
        for data in output.scheduled_new_reqs:
            self._requests[data.req_id] = _Request(
                prompt=data.prompt_token_ids,
                blocks=[list(ids) for ids in data.block_ids],
                num_tokens=len(scheduler_output.known_tokens(data)),
            )
        cached = output.scheduled_cached_reqs
        for index, request_id in enumerate(cached.req_ids):
            request = self._requests[request_id]
            request.num_tokens = len(request.prompt) + cached.num_output_tokens[index]
            if request_id in getattr(cached, "resumed_req_ids", ()):
                request.blocks = [[] for _ in request.blocks]
            if new_blocks := cached.new_block_ids[index]:
                for blocks, more in zip(request.blocks, new_blocks, strict=True):
                    blocks.extend(more)


def _reply(ids: list[str], sampled: list[list[int]]) -> Any:
    from vllm.v1.outputs import ModelRunnerOutput

    fields: dict[str, Any] = {"req_ids": ids, "sampled_token_ids": sampled}
    if "req_id_to_index" in ModelRunnerOutput.__dataclass_fields__:
        fields["req_id_to_index"] = {request_id: index for index, request_id in enumerate(ids)}
    return ModelRunnerOutput(**fields)
