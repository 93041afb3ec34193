"""Carries out one case's checks on its engine, and keeps the record. It knows nothing of pytest."""

import contextlib
import functools
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from pytest_kvguard import checks
from pytest_kvguard.checks import features, geometry, standing_bugs
from pytest_kvguard.checks.examination import Examination, Run, timed
from pytest_kvguard.domain import subjects, verdict
from pytest_kvguard.domain.ask import Ask, RunSettings
from pytest_kvguard.domain.coverage import Coverage
from pytest_kvguard.domain.engine import Built, Device, Engine, Peer, Resolved
from pytest_kvguard.domain.errors import NotRunError, RefusedError, SetupError
from pytest_kvguard.domain.findings import EngineDownError, Finding, errors
from pytest_kvguard.domain.record import CaseRecord, StageChanges
from pytest_kvguard.domain.result import Result
from pytest_kvguard.domain.snapshot import Snapshot, State
from pytest_kvguard.domain.spec import EngineSpec
from pytest_kvguard.domain.tally import Tally
from pytest_kvguard.domain.verdict import Verdict
from pytest_kvguard.matrix import axes
from pytest_kvguard.matrix.deployment import line
from pytest_kvguard.models import store, twins
from pytest_kvguard.models.twins import manifest
from pytest_kvguard.session import evidence
from pytest_kvguard.support import installation

__all__ = ["Examiner", "Run", "kernel_states"]  # an earlier release had Run here


class Examiner:
    """Findings and coverage go into one record, from which both the report and the outcome come."""

    def __init__(
        self, spec: EngineSpec, asks: Sequence[Ask], engine: Engine, settings: RunSettings, rerun: str = ""
    ) -> None:
        """`asks` are those of the tests that share the engine."""
        self.spec, self.engine, self._asks, self._settings = spec, engine, asks, settings
        self.record = CaseRecord(id=spec.id, axes=spec.axes, rerun=rerun)
        self.misbuilt: list[Finding] = []  # where the engine is not the one that its id describes
        self.compared: set[tuple[str, str]] = set()
        self.pending_files: dict[str, str] = {}
        self.tally = Tally(asks, settings.waive, bool(settings.workloads))
        self._examination: Examination | None = None
        self._has_check_served = False
        self._stopped_at: set[str] = set()  # causes
        self._started_at = time.monotonic()

    @property
    def has_started(self) -> bool:
        return self._examination is not None

    @property
    def examination(self) -> Examination:
        if self._examination is None:
            raise SetupError("This case has no engine, since vLLM refused it. Only `refusal` can be read.")
        return self._examination

    def start(self) -> None:
        """Raises RefusedError, NotRunError, SetupError or EngineDownError."""
        try:
            with timed(self.record.timings, "start"):
                resolved = self.engine.start()
        except RefusedError as error:
            self.record.refusal = str(error)
            raise
        except EngineDownError as error:
            cause = Result(findings=[error.finding])  # the geometry may say why it went down
            geometry.judge(self.engine.stages(), self.engine.core(), cause)
            self.note(cause.findings)
            raise
        finally:
            self.record.engine_arguments = line.table_without_secrets(self.engine.arguments)
            if device := self.engine.device:
                self.record.virtual, self.record.device = device.virtual, device.description
                self.record.stages = _stage_changes(self.engine.stages())
        self._take_stock(resolved)

    def _take_stock(self, resolved: Resolved) -> None:
        assert self.engine.device is not None
        built = Built(self._snapshot(), resolved, self.engine.device)
        record = self.record
        examination = Examination(self.spec, self.engine, built, self._settings, record.rerun, record.timings)
        self._examination = examination
        record.resolved = _resolved_values(built)
        record.kernels = kernel_states(resolved.kernels, built.device.virtual)
        record.unrun_changes = list(resolved.unrun_changes)
        if twins.source_of(self.spec.model) is not None:
            record.shrunk = manifest.read(store.own_folder(self.spec)).shrunk
        self.carry_out("geometry")
        owed = [subjects.axis(name) for name in axes.VERIFIERS]
        result, _ = self.examine("axes", owed, lambda result: axes.verify(self.spec, built, result))
        self.misbuilt = list(result.findings)
        for peer in resolved.peers:
            result, _ = self.examine(peer.name, [], functools.partial(_judge_peer, peer, built.device))
            self.misbuilt += errors(result.findings)
        self.examine("features", [], lambda result: features.account_at_start(self.spec, result))

    def _snapshot(self) -> Snapshot:
        ranks = self.engine.stages()
        if not ranks:
            raise SetupError("The probe saw no worker. Its snapshots need a local executor.")
        if not ranks[0][-1].groups:
            raise SetupError(f"{self.spec.model} has no KV cache, so there is nothing to check.")
        return _snapshot_of(ranks)

    def carry_out(self, name: str, ask: Ask | None = None) -> tuple[Result, Coverage]:
        """For the test that has this `ask`, or else for all of them."""
        check, examination, asked = checks.load(name), self.examination, ask or Ask()

        def work(result: Result) -> None:
            check.run(examination, asked, result)
            if subjects.check(name) not in result.skipped:
                result.saw(subjects.check(name), len(result.examined))

        owed = [subjects.check(name), *check.owes(examination, asked)]
        steps_before = examination.activity.steps
        try:
            with timed(self.record.timings, name):
                return self.examine(name, owed, work, ask)
        except NotRunError as reason:
            self.tally.leave_out(name, f"it was not run: {reason}")
            raise
        finally:
            self._has_check_served |= examination.activity.steps > steps_before

    def examine(
        self, name: str, owed: list[str], work: Callable[[Result], None], ask: Ask | None = None
    ) -> tuple[Result, Coverage]:
        """Keeps whatever `work` finds and covers, however it ends."""
        result = Result()
        try:
            work(result)
        except EngineDownError as error:
            result.findings += [*self.examination.ledger_findings(name), error.finding]
        except NotRunError:
            self._keep([], result, ask)
            raise
        except BaseException:  # a test may catch it, so what was left must show as a gap
            self._keep(owed, result, ask)
            raise
        covered = self._keep(owed, result, ask)
        if self._settings.pdb:
            self._stop_at(errors(result.findings))
        return result, covered

    def _stop_at(self, findings: list[Finding]) -> None:
        """The engine stops by itself at what its ledger finds, and at a crash."""
        stopped_in = {each.workload for each in self.record.findings if each.check == "ledger"}
        for finding in findings:
            if self.engine.crash or finding.cause in self._stopped_at or finding.workload in stopped_in:
                continue
            self._stopped_at.add(finding.cause)
            run = self.examination.origins.get(finding)
            step = finding.step or (finding.history[-1].step if finding.history else None)
            with contextlib.suppress(EngineDownError):  # the next call says so
                self.engine.stop_at(finding, step if run else None)
                if run and step:
                    self.engine.run(run.workload, "ledger")

    def _keep(self, owed: list[str], result: Result, ask: Ask | None) -> Coverage:
        record, covered = self.record, self.tally.add(owed, result, ask)
        record.coverage = self.tally.covered
        self.note(result.findings)
        for run in self.examination.runs.values():  # logprobs alone still runs under the ledger
            self.note(run.findings)
        record.notes = list(dict.fromkeys([*record.notes, *result.notes]))
        record.metrics |= result.metrics
        if result.logprobs and record.logprobs:
            record.logprobs.add(result.logprobs.tolerance, result.logprobs.by_position.items())
        elif result.logprobs:
            record.logprobs = result.logprobs
        self.compared |= result.compared
        self.pending_files |= result.files
        return covered

    def note(self, findings: list[Finding]) -> None:
        self.record.findings = list(dict.fromkeys([*self.record.findings, *findings]))

    def close(self, keep_in: Path | None = None) -> None:
        """Ends the engine. `keep_in` gets its log and snapshots."""
        if self._examination:
            self._note_what_is_left(self._examination)
        fault = self._settings.fault
        is_fault_idle = fault and self.has_started and not self.engine.has_fault_fired()
        self.engine.close(keep_in)
        self.record.seconds = round(time.monotonic() - self._started_at, 2)
        if is_fault_idle:
            raise SetupError(
                f"The fault {fault} changed nothing in this case, so it proves nothing. "
                "`kvguard faults` shows a case for each."
            )

    def _note_what_is_left(self, examination: Examination) -> None:
        """A test may have caught the exception that told of it."""
        self.note(self.engine.take_ledger_findings())
        has_told = any(finding.check == "engine" for finding in self.record.findings)
        if self.engine.crash and not has_told:
            self.note([self.engine.crash])
        self.record.not_covered = self.engine.not_covered()
        self.record.counts = {
            name: evidence.counts(run.trace) for name, run in examination.runs.items() if run.trace
        }
        self.tally.leave_out_unrun_workloads()
        activity, served = examination.activity, self._has_check_served
        self.examine(
            "features", [], lambda result: features.account_at_end(self.spec, activity, result, served)
        )

    def conclude(self, tests: Sequence[Verdict], excuses_known: bool = True) -> Verdict:
        """The case's outcome, from how each of its tests ended."""
        record, release = self.record, installation.vllm_release()
        known = [bug for ask in self._asks for bug in ask.known_failures if bug.applies_to(release)]
        known += standing_bugs.in_this_release()
        if not excuses_known:
            known = []
        expected = [finding for test in tests for finding in test.expected]
        if any(finding.check == "engine" for finding in errors(expected)):
            self.tally.waive_unfinished("a known failure ended the engine")
        record.coverage = self.tally.covered if self.has_started else Coverage()
        outcome = verdict.of_case(tests, record.findings, record.coverage, known, self.tally.is_narrow)
        record.outcome, record.reason = outcome.outcome, outcome.reason
        evidence.add_findings(
            record, self.spec, self._examination.origins if self._examination else {}, known
        )
        record.workloads = _workload_states(record.coverage)
        return outcome


def _snapshot_of(ranks: list[list[State]]) -> Snapshot:
    return Snapshot(**dict(ranks[0][-1]), ranks=[stages[-1] for stages in ranks], stages=ranks[0])


def _judge_peer(peer: Peer, device: Device, result: Result) -> None:
    """Its geometry and its axes, as for the case's first engine."""
    try:
        geometry.judge(peer.stages, peer.core, result)
        axes.verify(peer.spec, Built(_snapshot_of(peer.stages), peer.resolved, device), result)
    finally:
        result.findings = [finding.in_engine(peer.name) for finding in result.findings]


def _stage_changes(ranks: list[list[State]]) -> list[StageChanges]:
    changes = []
    for stages in ranks:
        before: dict[str, str] = {}
        for stage in stages:
            values = stage.values()
            changed = {where: value for where, value in values.items() if before.get(where) != value}
            changes.append(StageChanges(rank=stage.rank, stage=stage.stage, values=changed))
            before = values
    return changes


def _resolved_values(built: Built) -> dict[str, Any]:
    state = built.snapshot
    return {
        "backend": "+".join(state.backends),
        "block_size": state.first_attention_group.block_size,
        "kernel_block_size": state.kernel_block_size,
        "max_model_len": state.max_model_len,
        "num_blocks": state.num_blocks,
        "runner": state.runner,
        "graphs": state.graphs,
        "ranks": len(state.ranks),
        "dtype": built.resolved.dtype,
        "kv_cache_dtype": built.resolved.kv_cache_dtype,
    }


def _workload_states(covered: Coverage) -> dict[str, str]:
    return {
        subjects.name_of(subject): "ran" if state == "examined" else f"not run: {covered.reasons[subject]}"
        for subject, state in covered.states().items()
        if subjects.kind_of(subject) == "workload"
    }


def kernel_states(available: dict[str, bool], virtual: bool) -> dict[str, str]:
    present = "reference" if virtual else "available"
    return {library: present if is_there else "missing" for library, is_there in available.items()}
