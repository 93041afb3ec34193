"""What a check works with: one started engine, and what has been run on it."""

import contextlib
import functools
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from pytest_kvguard.checks import events, hits, reasons, sizing, story
from pytest_kvguard.checks.story import block_map
from pytest_kvguard.domain.ask import Ask, RunSettings
from pytest_kvguard.domain.dependencies import with_cause_of_stall, with_causes
from pytest_kvguard.domain.engine import Built, Engine
from pytest_kvguard.domain.findings import EngineDownError, Finding
from pytest_kvguard.domain.history import BlockMap
from pytest_kvguard.domain.schedule import Activity, Completion, Logprobs, Mode, Sizes, Trace, Workload
from pytest_kvguard.domain.spec import EngineSpec
from pytest_kvguard.models import families, store
from pytest_kvguard.models.twins import manifest
from pytest_kvguard.workloads import demands

_LARGEST_FOR_TRANSFORMERS = 1 << 30  # bytes of weights


@dataclass
class Run:
    """A workload that was run, and what was found."""

    workload: Workload
    completions: list[Completion]
    findings: list[Finding]
    trace: Trace | None = None  # None if the engine went down
    references: list[Logprobs] = field(default_factory=list)
    missed_aim: str | None = None  # why it did not test what it aims at, if vLLM is not to blame
    block_map: BlockMap | None = None
    mode: Mode = "ledger"


@dataclass(frozen=True)
class Calibration:
    """How far logprobs move by rounding alone, and by one lost write."""

    noise: float
    signal: float


@contextlib.contextmanager
def timed(timings: dict[str, float], name: str) -> Iterator[None]:
    started = time.monotonic()
    try:
        yield
    finally:
        timings[name] = round(timings.get(name, 0) + time.monotonic() - started, 3)


@dataclass
class Examination:
    """Shared by all the checks and tests of one case."""

    spec: EngineSpec
    engine: Engine
    built: Built
    settings: RunSettings
    rerun: str = ""  # the command that runs this case alone
    timings: dict[str, float] = field(default_factory=dict)
    runs: dict[str, Run] = field(default_factory=dict)  # of the general workloads, each of which runs once
    activity: Activity = field(default_factory=Activity)  # all that the engine has done so far
    origins: dict[Finding, Run] = field(default_factory=dict)  # the run that each was found in
    prefill_noise: float | None = None
    calibrations: dict[bool, Calibration] = field(default_factory=dict)  # by whether the reference is cold

    def __post_init__(self) -> None:
        self.model = families.describe(self.spec.model)

    @functools.cached_property
    def sizes(self) -> Sizes:
        return sizing.sizes(self.spec, self.model, self.built)

    def compares_with_cold_prefill(self, ask: Ask) -> bool:
        if ask.reference != "auto":
            return ask.reference == "cold-prefill"
        if self.model.is_twin:
            return not manifest.read(store.own_folder(self.spec)).has_reference
        if self.model.is_generated:
            return False
        return not 0 < store.weight_bytes(store.folder(self.spec.model)) < _LARGEST_FOR_TRANSFORMERS

    def ledger_findings(self, workload: str) -> list[Finding]:
        """Those made since the last call."""
        new = self.engine.take_ledger_findings()
        return self.told([finding.model_copy(update={"workload": workload}) for finding in new])

    def keep(self, run: Run, findings: list[Finding]) -> None:
        """So that the report, the debugger and the reproducer can go back to that run."""
        self.origins |= dict.fromkeys(findings, run)

    def told(self, findings: list[Finding]) -> list[Finding]:
        return [story.told(finding, self.engine.history(finding)) for finding in findings]

    def _ended(self, run: Run) -> Run:
        self.keep(run, run.findings)
        maps = (block_map.around(each, self.engine.history(each)) for each in run.findings if each.history)
        run.block_map = next(filter(None, maps), None)
        return run

    def run(self, workload: Workload, mode: Mode = "ledger") -> Run:
        """Its findings are the ledger's, the workload's own, and a crash."""
        demands.require_possible(workload, self.sizes)
        try:
            trace = self.engine.run(workload, mode)
        except EngineDownError as error:
            found = self.ledger_findings(workload.name)
            return self._ended(Run(workload, [], [*found, with_causes(error.finding, found)]))
        if mode != "dry":
            trace.activity.events.update(events.observed(trace, self.sizes, workload))
            self.activity += trace.activity
        findings = self.ledger_findings(workload.name)
        endings = [with_cause_of_stall(each, findings) for each in events.check(workload, trace, self.sizes)]
        findings += self.told(endings + hits.check(workload, trace, self.sizes))
        findings += reasons.check(workload, trace, self.sizes)
        return self._ended(Run(workload, trace.completions, findings, trace, mode=mode))
