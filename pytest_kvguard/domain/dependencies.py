"""What a request's keys depend on, besides the token ids that vLLM is given."""

from collections.abc import Sequence
from dataclasses import dataclass

from pytest_kvguard.domain.findings import Finding

# Facts by which a finding names a known upstream bug.
RELOADED_ADAPTER, AFTER_FAILED_LOAD = "reloaded-adapter", "after-failed-load"
LAST_TOKEN_AFTER_CHUNK, DRAFTS_AT_FIRST_TOKEN = "last-token-after-chunk", "drafts-at-first-token"
ONE_TOKEN_PROMPT, IMAGE_OVER_CHUNK = "one-token-prompt", "image-over-chunk"
PAST_THE_LENGTH, LOAD_FAILED = "past-the-length", "load-failed"
EARLIER_TURNS_REASON = "earlier-turns-reason"
LEFT_BY_PREEMPTION = ("never-written", "after-preemption")
DIFFERENCES = {
    "other-weights": "ran before the model's weights were changed",
    RELOADED_ADAPTER: "ran before its adapter was reloaded with other weights",
    "other-adapter": "ran with another adapter, or with none",
}


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter, generated from its seed. To give a name another seed reloads it, at the same path."""

    name: str
    seed: int = 0
    rank: int = 8


@dataclass(frozen=True, kw_only=True)
class Dependencies:
    adapter: Adapter | None = None
    weights: int = 0  # the seed that the model's were changed by. With 0 they are its own
    embedded: tuple[int, ...] = ()  # its prompt, where that reaches the model as embeddings or with images
    streams: bool = False  # more of its prompt arrives after it has begun

    def difference(self, other: "Dependencies") -> str | None:
        """A key of DIFFERENCES, if the two pass their tokens through different weights."""
        ours, theirs = self.adapter, other.adapter
        if self.weights != other.weights:
            return "other-weights"
        if not ours or not theirs:
            return "other-adapter" if ours or theirs else None
        if (ours.seed, ours.rank) == (theirs.seed, theirs.rank):
            return None
        return RELOADED_ADAPTER if ours.name == theirs.name else "other-adapter"


def causes(findings: Sequence[Finding]) -> list[str]:
    facts = {fact for finding in findings for fact in finding.facts}
    return [cause for cause in (RELOADED_ADAPTER, AFTER_FAILED_LOAD) if cause in facts]


def with_causes(effect: Finding, others: Sequence[Finding]) -> Finding:
    """A crash or a wrong logprob names no cause. It takes that of the findings of its own workload."""
    return effect.model_copy(update={"facts": (*effect.facts, *causes(others))})


def with_cause_of_stall(effect: Finding, others: Sequence[Finding]) -> Finding:
    """A request that the runner has lost track of may never end, where no strict kernel stops it first."""
    own = [other for other in others if other.request == effect.request]
    is_stall = effect.rule == "request-finishes" and LOAD_FAILED in effect.facts  # no other ending has facts
    if is_stall and AFTER_FAILED_LOAD in causes(own):
        return effect.model_copy(update={"facts": (*effect.facts, AFTER_FAILED_LOAD)})
    return effect
