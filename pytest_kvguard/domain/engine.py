"""An engine, as checks see it from pytest's side of the process boundary."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

from pytest_kvguard.domain.answers import Evaluation, Rows
from pytest_kvguard.domain.findings import Finding
from pytest_kvguard.domain.history import Event
from pytest_kvguard.domain.images import ImageLayout
from pytest_kvguard.domain.schedule import Completion, Logprobs, Mode, Trace, Workload
from pytest_kvguard.domain.settings import Gsm8k
from pytest_kvguard.domain.snapshot import CoreState, Snapshot, State
from pytest_kvguard.domain.spec import EngineSpec

Place = Literal["engine", "scheduler", "workers"]


@dataclass(frozen=True)
class Device:
    description: str
    virtual: bool
    capability: tuple[int, int] | None = None  # of a real NVIDIA GPU


@dataclass(frozen=True)
class Launch:
    """What an engine's process is told to build."""

    arguments: dict[str, Any]
    virtual: bool
    refit: bool
    is_large: bool
    compiles: bool = False  # with torch.compile, which the virtual GPU does only if asked


@dataclass(frozen=True, kw_only=True)
class Resolved:
    """The settings that vLLM settled on. They are evidence, and never decide what is owed."""

    dtype: str
    kv_cache_dtype: str
    vocabulary: int
    prefix_caching: bool
    chunked_prefill: bool
    priorities: bool
    drafts: int
    drafter: str | None
    has_separate_core: bool
    capability: tuple[int, int] | None  # as vLLM's platform gives it
    config: dict[str, Any]  # vLLM's config: each plain value, by its dotted name
    kernels: dict[str, bool] = field(default_factory=dict)  # whether vLLM found each optional library
    peers: tuple["Peer", ...] = ()
    image: ImageLayout | None = None  # of a twin that has a processor
    source: Path | None = None  # of the vLLM that it imported
    platform_plugin: str | None = None  # by name, if vLLM's platform comes from one
    unrun_changes: tuple[str, ...] = ()  # a checkout's changed functions that the virtual GPU replaces


@dataclass(frozen=True)
class Peer:
    """Another engine of the same case, as it was built."""

    name: str
    spec: EngineSpec
    resolved: Resolved
    stages: list[list[State]]
    core: CoreState


@dataclass(frozen=True)
class Built:
    """All that is known of an engine that has started."""

    snapshot: Snapshot
    resolved: Resolved
    device: Device


@dataclass(frozen=True)
class Rounding:
    """How the reference rounds what attention is given, to follow a quantised cache."""

    cache: str  # a kv_cache_dtype
    has_fp8_query: bool = False


class Engine(Protocol):
    """Any call may raise EngineDownError or SetupError. Once the engine is lost, each later call does."""

    device: Device | None  # None until it is placed
    arguments: dict[str, Any]  # those for `vllm.LLM`, once it is being started
    crash: Finding | None  # how it went down, if vLLM was at fault

    def start(self) -> Resolved:
        """It may also raise RefusedError or NotRunError."""

    def stages(self) -> list[list[State]]:
        """Each rank's snapshots in order, as far as it came."""

    def core(self) -> CoreState: ...

    def not_covered(self) -> list[str]:
        """The limits of what the probe sees in this engine."""

    def run(self, workload: Workload, mode: Mode) -> Trace: ...

    def take_ledger_findings(self) -> list[Finding]:
        """Those made since the last call. They outlive a crash."""

    def history(self, finding: Finding) -> list[Event]:
        """Of the latest run, in the engine and the rank that the finding is about.

        For wrong logprobs it is that of their workload's latest run under the ledger.
        """

    def stop_at(self, finding: Finding, step: int | None) -> None:
        """In a debugger: at that step of the next run, or else at once."""

    def take_new_lines(self) -> list[str]:
        """Those of vLLM that its core's process has run for the first time. The first call starts to look."""

    def prefill(self, completions: list[Completion]) -> list[Logprobs]:
        """The logprobs of the same tokens, from one cold prefill of each request alone."""

    def reference(
        self, completions: list[Completion], dtype: str = "float32", rounding: Rounding | None = None
    ) -> list[Logprobs]:
        """The logprobs of the same tokens, from transformers."""

    def run_function(self, place: Place, function: Callable[[Any], Any]) -> list[Any]:
        """One result from each process that it runs in."""

    def encode(self, text: str) -> list[int]: ...

    def begin_gsm8k(self, settings: Gsm8k, rows: Rows) -> Evaluation:
        """Starts afresh, with no question answered."""

    def answer_gsm8k(self, count: int) -> Evaluation:
        """Answers more questions, up to `count` in all."""

    def has_fault_fired(self) -> bool: ...

    def close(self, keep_in: Path | None = None) -> None:
        """`keep_in` gets its log and snapshots."""
