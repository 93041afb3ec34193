"""What is asked: by one test of its engine, and by the command line of the whole run."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pytest_kvguard.domain.settings import Fuzz, Gsm8k, KnownFailure

DEFAULT_CHECKS = ("geometry", "ledger", "logprobs")
DEFAULT_WORKLOADS = "default"  # among named workloads, it stands for those that would run if none were named
SHAPES = "shapes"  # likewise, but for those in which blocks only change hands
LIMITS = ("token_budget", "timeout")
Required = bool | Literal["on-real-gpu", "if-present"]


@dataclass(frozen=True, kw_only=True)
class Ask:
    checks: tuple[str, ...] = DEFAULT_CHECKS
    workloads: tuple[str, ...] | None = None  # None is every general workload that applies
    workloads_left_out: tuple[str, ...] = ()  # named by its table, and replaced by --kvguard-workload
    waive: tuple[str, ...] = ()
    narrow: bool = False  # the test asserts one thing, and leaves the rest of the case to others
    required: Required = False
    needs_real_gpu: bool = False
    refused: bool = False
    token_budget: int | None = None
    timeout: float | None = None
    defaulted_limits: tuple[str, ...] = ()  # another table of this case left these to the default
    reference: str = "auto"
    gsm8k: Gsm8k = field(default_factory=Gsm8k)
    fuzz: Fuzz = field(default_factory=Fuzz)
    known_failures: tuple[KnownFailure, ...] = ()

    @property
    def named_workloads(self) -> tuple[str, ...]:
        """These are owed even where they do not fit."""
        return tuple(name for name in self.workloads or () if name not in (DEFAULT_WORKLOADS, SHAPES))

    @property
    def has_default_workloads(self) -> bool:
        return not self.workloads or DEFAULT_WORKLOADS in self.workloads

    @property
    def has_shapes(self) -> bool:
        return SHAPES in (self.workloads or ())

    def limit(self, name: str, default: float) -> float | None:
        """The one of `LIMITS` that was asked for, or None where the default holds."""
        asked: float | None = getattr(self, name)
        return None if asked and asked < default and name in self.defaulted_limits else asked

    def budget(self, default: int) -> float:
        return self.limit("token_budget", default) or default


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    device: str = "auto"
    fault: str | None = None
    fault_rank: int | None = None
    seed: int = 0
    timeout: float | None = None
    workers: int = 1
    waive: tuple[str, ...] = ()
    workloads: tuple[str, ...] = ()  # if any, only these are run
    pdb: bool = False
    gsm8k_data: Path | None = None
    gsm8k_cases: int = 1  # in the whole run, before any sharding
    baselines: Path = Path("kvguard-baselines")
    needs_baselines: bool = False
    update_baselines: bool = False
    finds: Path = Path("kvguard-finds")
