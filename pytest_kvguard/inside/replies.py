"""Turns vLLM's outputs into a workload's completions."""

from typing import Any

from pytest_kvguard.domain.schedule import Completion, Logprobs, Request, Workload, sample_name


class Replies:
    def __init__(self, workload: Workload, max_model_len: int) -> None:
        self._workload, self._max_model_len = workload, max_model_len
        self.completions: dict[str, Completion] = {}
        self.transfer_parameters: dict[str, dict[str, Any]] = {}  # that a prefiller has answered with
        self._continued = {request.continues for request in workload.requests}
        self._logprobs: dict[str, Any] = {}  # as vLLM gives them, which is slow to read at each step
        self._prompt_logprobs: dict[str, Any] = {}

    def is_streamed(self, request: Request) -> bool:
        return request.continues is not None or request.name in self._continued

    def open(self, request: Request) -> list[Completion]:
        """One for each of its samples."""
        prompt = request.whole_prompt(self.completions, self._max_model_len)
        weights = self._workload.weights_in(request.wave)
        for sample in request.samples():
            self.completions[sample.name] = Completion(
                sample.name,
                list(prompt),
                adapter=request.adapter,
                weights=weights,
                is_masked=bool(request.grammar),
            )
        return self.of(request)

    def of(self, request: Request) -> list[Completion]:
        return [self.completions[sample_name(request.name, index)] for index in range(request.n)]

    def take(self, request: Request, output: Any) -> None:
        if output.kv_transfer_params:
            self.transfer_parameters[request.name] = output.kv_transfer_params
        for latest in output.outputs:
            done = self.of(request)[latest.index]
            if self.is_streamed(request):  # these bring only what is new
                done.tokens += latest.token_ids
                done.text += latest.text
                self._logprobs.setdefault(done.name, []).extend(latest.logprobs or [])
            else:
                done.tokens, done.text = list(latest.token_ids), latest.text
                self._logprobs[done.name] = latest.logprobs or []
            done.finished, done.failed = latest.finish_reason is not None, latest.finish_reason == "error"
            done.reasons = (latest.finish_reason, latest.stop_reason) if done.finished else None
            done.cached_tokens = output.num_cached_tokens or 0
            if output.prompt_logprobs:
                self._prompt_logprobs[done.name] = output.prompt_logprobs

    def close(self) -> list[Completion]:
        for name, steps in self._logprobs.items():
            self.completions[name].logprobs = plain(steps)
        for name, steps in self._prompt_logprobs.items():
            self.completions[name].prompt_logprobs = plain(list(steps)[1:])
        return list(self.completions.values())


def plain(steps: list[dict[int, Any]]) -> Logprobs:
    return [{int(token): float(entry.logprob) for token, entry in (step or {}).items()} for step in steps]
