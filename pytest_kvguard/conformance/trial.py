"""A trial: one call to make on both GPUs, and what should come of it."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Self

from pytest_kvguard.matrix.case import Case
from pytest_kvguard.support import installation
from pytest_kvguard.virtual_gpu.kernels import releases

# The calls, by how their names start, whose real kernels need more than a driver.
_FLASHINFER_CALLS = (
    "flashinfer:",
    "mla:trtllm",
    "model_ops:concat_mla_k",
    "sparse_mla:",
    "states:delta_rule",
    "states:gemma",
)
_DEEP_GEMM_CALLS = ("indexer:mqa_logits", "indexer:paged_mqa_logits")


@dataclass(frozen=True)
class Trial:
    kernel: str
    call: str  # module:function in calls/
    name: str = ""
    settings: dict[str, Any] = field(default_factory=dict)  # the call's arguments, for a legal input
    violation: dict[str, Any] = field(default_factory=dict)  # the changes that make the input illegal
    is_silent: bool = False  # the real kernel may answer the illegal input, but wrongly
    expects: dict[str, int] | None = None  # stated results, where nothing stands in
    majors: tuple[int, ...] | None = None  # of the compute capability; None is all
    needs_vllm: bool = True
    needs_current_release: bool = False
    spoils_process: bool = False

    def on(self, *majors: int) -> Self:
        return dataclasses.replace(self, majors=majors)

    def current(self) -> Self:
        return dataclasses.replace(self, needs_current_release=True)

    def given(self, **settings: Any) -> Self:
        return dataclasses.replace(self, settings={**self.settings, **settings})

    def legal(self, name: str, **settings: Any) -> Self:
        return dataclasses.replace(self.given(**settings), name=name)

    def refused(self, name: str, **violation: Any) -> Self:
        return dataclasses.replace(self, name=f"illegal-{name}", violation=violation)

    def goes_wrong(self, name: str, **violation: Any) -> Self:
        """The violation must leave the right answer as it is, since the control supplies that."""
        return dataclasses.replace(self.refused(name, **violation), is_silent=True)

    @property
    def id(self) -> str:
        return f"{self.kernel}-{self.name}"

    def applies_to(self, capability: tuple[int, int]) -> bool:
        return self.majors is None or capability[0] in self.majors

    def why_not_run(self) -> str | None:
        if self.needs_vllm and not installation.has_vllm():
            return "vLLM is not installed"
        if self.needs_current_release and not releases.is_current_release():
            return "it calls the kernel as vLLM does from {}.{} on".format(*releases.NEWER[releases.VLLM])
        return None


@dataclass(frozen=True)
class TrialCase:
    """A trial on one value of the `gpu` axis."""

    trial: Trial
    gpu: str

    @property
    def id(self) -> str:
        return f"{self.gpu}-{self.trial.id}"

    def with_the_same_needs(self) -> Case:
        """An engine's case that asks as much of a machine as this trial does."""
        will_run, call = not self.trial.why_not_run(), self.trial.call
        return Case(
            gpu=self.gpu,
            model="tiny-sparse-mla" if will_run and call.startswith(_DEEP_GEMM_CALLS) else "tiny-gqa",
            backend="FLASHINFER" if will_run and call.startswith(_FLASHINFER_CALLS) else "TRITON_ATTN",
            env={"VLLM_USE_FLASHINFER_SAMPLER": "0"},  # a trial starts no engine, so it warms up no sampler
            needs_real_gpu=True,
        )
