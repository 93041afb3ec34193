"""`kvguard hunt`: the fuzzer over engines as well as schedules."""

import collections
import contextlib
import hashlib
import random
import re
import shlex
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from pytest_kvguard.checks import fuzz
from pytest_kvguard.checks.examination import Examination, Run
from pytest_kvguard.checks.logprobs import comparison
from pytest_kvguard.domain.ask import Ask, RunSettings
from pytest_kvguard.domain.errors import NotRunError, RefusedError, SetupError
from pytest_kvguard.domain.findings import EngineDownError, Finding
from pytest_kvguard.domain.result import Result
from pytest_kvguard.domain.schedule import Mode, Request, Workload
from pytest_kvguard.domain.settings import KnownFailure
from pytest_kvguard.fuzz import causes, configurations, finds, variations
from pytest_kvguard.fuzz.causes import Cause
from pytest_kvguard.fuzz.corpus import Corpus
from pytest_kvguard.fuzz.search import Search
from pytest_kvguard.fuzz.shrink import Settings, shrink, shrink_settings
from pytest_kvguard.matrix import standing_bugs, suite
from pytest_kvguard.matrix.case import Case
from pytest_kvguard.models import families
from pytest_kvguard.report.text import first_line, printable
from pytest_kvguard.session.examiner import Examiner
from pytest_kvguard.support import installation
from pytest_kvguard.tools.engines import EngineMaker

_ENGINE_SECONDS = 5.0  # since it last showed something new
_LONGEST_ENGINE_SECONDS = 15.0
_RECENT_ENTRIES = 200
_TRIES_WITH_A_NEW_ENGINE = 12
_ANY_REQUEST = Workload("start", [Request(name="any", prompt=[3, 4, 5], max_tokens=2)])


def known_bugs() -> list[KnownFailure]:
    """A suite's known failure counts here only if it names more than a rule, as its case is not this one."""
    listed = [bug for table in suite.load("nightly").tables for bug in table.known_failure]
    release = installation.vllm_release()
    precise = [bug for bug in listed if (bug.facts or bug.message) and bug.applies_to(release)]
    return [*standing_bugs.in_this_release(), *precise]


class Hunt:
    def __init__(
        self, folder: Path, make_engine: EngineMaker, settings: RunSettings, models: Sequence[str]
    ) -> None:
        self._folder, self._make_engine, self._settings = folder, make_engine, settings
        if others := [name for name in models if not families.describe(name).is_generated]:
            raise SetupError(
                f"A hunt takes tiny models and twins, and {others[0]!r} is neither. Try twin:NAME."
            )
        self._models = models or configurations.MODELS
        self._corpus, self._known = Corpus(folder), known_bugs()
        # The same seed goes another way once the corpus has grown.
        self._random = random.Random(f"hunt {settings.seed} {len(self._corpus.entries)}")
        self.found: collections.Counter[Cause] = collections.Counter()  # on how many engines
        self.unusable: collections.Counter[str] = collections.Counter()  # engines, by why they were
        self.engines = self.schedules = 0

    def run(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            settings = self._next_settings()
            try:
                for workload, mode, finding in self._search(settings, min(left, _LONGEST_ENGINE_SECONDS)):
                    self._keep(settings, workload, mode, finding)
            except (NotRunError, RefusedError, SetupError) as reason:
                self.unusable[re.sub(r"\d+", "_", first_line(str(reason)))[:100]] += 1

    def summary(self) -> str:
        signs, entries = len(self._corpus.signs), len(self._corpus.entries)
        lines = [
            f"{self.schedules:,} schedules on {self.engines:,} engines, vLLM {installation.version('vllm')}.",
            f"The corpus has {entries:,} entries, which show {signs:,} lines and states.",
        ]
        lines += [
            f"{count} engines were of no use: {reason}" for reason, count in self.unusable.most_common()
        ]
        for cause, count in sorted(self.found.items(), key=lambda item: item[0].is_known):
            lines.append(f"{'Known' if cause.is_known else 'NEW'}, on {count} engines: {cause.name}")
            lines.append(f"  pytest -p kvguard --kvguard-replay {shlex.quote(str(self._path(cause)))}")
        return printable("\n".join(lines))

    def _next_settings(self) -> Settings:
        """The corpus's entries steer it to engines like those that have shown something new."""
        rng, entries = self._random, self._corpus.entries[-_RECENT_ENTRIES:]
        earlier = [entry.case for entry in entries if entry.case["model"] in self._models]
        if not earlier or rng.random() < 0.5:
            return configurations.draw(rng, self._models)
        distinct = list({repr(settings): settings for settings in earlier}.values())
        settings = rng.choice(distinct)
        return settings if rng.random() < 0.2 else configurations.varied(settings, rng)

    @contextlib.contextmanager
    def _examiner(self, settings: Settings) -> Iterator[Examiner]:
        """If it goes down as it starts, its record says how."""
        case = Case(**settings)
        examiner = Examiner(case.spec, [case.ask], self._make_engine(case, self._settings), self._settings)
        with contextlib.closing(examiner):
            with contextlib.suppress(EngineDownError):
                examiner.start()
            yield examiner

    def _search(self, settings: Settings, seconds: float) -> list[tuple[Workload, Mode, Finding]]:
        """The first schedule to show each cause."""
        shown: dict[Cause, tuple[Workload, Mode, Finding]] = {}
        with self._examiner(settings) as examiner:
            self.engines += 1
            if finding := causes.nearest(examiner.record.findings):
                shown[self._cause(finding, settings)] = _ANY_REQUEST, "ledger", finding
            if not examiner.has_started:
                return list(shown.values())
            examination, started = examiner.examination, time.monotonic()
            search = Search(examination.sizes, self._random.random(), self._corpus.schedules_for(settings))
            last_news = started
            for tried, mode, signs in fuzz.attempts(examination, search):
                self.schedules += 1
                if self._corpus.offer(settings, tried.workload, signs):
                    last_news = time.monotonic()
                    if mode == "ledger":
                        tried.findings += _wrong_logprobs(examination, tried)
                if finding := causes.nearest(tried.findings):
                    shown.setdefault(self._cause(finding, settings), (tried.workload, mode, finding))
                is_stuck = any(each.rule in fuzz.LEAVE_IT_STUCK for each in tried.findings)
                if is_stuck or time.monotonic() > min(started + seconds, last_news + _ENGINE_SECONDS):
                    break
        return list(shown.values())

    def _keep(self, settings: Settings, workload: Workload, mode: Mode, finding: Finding) -> None:
        """The first find of each cause is shrunk and saved. A dry one counts once a full engine shows it."""
        cause = self._cause(finding, settings)
        if mode == "dry" and not self._shows(settings, workload, cause):
            return
        self.found[cause] += 1
        if self._path(cause).exists():
            return
        finds.Find(finding=str(finding), **finds.fields(settings, workload)).write(self._path(cause))
        print(printable(f"{'Known' if cause.is_known else 'NEW'}: {cause.name}"), flush=True)
        workload = self._shrunk(settings, workload, finding, cause)
        settings = shrink_settings(settings, lambda simpler: bool(self._shows(simpler, workload, cause)))
        if smallest := self._shows(settings, workload, cause):
            finds.Find(finding=str(smallest), **finds.fields(settings, workload)).write(self._path(cause))

    def _shrunk(self, settings: Settings, workload: Workload, finding: Finding, cause: Cause) -> Workload:
        if finding.check == "engine" or finding.rule in fuzz.LEAVE_IT_STUCK:
            return shrink(
                workload, lambda each: bool(self._shows(settings, each, cause)), _TRIES_WITH_A_NEW_ENGINE
            )
        with self._examiner(settings) as examiner:
            if not examiner.has_started:
                return workload
            examination = examiner.examination
            return shrink(
                workload,
                lambda each: bool(self._shown_on(examination, settings, each, cause)),
                block_size=examination.sizes.block_size,
            )

    def _shows(self, settings: Settings, workload: Workload, cause: Cause) -> Finding | None:
        """On a new engine."""
        with contextlib.suppress(NotRunError, RefusedError, SetupError), self._examiner(settings) as examiner:
            if finding := self._among(examiner.record.findings, settings, cause):
                return finding
            if examiner.has_started:
                return self._shown_on(examiner.examination, settings, workload, cause)
        return None

    def _shown_on(
        self, examination: Examination, settings: Settings, workload: Workload, cause: Cause
    ) -> Finding | None:
        if examination.engine.crash or not variations.is_valid(workload, examination.sizes):
            return None
        tried = examination.run(workload)
        if cause.name.startswith("matches-reference"):
            tried.findings += _wrong_logprobs(examination, tried)
        return self._among(tried.findings, settings, cause)

    def _among(self, findings: list[Finding], settings: Settings, cause: Cause) -> Finding | None:
        return next((each for each in findings if self._cause(each, settings) == cause), None)

    def _cause(self, finding: Finding, settings: Settings) -> Cause:
        return causes.of(finding, self._known, settings["backend"])

    def _path(self, cause: Cause) -> Path:
        words = re.sub(r"[^a-z0-9]+", "-", cause.name.lower().rpartition("/")[2])[:50].strip("-")
        return self._folder / "finds" / f"{words}-{hashlib.sha256(cause.name.encode()).hexdigest()[:6]}.json"


def _wrong_logprobs(examination: Examination, tried: Run) -> list[Finding]:
    result = Result()
    try:
        comparison.compare(examination, Ask(), tried, result)
    except EngineDownError as error:
        return [error.finding]
    return result.findings
