"""Names each kind of state that a request is seen in. The fuzzer keeps a schedule that brings a new one."""

import numpy as np

from pytest_kvguard.inside.ledger.cache import Cache
from pytest_kvguard.inside.ledger.requests import Request, Row


class Situations:
    """They leave out names, positions and counts, so that there are few of them."""

    def __init__(self, cache: Cache) -> None:
        self.seen: set[str] = set()
        self._cache = cache
        self._happened: list[tuple[str, int]] = []  # since the last step, each with its request's number
        self._fates: dict[int, str] = {}  # of requests that are not running
        self._stopped: set[str] = set()  # by name, since a resumed request may come back as a new one

    def note(self, what: str, request: Request) -> None:
        stage = "prefill" if request.settled < request.ran.prompt_length else "decode"
        self._happened.append((f"{what} in {stage}", request.number))
        self._fates[request.number] = what
        self._stopped.add(request.name)

    def step(self, rows: list[Row]) -> None:
        """Once the step's reads have been judged."""
        for row in rows:
            own = self._doing(row)
            self.seen.add(f"{own}, {self._edges(row)}")
            for what, number in self._happened:
                self.seen.add(
                    f"{own}, as {'an older' if number < row.request.number else 'a newer'} is {what}"
                )
            if not row.request.has_run_before:
                self.seen.update(f"{own}, on slots {source}" for source in self._sources(row.request))
            self._fates.pop(row.request.number, None)
        self._happened = []

    def _doing(self, row: Row) -> str:
        request, prompt = row.request, row.request.ran.prompt_length
        traits = {
            "starts": not request.has_run_before,
            "resumes": not request.has_run_before and request.name in self._stopped,
            "hits": not request.has_run_before and (request.cached or 0) > request.loaded,
            "loads": not request.has_run_before and request.loaded,
            "has failed to load": request.has_failed_load,
            "runs a chunk": row.positions.stop < prompt,
            "ends its prompt": row.positions.start < prompt <= row.positions.stop,
            "runs one token": len(row.positions) == 1,
            "runs drafts": request.drafts,
            "has an adapter": request.dependencies.adapter,
            "streams": request.dependencies.streams,
        }
        return " and ".join(trait for trait, holds in traits.items() if holds)

    def _edges(self, row: Row) -> str:
        size = max((group.block_size for group in self._cache.shadows), default=1)
        start, end = row.positions.start, row.positions.stop
        crossed = min((end - 1) // size - start // size, 2)
        return f"from {min(start % size, 2)} over {crossed} edges to {min(end % size, 2)}"

    def _sources(self, request: Request) -> set[str]:
        sources = set()
        for group, slots in request.holds.items():
            entries = self._cache.shadow(group).entries(slots)
            others = entries[entries["writer"] != request.number]
            if (others["step"] == self._cache.step).any():
                sources.add("of this step")
            for writer in np.unique(others["writer"]).tolist():
                sources.add(f"of one that is {self._fates.get(writer, 'running')}")
        return sources
