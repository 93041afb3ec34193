"""Steps an engine through requests."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

from pytest_kvguard.domain.schedule import (
    Activity,
    Completion,
    Logprobs,
    Mode,
    Request,
    Trace,
    Workload,
)
from pytest_kvguard.inside.probe import pool
from pytest_kvguard.inside.workers import Workers

TOP_LOGPROBS = 5


class NotDrainedError(RuntimeError):
    """Blocks are still held although no request is running."""


class Driver:
    """Adds and aborts requests at the steps that a workload names, and stops at a step limit."""

    def __init__(self, llm: Any, workers: Workers, beat: Callable[[], None]) -> None:
        self._llm, self._engine, self._beat = llm, llm.llm_engine, beat
        self._workers = workers
        self._config = self._engine.vllm_config
        self._shares_core = hasattr(self._engine.engine_core, "engine_core")
        self._serials = itertools.count()
        self._free_activity = Activity()
        self._pool_blocks: int | None = None

    def run(self, workload: Workload, mode: Mode) -> Trace:
        self._begin(mode)
        completions: dict[str, Completion] = {}
        outputs: dict[str, Any] = {}
        limit, started = 0, time.monotonic()
        self._limit_pool(workload.pool_blocks)
        last_wave = max((request.wave for request in workload.requests), default=0)
        for number in sorted({request.wave for request in workload.requests}):
            if number in workload.reset_before:
                self._reset_prefix_cache()
                self._limit_pool(workload.pool_blocks)
            wave = {request.name: request for request in workload.requests if request.wave == number}
            sizes = []
            for name, request in wave.items():
                completions[name] = Completion(name, self._prompt(request, completions))
                sizes.append((len(completions[name].prompt), request.max_tokens + request.step))
            limit = self._step_limit(sizes)
            if not self._run_wave(wave, completions, outputs, limit):
                break
            if number < last_wave:  # while the prefix cache holds what the next wave may hit
                self._workers.dummy_step()
        self._limit_pool(None)
        seconds = time.monotonic() - started
        for name, output in outputs.items():  # once, and outside the span that is timed
            completions[name].logprobs = _plain(output.logprobs or [])
        steps, activity = self._workers.end()
        return Trace(list(completions.values()), steps, limit, activity, seconds)

    def complete(self, prompts: list[list[int]], **sampling: Any) -> list[str]:
        """Free-running generation, as a user would ask for it."""
        outputs = self._generate(prompts, "ledger", **sampling)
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
                (output,) = self._generate([done.prompt + done.tokens[:-1]], "plain", **sampling)
                steps = [*output.prompt_logprobs, *output.outputs[0].logprobs]
                scored[-1] = _plain(steps[-len(done.tokens) :])
        return scored

    def _own_hits(self, prompt_length: int) -> dict[str, Any]:
        """In a hybrid's fitted pool a long prompt preempts itself, and gets on only by its own hits."""
        from vllm import SamplingParams

        if not self._config.model_config.is_hybrid or not hasattr(SamplingParams, "prompt_logprob_start"):
            return {}
        return {"skip_reading_prefix_cache": False, "prompt_logprob_start": max(prompt_length - 2, 0)}

    def _begin(self, mode: Mode) -> None:
        self._reset_prefix_cache()
        self._workers.begin(mode)

    def _limit_pool(self, blocks: int | None) -> None:
        if blocks != self._pool_blocks:
            pool.limit(self._engine.engine_core, blocks)
            self._pool_blocks = blocks

    def _reset_prefix_cache(self) -> None:
        self._limit_pool(None)  # vLLM refuses while any block is held
        for _ in range(50):
            if self._llm.reset_prefix_cache():
                return
            # An asynchronous step may still hold the blocks of a request that has ended.
            if self._shares_core:
                self._engine.step()
            else:
                time.sleep(0.1)
        raise NotDrainedError(
            "The prefix cache cannot be reset: blocks are still held, with no request running."
        )

    def _prompt(self, request: Request, earlier: dict[str, Completion]) -> list[int]:
        if request.follows is None:
            return list(request.prompt)
        before = earlier[request.follows]
        room = self._config.model_config.max_model_len - request.max_tokens
        return [*before.prompt, *before.tokens, *request.prompt][:room]

    def _step_limit(self, sizes: list[tuple[int, int]]) -> int:
        """Several times what the requests would take one after another."""
        scheduler = self._config.scheduler_config
        chunk = min(scheduler.max_num_batched_tokens, scheduler.long_prefill_token_threshold or 1 << 30)
        return 50 + 4 * sum(prompt // chunk + outputs + 2 for prompt, outputs in sizes)

    def _add(self, name: str, prompt: list[int], priority: int = 0, **sampling: Any) -> str:
        from vllm import SamplingParams

        request_id = f"{name}#{next(self._serials)}"
        parameters = SamplingParams(temperature=0, **sampling)
        self._engine.add_request(request_id, {"prompt_token_ids": prompt}, parameters, priority=priority)
        return request_id

    @contextlib.contextmanager
    def _together(self) -> Iterator[None]:
        """A separate core would start on the first request before the second arrives."""
        if not self._shares_core:
            self._engine.sleep(level=0, mode="keep")
        yield
        if not self._shares_core:
            self._engine.wake_up(["scheduling"])

    def _run_wave(
        self,
        wave: dict[str, Request],
        completions: dict[str, Completion],
        outputs: dict[str, Any],
        limit: int,
    ) -> bool:
        """Keeps each request's latest output in `outputs`."""
        live: dict[str, Request] = {}
        for step in range(limit):
            if arrivals := [request for request in wave.values() if request.step == step]:
                with self._together():
                    live |= {
                        self._submit(request, completions[request.name]): request for request in arrivals
                    }
            if not live:
                if all(request.step <= step for request in wave.values()):
                    return True
                continue
            for output in self._step():
                if output.request_id in live:
                    done, latest = completions[live[output.request_id].name], output.outputs[0]
                    outputs[done.name], done.tokens = latest, list(latest.token_ids)
                    done.text, done.finished = latest.text, output.finished
            for request_id, request in list(live.items()):
                done = completions[request.name]
                if (
                    not done.finished
                    and request.abort_after is not None
                    and len(done.tokens) >= request.abort_after
                ):
                    done.aborted = True
                    self._engine.abort_request([request_id])
                if done.finished or done.aborted:
                    del live[request_id]
        self._engine.abort_request(list(live))
        return False

    def _submit(self, request: Request, done: Completion) -> str:
        return self._add(
            request.name,
            done.prompt,
            request.priority,
            max_tokens=request.max_tokens,
            logprobs=TOP_LOGPROBS,
            ignore_eos=True,
            detokenize=not self._config.model_config.skip_tokenizer_init,
            allowed_token_ids=list(request.allowed_token_ids) if request.allowed_token_ids else None,
        )

    def _generate(self, prompts: list[list[int]], mode: Mode, **sampling: Any) -> list[Any]:
        self._begin(mode)
        ids = [self._add(f"prompt-{index}", prompt, **sampling) for index, prompt in enumerate(prompts)]
        limit = self._step_limit([(len(prompt), sampling["max_tokens"]) for prompt in prompts])
        finished: dict[str, Any] = {}
        for _ in range(limit):
            finished |= {output.request_id: output for output in self._step() if output.finished}
            if len(finished) == len(ids):
                return [finished[request_id] for request_id in ids]
        raise RuntimeError(f"{len(ids) - len(finished)} requests had not finished after {limit} steps.")

    def _step(self) -> list[Any]:
        self._beat()
        return list(self._engine.step())


def _plain(steps: list[dict[int, Any]]) -> Logprobs:
    return [{int(token): float(entry.logprob) for token, entry in step.items()} for step in steps]
