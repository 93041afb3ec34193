"""Meets each mutant with every case that reaches it, in few runs. A run costs an import of vLLM."""

import dataclasses
import json
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from editing.copies import SURVIVED, UNREACHED, Ending
from editing.mutants import Mutant

# Makes all those edits, and runs those cases up to the first red one.
Run = Callable[[Sequence[Mutant], Sequence[str]], Ending]


class Campaign:
    """A mutant is caught only by a run in which it is the one edit. Threads may share a campaign."""

    def __init__(self, reaching: Mapping[Mutant, Sequence[str]], run: Run, log: Path) -> None:
        """It goes on from what `log` holds."""
        self._reaching, self._run, self._log = reaching, run, log
        self._survived: defaultdict[str, set[str]] = defaultdict(set)
        self._caught: dict[str, Ending] = {}
        self._lock = threading.Lock()
        log.touch()
        for entry in map(json.loads, log.read_text(encoding="utf-8").splitlines()):
            self._note(entry["mutants"], Ending(**entry["ending"]))

    def try_alone(self, mutant: Mutant) -> None:
        """On its first case, where half of all mutants die."""
        for case in self._reaching[mutant][:1]:
            if self._awaits(mutant, case):
                self._try([mutant], [case])

    def try_together(self, cases: Sequence[str]) -> None:
        while waiting := self._waiting_for(cases):
            pool = _apart(waiting)
            due = [case for case in cases if any(self._awaits(mutant, case) for mutant in pool)]
            ending = self._try(pool, due)
            if ending.outcome != SURVIVED:
                self._narrow(pool, ending.case)

    def endings(self) -> dict[Mutant, Ending]:
        return {
            mutant: self._caught.get(mutant.id, Ending(SURVIVED if cases else UNREACHED))
            for mutant, cases in self._reaching.items()
        }

    def _narrow(self, suspects: Sequence[Mutant], case: str) -> None:
        """By halves, until one is caught or all are cleared."""
        while suspects := [mutant for mutant in suspects if self._awaits(mutant, case)]:
            half = suspects[: max(len(suspects) // 2, 1)]
            if self._try(half, [case]).outcome != SURVIVED:
                suspects = half

    def _waiting_for(self, cases: Sequence[str]) -> list[Mutant]:
        return [mutant for mutant in self._reaching if any(self._awaits(mutant, case) for case in cases)]

    def _awaits(self, mutant: Mutant, case: str) -> bool:
        is_settled = mutant.id in self._caught or case in self._survived[mutant.id]
        return case in self._reaching[mutant] and not is_settled

    def _try(self, mutants: Sequence[Mutant], cases: Sequence[str]) -> Ending:
        ending, ids = self._run(mutants, cases), [mutant.id for mutant in mutants]
        with self._lock, self._log.open("a", encoding="utf-8") as file:
            print(json.dumps({"mutants": ids, "ending": dataclasses.asdict(ending)}), file=file)
            self._note(ids, ending)
        return ending

    def _note(self, ids: Sequence[str], ending: Ending) -> None:
        for each in ids:
            self._survived[each].update(ending.green)
        if ending.outcome != SURVIVED and len(ids) == 1:
            self._caught[ids[0]] = ending


def _apart(mutants: Sequence[Mutant]) -> list[Mutant]:
    """At most one for each function, where an edit most easily hides another."""
    return list({(mutant.file, mutant.function_lines): mutant for mutant in mutants}.values())
