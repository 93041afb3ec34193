"""The calls from an engine's own process to the probe in each of its workers."""

import collections
import json
from collections.abc import Sequence
from typing import Any

from pytest_kvguard.domain.dependencies import Dependencies
from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.domain.schedule import Mode
from pytest_kvguard.domain.steps import Activity, Step, summed
from pytest_kvguard.inside import request_ids
from pytest_kvguard.inside.probe import calls
from pytest_kvguard.inside.probe.calls import Beginning, Described, Outputs, WorkerReport
from pytest_kvguard.support.patching import after
from pytest_kvguard.support.raised import Raised


class Workers:
    """It also notes the tokens that leave the engine: a witness that needs no hook in a worker."""

    def __init__(self, llm: Any) -> None:
        self._llm = llm
        self._tokens: dict[str, Sequence[int]] = {}
        after(llm.llm_engine, "step", self._note_outputs)

    def ready(self) -> None:
        """Start-up is over: each takes its last snapshot, and starts to watch steps."""
        self._call(calls.READY)

    def kernels(self) -> dict[str, bool]:
        return dict(self._call(calls.KERNELS)[0])

    def begin(self, mode: Mode, is_store_kept: bool) -> None:
        self._tokens = {}
        self._call(calls.BEGIN, Beginning(mode=mode, is_store_kept=is_store_kept).model_dump_json())

    def describe(self, dependencies: dict[str, Dependencies]) -> None:
        self._call(calls.DESCRIBE, Described(by_name=dependencies).model_dump_json())

    def embed(self, tokens: list[int]) -> list[list[float]]:
        embeddings: list[list[float]] = json.loads(self._call(calls.EMBED, json.dumps(tokens))[0])
        return embeddings

    def reload(self, seed: int) -> None:
        self._call(calls.RELOAD, str(seed))

    def run_function(self, packed: str) -> list[str]:
        return self._call(calls.RUN_FUNCTION, packed)

    def stop(self, rank: int, why: str) -> None:
        """In a debugger."""
        self._call(calls.STOP, str(rank), why)

    def give_books(self) -> list[str]:
        return self._call(calls.GIVE_BOOK)

    def take_books(self, books: list[str]) -> None:
        self._call(calls.TAKE_BOOKS, json.dumps(books))

    def spoil_blocks(self, blocks: list[int]) -> None:
        self._call(calls.SPOIL_BLOCKS, json.dumps(blocks))

    def failed_handshake(self) -> Raised | None:
        return next(
            (Raised.model_validate_json(each) for each in self._call(calls.FAILED_HANDSHAKE) if each), None
        )

    def dummy_step(self) -> None:
        self._call(calls.DUMMY_STEP)

    def end(self) -> tuple[list[Step], Activity]:
        """What they have seen since `begin`."""
        outputs = Outputs(tokens={request_id: list(tokens) for request_id, tokens in self._tokens.items()})
        replies = self._call(calls.END, outputs.model_dump_json())
        replicas = self._llm.llm_engine.vllm_config.parallel_config.data_parallel_size
        return combine([WorkerReport.model_validate_json(reply) for reply in replies], replicas)

    def _note_outputs(self, outputs: list[Any]) -> None:
        for output in outputs:
            for sample in output.outputs:
                self._tokens[request_ids.of_sample(output.request_id, sample.index)] = sample.token_ids

    def _call(self, method: str, *args: str) -> list[Any]:
        try:
            return list(self._llm.collective_rpc(method, args=args))
        except NotImplementedError as error:
            if repr(method) not in str(error):  # vLLM names a method that its worker lacks
                raise
            raise SetupError(
                "kvguard's probe did not load in vLLM's workers. Install pytest-kvguard beside vLLM."
            ) from None


def combine(reports: Sequence[WorkerReport], replicas: int = 1) -> tuple[list[Step], Activity]:
    """The steps of the rank that saw most, and the checks of the rank that made fewest."""
    steps = max((report.steps for report in reports), key=len)
    activity = Activity.of(steps)
    for report in reports:
        activity.unfollowed |= report.unfollowed
        activity.situations |= report.situations
        activity.steps_with |= collections.Counter(report.steps_with)
        for group, count in report.checked.items():
            activity.checked[group] = min(count, activity.checked.get(group, count))
    activity.unseen_tokens = max(report.unseen_tokens for report in reports)
    activity.graph_replays = min(report.graph_replays for report in reports)
    activity.has_only_pieces = any(report.has_only_pieces for report in reports)
    activity.replayed_steps = min(report.replayed_steps for report in reports)
    activity.padded_steps = min(report.padded_steps for report in reports)
    activity.cascade_steps = min(report.cascade_steps for report in reports)
    activity.split_steps = min(report.split_steps for report in reports)
    activity.idle_steps = min(report.idle_steps for report in reports)
    activity.quantised_queries = summed(*(report.quantised_queries for report in reports))
    activity.drafter_steps = max(report.drafter_steps for report in reports)  # only the last stage drafts
    activity.unfollowed_drafter = max(report.unfollowed_drafter or "" for report in reports) or None
    stages = {frozenset(report.layers) for report in reports}
    if len(stages) > 1 and sum(map(len, stages)) == len(frozenset().union(*stages)):
        activity.staged_steps = min(len(report.steps) for report in reports)
    if sum(report.has_some_experts for report in reports) * replicas > 1:
        activity.expert_steps = activity.steps
    return steps, activity
