"""The tables of a suite file that configure checks."""

from typing import Annotated, Literal, Self, get_args

from packaging.specifiers import SpecifierSet
from packaging.version import Version
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, JsonValue, model_validator

from pytest_kvguard.domain.findings import Finding

Share = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1)]
Scoring = Literal["strict-match", "flexible-extract"]
Harness = Literal["lm-eval", "vllm"]
# The sampling settings that change what greedy decoding gives.
Penalty = Literal["repetition_penalty", "presence_penalty", "frequency_penalty"]
PENALTIES: tuple[str, ...] = get_args(Penalty)
# What a known failure links to, if the bug has no report.
VLLM_SOURCE = "https://github.com/vllm-project/vllm/blob/v0.35.0/vllm"
_ONLY_FOR_HARNESS = {
    "add_bos_token": "lm-eval",
    "fewshot_as_multiturn": "lm-eval",
    "stop": "lm-eval",
    "penalties": "lm-eval",
    "answer_prefix": "vllm",
    "chat_template_kwargs": "vllm",
}


class Strict(BaseModel):
    """A misspelt key must not quietly switch a check off."""

    model_config = ConfigDict(extra="forbid", frozen=True)


class Published(Strict):
    """A score from elsewhere, with the protocol behind it."""

    score: Share
    scoring: Scoring = "strict-match"
    questions: Count
    shots: int = Field(ge=0)
    floor: Share  # where its source fails a run
    source: str
    harness: Harness = "lm-eval"
    apply_chat_template: bool = False
    fewshot_as_multiturn: bool = False


class Gsm8k(Strict):
    questions: Count = 1319
    shots: int = Field(default=5, ge=0, le=64)
    max_new_tokens: Count = 256
    add_bos_token: bool | None = None
    min_accuracy: Share | None = None
    min_answer_rate: Share | None = None
    baseline: bool = False
    published: tuple[Published, ...] = ()
    harness: Harness = "lm-eval"
    apply_chat_template: bool = False
    fewshot_as_multiturn: bool = False
    stop: tuple[Annotated[str, Field(min_length=1)], ...] | None = None  # in place of the task's
    penalties: dict[Penalty, float] = {}
    answer_prefix: str = ""
    chat_template_kwargs: dict[str, JsonValue] = {}
    ledger: bool = True  # whether its findings count
    unlike_source: tuple[str, ...] = ()  # what this run leaves out of the config that it comes from

    @model_validator(mode="after")
    def _nothing_is_set_in_vain(self) -> Self:
        for name, harness in _ONLY_FOR_HARNESS.items():
            if harness != self.harness and getattr(self, name) != Gsm8k.model_fields[name].default:
                raise ValueError(f'{name} is only for harness = "{harness}"')
        for name in ("fewshot_as_multiturn", "chat_template_kwargs"):
            if getattr(self, name) and not self.apply_chat_template:
                raise ValueError(f"{name} needs apply_chat_template")
        return self

    @model_validator(mode="after")
    def _same_protocol(self) -> Self:
        for reference in self.published:
            if reference.shots != self.shots:
                raise ValueError(
                    f"the published score is for {reference.shots} shots, not {self.shots}; "
                    "with other shots, gate on a baseline of your own"
                )
            for name in ("harness", "apply_chat_template", "fewshot_as_multiturn"):
                if getattr(reference, name) != getattr(self, name):
                    raise ValueError(
                        f"the published score's {name} is {getattr(reference, name)!r}, not "
                        f"{getattr(self, name)!r}; with other prompts, gate on a baseline of your own"
                    )
        return self


class Fuzz(Strict):
    engines: int = Field(default=8, ge=1, le=1000)
    seconds: float = Field(default=60, gt=0)  # for each engine
    min_schedules: int = Field(default=1, ge=1, le=1_000_000)  # which a slow machine runs past its time


def _version_range(text: str) -> str:
    SpecifierSet(text)
    return text


class KnownFailure(Strict):
    """An upstream bug that is expected to break one rule in one way, on some releases."""

    rule: str
    facts: tuple[str, ...] = ()  # the finding must have them all
    message: str = ""  # and this text in its message
    vllm: Annotated[str, AfterValidator(_version_range)]
    link: str
    check: str | None = None  # the test expected to fail; any if unset

    def applies_to(self, release: Version | None) -> bool:
        return release is not None and SpecifierSet(self.vllm).contains(release, prereleases=True)

    def explains(self, finding: Finding) -> bool:
        has_signature = set(self.facts) <= set(finding.facts) and self.message in finding.message
        return finding.rule == self.rule and has_signature
