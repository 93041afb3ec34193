"""Counts a hunt's finds by their cause, and shrinks and saves the first of each."""

import collections
import hashlib
import re
from pathlib import Path

from pytest_kvguard.domain.findings import Finding
from pytest_kvguard.domain.schedule import Workload
from pytest_kvguard.fuzz import finds
from pytest_kvguard.fuzz.causes import Cause
from pytest_kvguard.fuzz.shrink import Settings, shrink_settings
from pytest_kvguard.report.text import printable
from pytest_kvguard.tools.bench import Bench


class Keeper:
    def __init__(self, folder: Path, bench: Bench) -> None:
        self.found: collections.Counter[Cause] = collections.Counter()  # on how many engines
        self._folder, self._bench = folder / "finds", bench

    def path(self, cause: Cause) -> Path:
        words = re.sub(r"[^a-z0-9]+", "-", cause.name.lower().rpartition("/")[2])[:50].strip("-")
        return self._folder / f"{words}-{hashlib.sha256(cause.name.encode()).hexdigest()[:6]}.json"

    def keep(self, settings: Settings, workload: Workload, cause: Cause, finding: Finding) -> None:
        self.found[cause] += 1
        if self.path(cause).exists():
            return
        self._save(settings, workload, cause, finding)  # at once, in case the hunt is stopped
        print(printable(f"{'Known' if cause.is_known else 'NEW'}: {cause.name}"), flush=True)
        workload = self._bench.shrunk(settings, workload, cause, finding)
        settings = shrink_settings(settings, lambda each: cause in self._bench.on_new_engine(each, workload))
        if smallest := self._bench.on_new_engine(settings, workload).get(cause):
            self._save(settings, workload, cause, smallest)

    def _save(self, settings: Settings, workload: Workload, cause: Cause, finding: Finding) -> None:
        finds.Find(finding=str(finding), **finds.fields(settings, workload)).write(self.path(cause))
