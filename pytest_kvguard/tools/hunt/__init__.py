"""`kvguard hunt`: the fuzzer over engines as well as schedules."""

import collections
import random
import re
import shlex
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pytest_kvguard.checks import fuzz, ledger
from pytest_kvguard.checks.examination import Examination, Run
from pytest_kvguard.domain.ask import RunSettings
from pytest_kvguard.domain.errors import NO_FAULT_OF_VLLM, SetupError
from pytest_kvguard.domain.findings import Finding
from pytest_kvguard.domain.result import Result
from pytest_kvguard.domain.schedule import Request, Workload
from pytest_kvguard.fuzz import configurations
from pytest_kvguard.fuzz.causes import Cause
from pytest_kvguard.fuzz.corpus import Corpus
from pytest_kvguard.fuzz.search import Search
from pytest_kvguard.fuzz.shrink import Settings
from pytest_kvguard.models import families
from pytest_kvguard.report.text import first_line, printable
from pytest_kvguard.support import installation
from pytest_kvguard.tools.bench import Bench, compare
from pytest_kvguard.tools.engines import EngineMaker
from pytest_kvguard.tools.hunt.keeper import Keeper

_ENGINE_SECONDS = 5.0  # since it last showed something new
_LONGEST_ENGINE_SECONDS = 15.0
_RECENT_ENTRIES = 200
_ANY_REQUEST = Workload("start", [Request(name="any", prompt=[3, 4, 5], max_tokens=2)])


@dataclass
class _Attempt:
    workload: Workload
    findings: list[Finding]
    signs: set[str] = field(default_factory=set)
    is_dry: bool = False


class Hunt:
    def __init__(
        self, folder: Path, make_engine: EngineMaker, settings: RunSettings, models: Sequence[str]
    ) -> None:
        if others := [name for name in models if not families.describe(name).is_generated]:
            raise SetupError(f"A hunt takes tiny models and twins, and not {others[0]!r}. Try twin:NAME.")
        self._models, self._corpus = models or configurations.MODELS, Corpus(folder)
        self._bench = Bench(make_engine, settings)
        self._keeper = Keeper(folder, self._bench)
        # The same seed goes another way once the corpus has grown.
        self._random = random.Random(f"hunt {settings.seed} {len(self._corpus.entries)}")
        self.found = self._keeper.found
        self.given_up: collections.Counter[str] = collections.Counter()  # engines, by the reason
        self.engines = self.schedules = self.compared = 0

    def run(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            settings = self._next_settings()
            for cause, (attempt, finding) in self._search(settings, left).items():
                shown = {cause: finding}
                if attempt.is_dry:  # it counts only for what the full engine shows
                    shown = self._bench.on_new_engine(settings, attempt.workload)
                for confirmed, evidence in shown.items():
                    self._keeper.keep(settings, attempt.workload, confirmed, evidence)

    def summary(self) -> str:
        signs, entries = len(self._corpus.signs), len(self._corpus.entries)
        lines = [
            f"vLLM {installation.version('vllm')}: the ledger judged {self.schedules:,} schedules on "
            f"{self.engines:,} engines, and the reference {self.compared:,}.",
            f"The corpus has {entries:,} entries, which show {signs:,} lines and states.",
        ]
        lines += [f"{count} engines were given up: {why}" for why, count in self.given_up.most_common()]
        for cause, count in sorted(self.found.items(), key=lambda item: item[0].is_known):
            lines.append(f"{'Known' if cause.is_known else 'NEW'}, on {count} engines: {cause.name}")
            lines.append(f"  pytest -p kvguard --kvguard-replay {shlex.quote(str(self._keeper.path(cause)))}")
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

    def _search(self, settings: Settings, seconds: float) -> dict[Cause, tuple[_Attempt, Finding]]:
        """The first attempt to show each cause."""
        shown: dict[Cause, tuple[_Attempt, Finding]] = {}
        for attempt in self._attempts(settings, min(seconds, _LONGEST_ENGINE_SECONDS)):
            self._corpus.offer(settings, attempt.workload, attempt.signs)
            for cause, finding in self._bench.causes_of(attempt.findings, settings).items():
                shown.setdefault(cause, (attempt, finding))
        return shown

    def _attempts(self, settings: Settings, seconds: float) -> Iterator[_Attempt]:
        try:
            with self._bench.examiner(settings) as examiner:
                self.engines += 1
                yield _Attempt(_ANY_REQUEST, examiner.record.findings)
                if examiner.has_started:
                    yield from self._schedules(examiner.examination, settings, seconds)
        except NO_FAULT_OF_VLLM as reason:
            self.given_up[re.sub(r"\d+", "_", first_line(str(reason)))[:120]] += 1

    def _schedules(self, examination: Examination, settings: Settings, seconds: float) -> Iterator[_Attempt]:
        earlier = self._corpus.schedules_for(settings)
        search = Search(examination.sizes, self._random.random(), earlier)
        started = last_news = time.monotonic()
        for number, (tried, mode, signs) in enumerate(fuzz.attempts(examination, search)):
            if is_news := not signs <= self._corpus.signs:
                last_news = time.monotonic()
            compares = mode == "ledger" and (is_news or number <= len(earlier))
            result = self._judge(examination, tried, compares)
            yield _Attempt(tried.workload, tried.findings + result.findings, signs, mode == "dry")
            if gaps := [skip.reason for skip in result.skipped.values() if skip.state == "gap"]:
                raise SetupError(gaps[0])
            self.schedules += 1
            is_stuck = any(each.rule in fuzz.LEAVE_IT_STUCK for each in tried.findings)
            if is_stuck or time.monotonic() > min(started + seconds, last_news + _ENGINE_SECONDS):
                return

    def _judge(self, examination: Examination, tried: Run, compares: bool) -> Result:
        result = Result()
        if tried.trace and not tried.findings:
            ledger.account(examination, tried.trace.activity, result)
            if compares:
                compare(examination, tried, result)
                self.compared += 1
        return result
