"""Two common ways to judge an engine's output, to set beside kvguard's checks."""

from collections.abc import Iterator

from pytest_kvguard.checks.examination import Run
from pytest_kvguard.domain.schedule import Completion, Logprobs

_TOP = 5


def _top(logprobs: dict[int, float]) -> list[int]:
    return sorted(logprobs, key=logprobs.__getitem__, reverse=True)[:_TOP]


def _first_differences(
    completions: list[Completion], references: list[Logprobs]
) -> Iterator[tuple[int, list[int], list[int]]]:
    """Up to a request's first differing token, the reference has decoded the same context greedily."""
    for done, reference in zip(completions, references, strict=True):
        for token, ours, theirs in zip(done.tokens, done.logprobs, reference, strict=False):
            if token != _top(theirs)[0]:
                yield token, _top(ours), _top(theirs)
                break


def freely_decoded(run: Run) -> tuple[list[Completion], list[Logprobs]]:
    """What both methods can judge: a token that the workload forced is not the engine's choice."""
    forced = {request.name for request in run.workload.requests if request.allowed_token_ids}
    free = [index for index, done in enumerate(run.completions) if done.name not in forced]
    return [run.completions[index] for index in free], [run.references[index] for index in free]


def greedy_tokens_differ(completions: list[Completion], references: list[Logprobs]) -> bool:
    return any(True for _ in _first_differences(completions, references))


def top_five_rule_fails(completions: list[Completion], references: list[Logprobs]) -> bool:
    """vLLM's own tests: at the first difference, each side's token must be in the other's top five."""
    return any(
        token not in theirs or theirs[0] not in ours
        for token, ours, theirs in _first_differences(completions, references)
    )
