"""Chooses the next schedule. One that shows a new line of vLLM or a new state of the ledger is kept."""

import random
from collections.abc import Iterable, Sequence

from pytest_kvguard.domain.schedule import Sizes, Workload
from pytest_kvguard.fuzz import scenarios, variations

_VARIED_SHARE = 0.7


class Search:
    """For one engine. It first tries the `earlier` schedules that suit it."""

    def __init__(self, sizes: Sizes, seed: object, earlier: Sequence[Workload] = ()) -> None:
        self._sizes, self._seed = sizes, seed
        self._random = random.Random(f"search {seed}")
        self._earlier = [workload for workload in earlier if variations.is_valid(workload, sizes)]
        self._shown_by: dict[str, Workload] = {}  # each sign, with the last schedule to show it
        self._times: dict[str, int] = {}

    def schedule(self, number: int) -> Workload:
        name = f"{self._seed}.{number}"
        if self._earlier:
            return self._earlier.pop()
        if not self._times or self._random.random() > _VARIED_SHARE:
            return scenarios.schedule(self._sizes, name)
        # The rarer a sign, the less of what lies near it has been tried.
        weights = [times**-2 for times in self._times.values()]
        (sign,) = self._random.choices(list(self._times), weights)
        self._times[sign] += 1
        return variations.varied(self._shown_by[sign], self._sizes, name)

    def learn(self, workload: Workload, signs: Iterable[str]) -> None:
        for sign in signs:
            self._shown_by[sign] = workload
            self._times[sign] = self._times.get(sign, 0) + 1
