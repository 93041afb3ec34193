"""Steps an engine through requests."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pytest_kvguard.domain import images
from pytest_kvguard.domain.dependencies import Adapter, Dependencies
from pytest_kvguard.domain.schedule import (
    Activity,
    Completion,
    HandOver,
    Logprobs,
    Mode,
    Request,
    Trace,
    Workload,
)
from pytest_kvguard.inside import interruptions, replies
from pytest_kvguard.inside.client import Client
from pytest_kvguard.inside.core import Core
from pytest_kvguard.inside.lockstep import Lockstep
from pytest_kvguard.inside.replies import Replies
from pytest_kvguard.inside.upkeep import PATIENCE_SECONDS, POLL_SECONDS, Upkeep
from pytest_kvguard.inside.workers import Workers

_FOR_REMOTE_DECODE = {"do_remote_decode": True, "do_remote_prefill": False}
_MOMENT_SECONDS = 0.01


@dataclass
class _Run:
    workload: Workload
    received: Replies
    is_store_kept: bool
    started_at: float
    step_limit: int = 0  # of the latest wave
    transfers: dict[str, dict[str, Any]] = field(default_factory=dict)  # each request's kv_transfer_params
    interrupted: dict[int, tuple[int, int]] = field(default_factory=dict)


class Driver:
    """Adds and aborts requests at the steps that a workload names, and stops at a step limit."""

    _run: _Run

    def __init__(
        self, llm: Any, workers: Workers, beat: Callable[[], None], folder: Path, store: Path | None
    ) -> None:
        self._engine, self._workers, self._beat = llm.llm_engine, workers, beat
        self._config = self._engine.vllm_config
        self._core = Core(llm)
        self._lockstep = Lockstep(llm, beat)
        self._client = Client(llm, workers, folder)
        self._upkeep = Upkeep(llm, self._core, workers, self._client, beat, store, self._lockstep)
        self._races_with_loads = self._upkeep.has_connector and not self._core.is_shared
        self._has_begun = False
        self._ids: dict[str, str] = {}  # of the workload's requests, by name
        self._polls_left = 0.0
        self._free_activity = Activity()

    def run(self, workload: Workload, mode: Mode) -> Trace:
        self.open_run(workload, mode)
        for number in workload.waves:
            if not self._lockstep.have_all(self.serve_wave(number)):
                break
        return self.close_run()

    def open_run(self, workload: Workload, mode: Mode) -> None:
        self._begin(mode)
        received = Replies(workload, self._config.model_config.max_model_len)
        self._run = _Run(workload, received, self._upkeep.is_store_kept, time.monotonic())

    def serve_wave(self, number: int, hand_over: HandOver | None = None) -> bool:
        """Whether it ended within its step limit."""
        run = self._run
        self._prepare_wave(run.workload, number)
        if hand_over:
            self._workers.take_books(hand_over.books)
            run.transfers |= hand_over.parameters
            self._ids |= hand_over.request_ids
        wave = [request for request in run.workload.requests if request.wave == number]
        opened = [(done, request) for request in wave for done in run.received.open(request)]
        self._describe(opened, run.received)
        run.step_limit = self._step_limit(
            [(len(done.prompt), each.max_tokens + each.step) for done, each in opened]
        )
        self._lockstep.take_turn(number)
        if not self._run_wave(number, wave):
            return False
        # While the prefix cache holds what the next wave may hit. Replicas run such steps for each other.
        if number < max(run.workload.waves) and not self._lockstep.has_replicas:
            self._workers.dummy_step()
        if hand_over:  # the prefiller holds an aborted request's blocks until it hears from this engine
            self._upkeep.drain()
        return True

    def prefill_wave(self, number: int, reuses_free_blocks: bool) -> HandOver | None:
        """None if it reached its step limit. Reuse destroys any block that was given up too soon."""
        run = self._run
        names = [request.name for request in run.workload.requests if request.wave == number]
        run.transfers = {name: dict(_FOR_REMOTE_DECODE) for name in names}
        run.received.transfer_parameters = {}
        if not self.serve_wave(number):
            return None
        if reuses_free_blocks:
            self._upkeep.drain(_MOMENT_SECONDS)
            self._workers.spoil_blocks(self._core.evict_free_blocks())
        return HandOver(
            run.received.transfer_parameters,
            {name: self._ids[name] for name in names},
            self._workers.give_books(),
        )

    def attend_to_transfers(self) -> bool:
        """For a moment. Gives whether any is left."""
        self._upkeep.drain(_MOMENT_SECONDS)
        return self._core.has_work()

    def close_run(self) -> Trace:
        run = self._run
        seconds = time.monotonic() - run.started_at
        self._client.close_streams()
        if any(request.abort_after is not None for request in run.workload.requests):
            self._core.abort_unknown_request()
        self._upkeep.drain()
        self._upkeep.limit_pool(None)
        ending = self._core.end()
        steps, activity = self._workers.end()
        return Trace(
            run.received.close(),
            steps,
            run.step_limit,
            activity,
            seconds,
            ending,
            run.is_store_kept,
            interrupted=run.interrupted,
        )

    def complete(self, prompts: list[list[int]], **sampling: Any) -> list[str]:
        """Free-running generation, as a user would ask for it."""
        self._begin("ledger")
        outputs = self._generate(prompts, **sampling)
        self._free_activity += self._workers.end()[1]
        return [output.outputs[0].text for output in outputs]

    def take_free_activity(self) -> Activity:
        """What `complete` has made the engine do since the last call."""
        activity, self._free_activity = self._free_activity, Activity()
        return activity

    def prefill(self, completions: list[Completion]) -> list[Logprobs]:
        """The logprobs of the same tokens, from one cold prefill of each request alone."""
        scored: list[Logprobs] = []
        for done in completions:
            scored.append([])
            if done.tokens:
                sampling = {"max_tokens": 1, "logprobs": 20, "prompt_logprobs": 20, "detokenize": False}
                sampling |= self._own_hits(len(done.prompt))
                self._begin("plain", done.weights)
                (output,) = self._generate([done.prompt + done.tokens[:-1]], done.adapter, **sampling)
                steps = [*output.prompt_logprobs, *output.outputs[0].logprobs]
                scored[-1] = replies.plain(steps[-len(done.tokens) :])
        return scored

    def _own_hits(self, prompt_length: int) -> dict[str, Any]:
        """In a hybrid's fitted pool a long prompt preempts itself, and gets on only by its own hits."""
        from vllm import SamplingParams

        if not self._config.model_config.is_hybrid or not hasattr(SamplingParams, "prompt_logprob_start"):
            return {}
        return {"skip_reading_prefix_cache": False, "prompt_logprob_start": max(prompt_length - 2, 0)}

    def _begin(self, mode: Mode, weights: int = 0) -> None:
        self._upkeep.drain()
        self._upkeep.use_weights(weights)
        # A reset would mend what start-up left wrong. But a connector's store may be older than its engine.
        if self._has_begun or self._upkeep.has_connector:
            self._upkeep.reset()
        self._has_begun = True
        self._core.begin(mode)
        self._workers.begin(mode, self._upkeep.is_store_kept)
        self._ids, self._polls_left = {}, PATIENCE_SECONDS / POLL_SECONDS

    def _prepare_wave(self, workload: Workload, wave: int) -> None:
        upkeep = self._upkeep
        is_upkeep_due = wave in (*workload.sleep_before, *workload.reload_before)
        if upkeep.has_connector or is_upkeep_due:  # what the last wave computed is then in the store
            upkeep.drain()
        if wave in workload.sleep_before:
            upkeep.sleep(workload.sleep_before[wave])
        if wave in workload.reload_before:
            upkeep.reload(workload.reload_before[wave])
        if wave in workload.reset_before:
            upkeep.reset()
        upkeep.limit_pool(workload.pool_blocks)

    def _describe(self, opened: list[tuple[Completion, Request]], received: Replies) -> None:
        """The ledger is told what was asked for, which vLLM may lose on the way."""
        dependencies = {
            done.name: Dependencies(
                adapter=request.adapter,
                weights=done.weights,
                embedded=tuple(done.prompt) if request.embedded or images.are_in(done.prompt) else (),
                streams=received.is_streamed(request),
            )
            for done, request in opened
        }
        if any(each != Dependencies() for each in dependencies.values()):
            self._workers.describe(dependencies)
        if failing := [done.name for done, request in opened if request.fails_to_load]:
            self._core.fail_loads(failing)
        if self._races_with_loads:
            self._core.hold_loads([done.name for done, request in opened if request.abort_after == 0])

    def _step_limit(self, sizes: list[tuple[int, int]]) -> int:
        """Several times what the requests would take one after another."""
        scheduler = self._config.scheduler_config
        chunk = min(scheduler.max_num_batched_tokens, scheduler.long_prefill_token_threshold or 1 << 30)
        return 50 + 4 * sum(prompt // chunk + outputs + 2 for prompt, outputs in sizes)

    @contextlib.contextmanager
    def _together(self) -> Iterator[None]:
        """A separate core would start on the first request before the second arrives."""
        if not self._core.is_shared:
            self._engine.sleep(level=0, mode="keep")
        yield
        if not self._core.is_shared:
            self._engine.wake_up(["scheduling"])

    def _run_wave(self, number: int, wave: list[Request]) -> bool:
        received = self._run.received
        has_grammars = any(request.grammar for request in wave)
        live: dict[str, Request] = {}
        for step in range(self._run.step_limit):
            if arrivals := [request for request in wave if request.step == step]:
                with self._together():
                    live |= {self._submit(request, received): request for request in arrivals}
            if not live:
                if all(request.step <= step for request in wave):
                    return True
                continue
            is_abort_due = any(request.abort_after == 0 for request in live.values())
            outputs = self._interrupt_if_due(number, step)
            outputs += self._start_loading(has_grammars) if is_abort_due else self._step(has_grammars)
            for output in outputs:
                if output.request_id in live:
                    received.take(live[output.request_id], output)
            for request_id, request in list(live.items()):
                unfinished = [done for done in received.of(request) if not done.finished]
                tokens = max((len(done.tokens) for done in unfinished), default=None)
                if tokens is not None and request.abort_after is not None and tokens >= request.abort_after:
                    self._engine.abort_request([request_id])
                    for done in unfinished:
                        done.aborted = True
                if all(done.aborted for done in unfinished):
                    del live[request_id]
        self._engine.abort_request(list(live))
        return False

    def _interrupt_if_due(self, wave: int, step: int) -> list[Any]:
        """Gives the outputs that came meanwhile."""
        kind, due_at = self._run.workload.interruptions.get(wave, (None, None))
        if kind is None or step != due_at:
            return []
        before = self._core.working_steps()
        outputs = interruptions.interrupt(self._engine, kind, self._beat)
        self._run.interrupted[wave] = before, self._core.working_steps()
        return outputs

    def _submit(self, request: Request, received: Replies) -> str:
        prompt = received.of(request)[0].prompt
        if request.continues:
            request_id = self._client.stream(request, list(request.prompt), self._ids[request.continues])
        elif received.is_streamed(request):
            request_id = self._client.stream(request, prompt, None)
        else:
            transfer = self._run.transfers.get(request.name)
            request_id = self._client.submit(request, prompt, transfer, self._ids.get(request.name))
        self._ids[request.name] = request_id
        return request_id

    def _generate(
        self, prompts: list[list[int]], adapter: Adapter | None = None, **sampling: Any
    ) -> list[Any]:
        ids = [
            self._client.add(f"prompt-{index}", prompt, adapter, **sampling)
            for index, prompt in enumerate(prompts)
        ]
        limit = self._step_limit([(len(prompt), sampling["max_tokens"]) for prompt in prompts])
        finished: dict[str, Any] = {}
        for _ in range(limit):
            finished |= {output.request_id: output for output in self._step() if output.finished}
            if len(finished) == len(ids):
                self._lockstep.wait_for_others()
                return [finished[request_id] for request_id in ids]
        raise RuntimeError(f"{len(ids) - len(finished)} requests had not finished after {limit} steps.")

    def _start_loading(self, has_grammars: bool) -> list[Any]:
        """The step before an abort. A separate core gives no output for it, and does not wait for us."""
        if not self._races_with_loads:
            return self._step(has_grammars, waits_for_loads=False)
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not self._core.has_begun_work() and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        return []

    def _step(self, has_grammars: bool = False, waits_for_loads: bool = True) -> list[Any]:
        """Steps in which all requests wait for a connector, or for a grammar to compile, count as one."""
        waits = (waits_for_loads and self._upkeep.has_connector) or has_grammars
        while True:
            self._beat()
            outputs = list(self._engine.step())
            if outputs or not waits or self._core.is_any_running():
                return outputs
            if not self._core.has_work() or self._polls_left <= 0:
                return outputs
            self._polls_left -= 1
            time.sleep(POLL_SECONDS)
