"""What the `kv_engine` fixture gives a test."""

from collections.abc import Iterable, Sequence
from typing import Any

from pytest_kvguard import procedures
from pytest_kvguard.checks.events import EVENTS
from pytest_kvguard.errors import SetupError
from pytest_kvguard.examiner import Examiner, Run
from pytest_kvguard.findings import Finding, FindingsError, errors
from pytest_kvguard.procedures import comparison
from pytest_kvguard.workloads import general
from pytest_kvguard.workloads.schedule import Completion, Request, Sizes, Workload


class KvEngine:
    def __init__(self, examiner: Examiner) -> None:
        self._examiner = examiner

    @property
    def findings(self) -> list[Finding]:
        """All that has been found in this case so far, starting with its geometry."""
        return list(self._examiner.record.findings)

    @property
    def resolved(self) -> dict[str, Any]:
        """What vLLM chose: `backend`, `block_size`, `kernel_block_size`, `max_model_len` and more."""
        return dict(self._examiner.record.resolved)

    @property
    def refusal(self) -> str | None:
        """vLLM's reason, in a case marked `refused`."""
        return self._examiner.record.refusal

    def generate(self, prompts: str | Sequence[str | Sequence[int]], max_tokens: int = 8) -> list[Completion]:
        """Greedy completions of texts or token lists. A crash or a hang fails the test."""
        __tracebackhide__ = True
        listed = [prompts] if isinstance(prompts, str) else prompts
        requests = [
            Request(name=f"prompt-{index}", prompt=self._tokens(prompt), max_tokens=max_tokens)
            for index, prompt in enumerate(listed)
        ]
        return self._run(Workload("generate", requests)).completions

    def run(self, workload: str | Workload) -> Run:
        """Runs a general workload by name, or your own, under the ledger and against the reference.

        A crash, a hang or an event that did not happen fails the test. The rest is in `.findings`.
        """
        __tracebackhide__ = True
        if isinstance(workload, str):
            if workload not in general.GENERAL:
                raise SetupError(f"Unknown workload {workload!r}. Use {', '.join(general.GENERAL)}.")
            workload = general.build(workload, self._examiner.sizes, self._examiner.runtime.settings.seed)
        run = self._run(workload)
        self._examiner.require_ledger_saw(run)
        run.findings += comparison.compare(self._examiner, run)
        return run

    def check(self, name: str) -> list[Finding]:
        """Carries out one of the checks that a suite can name."""
        return procedures.carry_out(name, self._examiner)

    def fail_on(self, findings: Iterable[Finding], *, warnings: bool = False) -> None:
        """Fails the test if there is an error among these findings."""
        __tracebackhide__ = True
        if failing := list(findings) if warnings else errors(findings):
            raise FindingsError(failing)

    def _tokens(self, prompt: str | Sequence[int]) -> Sequence[int]:
        return self._examiner.engine.call("encode", prompt) if isinstance(prompt, str) else prompt

    def _run(self, workload: Workload) -> Run:
        __tracebackhide__ = True
        _validate(workload, self._examiner.sizes)
        run = self._examiner.run(workload)
        self._examiner.note(run.findings)
        self._examiner.record.workloads[workload.name] = "ran" if run.trace else "the engine went down"
        if any(finding.check != "ledger" for finding in run.findings):
            self.fail_on(run.findings)
        return run


def _validate(workload: Workload, sizes: Sizes) -> None:
    """A mistake in the workload must not be blamed on vLLM."""
    waves = {request.name: request.wave for request in workload.requests}
    if not waves or len(waves) < len(workload.requests):
        raise SetupError(
            f"The workload {workload.name!r} needs at least one request, and a different name for each."
        )
    if unknown := set(workload.events) - set(EVENTS):
        raise SetupError(f"Unknown event {', '.join(sorted(unknown))}. Use {', '.join(EVENTS)}.")
    for request in workload.requests:
        tokens = [*request.prompt, *(request.allowed_token_ids or ())]
        problems = {
            "has an empty prompt": not request.prompt and request.follows is None,
            "needs max_tokens of 1 or more, and a step of 0 or more": request.max_tokens < 1
            or request.step < 0,
            f"does not fit max_model_len {sizes.max_model_len}": len(request.prompt) + request.max_tokens
            > sizes.max_model_len,
            f"has a token outside 0 to {sizes.vocabulary - 1}": any(
                not 0 <= token < sizes.vocabulary for token in tokens
            ),
            "follows no request of an earlier wave": request.follows
            and waves.get(request.follows, request.wave) >= request.wave,
        }
        for problem in (problem for problem, applies in problems.items() if applies):
            raise SetupError(f"The request {request.name!r} {problem}.")
