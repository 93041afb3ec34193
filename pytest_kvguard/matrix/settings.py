"""The tables of a suite file that configure checks."""

from typing import Annotated, Literal, Self

from packaging.specifiers import SpecifierSet
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

Share = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1)]
Scoring = Literal["strict-match", "flexible-extract"]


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


class Gsm8k(Strict):
    questions: Count = 1319
    shots: int = Field(default=5, ge=0, le=64)
    max_new_tokens: Count = 256
    add_bos_token: bool | None = None
    min_accuracy: Share | None = None
    min_answer_rate: Share | None = None
    baseline: bool = False
    published: tuple[Published, ...] = ()

    @model_validator(mode="after")
    def _same_protocol(self) -> Self:
        for reference in self.published:
            if reference.shots != self.shots:
                raise ValueError(
                    f"the published score is for {reference.shots} shots, not {self.shots}; "
                    "with other shots, gate on a baseline of your own"
                )
        return self


class Fuzz(Strict):
    engines: int = Field(default=8, ge=1, le=1000)
    seconds: float = Field(default=60, gt=0)  # for each engine


def _version_range(text: str) -> str:
    SpecifierSet(text)
    return text


class KnownFailure(Strict):
    """An upstream bug that is expected to break one rule, on some releases."""

    rule: str
    vllm: Annotated[str, AfterValidator(_version_range)]
    link: str
    check: str | None = None  # the test expected to fail; any if unset
