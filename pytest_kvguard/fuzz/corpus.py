"""The folder in which a hunt keeps, from night to night, each scenario that was first to show something."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pytest_kvguard.domain.schedule import Workload
from pytest_kvguard.fuzz import finds
from pytest_kvguard.support import files


class Entry(finds.Scenario):
    """The stored format."""

    signs: list[str]  # lines of vLLM and states of the ledger that no earlier entry showed


class Corpus:
    """Several hunts may share one, since an entry is a file that is written once."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder / "corpus"
        paths = sorted(self._folder.glob("*.json"))
        self.entries = [files.parse(Entry, files.read_text(path), path) for path in paths]
        self.signs = {sign for entry in self.entries for sign in entry.signs}

    def offer(self, settings: dict[str, Any], workload: Workload, signs: Iterable[str]) -> None:
        """It is kept if it showed anything new."""
        if not (new := sorted(set(signs) - self.signs)):
            return
        entry = Entry(signs=new, **finds.fields(settings, workload))
        entry.write(self._folder / f"{hashlib.sha256(repr(new).encode()).hexdigest()[:16]}.json")
        self.entries.append(entry)
        self.signs.update(new)

    def schedules_for(self, settings: dict[str, Any]) -> list[Workload]:
        return [entry.workload("fuzz, from the corpus") for entry in self.entries if entry.case == settings]
