"""Starts engines, says what a schedule shows on one, and shrinks it. For hunts and reproducers."""

import contextlib
from collections.abc import Iterator

from pytest_kvguard.checks import events, fuzz, interruptions, standing_bugs
from pytest_kvguard.checks.examination import Examination, Run
from pytest_kvguard.checks.logprobs import comparison
from pytest_kvguard.domain.ask import Ask, RunSettings
from pytest_kvguard.domain.errors import NO_FAULT_OF_VLLM
from pytest_kvguard.domain.findings import EngineDownError, Finding, errors
from pytest_kvguard.domain.result import Result
from pytest_kvguard.domain.schedule import Workload
from pytest_kvguard.domain.settings import KnownFailure
from pytest_kvguard.fuzz import causes, known, variations
from pytest_kvguard.fuzz.causes import Cause
from pytest_kvguard.fuzz.shrink import Settings, shrink
from pytest_kvguard.matrix import suite
from pytest_kvguard.matrix.case import Case
from pytest_kvguard.session.examiner import Examiner
from pytest_kvguard.support import installation
from pytest_kvguard.tools.engines import EngineMaker
from pytest_kvguard.workloads import demands

# Known failures of tables that set these are left out: on another engine, that finding would be a new bug.
_PART_OF_THE_CAUSE = {"hf_overrides", "pipeline_parallel_size", "video_pruning_rate", "kv_transfer_config"}
_TRIES_WITH_A_NEW_ENGINE = 12
Shown = dict[Cause, Finding]


def known_bugs() -> list[KnownFailure]:
    """A suite's known failure counts here only if it names more than a rule, as its case is not this one."""
    tables = [table for table in suite.load("nightly").tables if not table.engine.keys() & _PART_OF_THE_CAUSE]
    listed = [bug for table in tables for bug in table.known_failure]
    release = installation.vllm_release()
    precise = [bug for bug in listed if (bug.facts or bug.message) and bug.applies_to(release)]
    return [*standing_bugs.in_this_release(), *precise]


class Bench:
    def __init__(self, make_engine: EngineMaker, settings: RunSettings) -> None:
        self._make_engine, self._settings, self._known = make_engine, settings, known_bugs()
        self._release = installation.vllm_release()

    @contextlib.contextmanager
    def examiner(self, settings: Settings) -> Iterator[Examiner]:
        """If it goes down as it starts, its record says how."""
        case = Case(**settings)
        examiner = Examiner(case.spec, [case.ask], self._make_engine(case, self._settings), self._settings)
        with contextlib.closing(examiner):
            with contextlib.suppress(EngineDownError):
                examiner.start()
            yield examiner

    def causes_of(self, findings: list[Finding], settings: Settings) -> Shown:
        if not findings:
            return {}
        nearest, bugs = causes.nearest(findings), self._bugs_on(settings)
        return {causes.of(each, bugs, settings["backend"]): each for each in reversed(nearest)}

    def _bugs_on(self, settings: Settings) -> list[KnownFailure]:
        own = known.on_engine(Case(**settings).spec)
        return [*self._known, *(bug for bug in own if bug.applies_to(self._release))]

    def known_in(self, settings: Settings, workload: Workload) -> set[str]:
        """The links of the known bugs that any check shows, on a new engine."""
        with self.examiner(settings) as examiner:
            found = list(examiner.record.findings)
            if examiner.has_started:
                tried = examiner.examination.run(workload)
                found += _findings(examiner.examination, tried, compares=bool(tried.trace))
        return {bug.link for bug in self._bugs_on(settings) if any(map(bug.explains, errors(found)))}

    def on_new_engine(self, settings: Settings, workload: Workload) -> Shown:
        with contextlib.suppress(*NO_FAULT_OF_VLLM), self.examiner(settings) as examiner:
            at_start = self.causes_of(examiner.record.findings, settings)
            return at_start | (self.on(examiner, settings, workload) if examiner.has_started else {})
        return {}

    def replay(self, examiner: Examiner, settings: Settings, workload: Workload) -> Shown:
        """Of a find's own workload. If this engine cannot run that, a SetupError says why."""
        examination = examiner.examination
        if examination.engine.crash:
            return {}
        demands.require_valid(workload, examination.sizes, events.EVENTS)
        return self._shown_by(examination.run(workload), examination, settings, compares=True)

    def on(self, examiner: Examiner, settings: Settings, workload: Workload, compares: bool = True) -> Shown:
        """Of a candidate, which shows nothing if it might fail on any vLLM."""
        examination, sizes = examiner.examination, examiner.examination.sizes
        if examination.engine.crash or not variations.is_valid(workload, sizes, may_be_refused=True):
            return {}
        tried = examination.run(workload)
        # After a crash no trace shows whether each interruption met a request.
        has_met = tried.trace and interruptions.have_happened(workload, tried.trace)
        if workload.interruptions and not has_met:
            return {}
        return self._shown_by(tried, examination, settings, compares)

    def _shown_by(self, tried: Run, examination: Examination, settings: Settings, compares: bool) -> Shown:
        return self.causes_of(_findings(examination, tried, compares and not tried.findings), settings)

    def shrunk(self, settings: Settings, workload: Workload, cause: Cause, finding: Finding) -> Workload:
        compares = finding.check == "logprobs"
        if finding.check == "engine" or finding.rule in fuzz.LEAVE_IT_STUCK:
            return shrink(
                workload, lambda each: cause in self.on_new_engine(settings, each), _TRIES_WITH_A_NEW_ENGINE
            )
        with contextlib.suppress(*NO_FAULT_OF_VLLM), self.examiner(settings) as examiner:
            return shrink(
                workload,
                lambda each: cause in self.on(examiner, settings, each, compares),
                block_size=examiner.examination.sizes.block_size,
            )
        return workload


def _findings(examination: Examination, tried: Run, compares: bool) -> list[Finding]:
    result = Result()
    if compares:
        compare(examination, tried, result)
    return tried.findings + result.findings


def compare(examination: Examination, tried: Run, result: Result) -> None:
    try:
        comparison.compare(examination, Ask(), tried, result)
    except EngineDownError as error:
        result.findings.append(error.finding)
