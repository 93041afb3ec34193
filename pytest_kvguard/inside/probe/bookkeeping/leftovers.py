"""`request-is-forgotten`. What is kept of an ended request leaks, and misleads the next one with its id."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from pytest_kvguard.domain.steps import Lapse
from pytest_kvguard.inside.request_ids import request_name
from pytest_kvguard.support.patching import after, attributes

GRACE_STEPS = 3  # the workers have yet to hear of an ending, and steps may be in flight


class Leftovers:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._step = 0
        self._last_seen: dict[str, int] = {}  # by request id
        after(scheduler, "schedule", self._note_requests)

    def begin(self) -> None:
        self._last_seen = {}

    def lapses(self) -> Iterator[Lapse]:
        ended = {each for each, step in self._last_seen.items() if step + GRACE_STEPS <= self._step}
        for owner in self._owners():
            for name, container in attributes(owner).items():
                if kept := sorted(ended.intersection(ids_in(container))):
                    request = request_name(kept[0])
                    message = f"{type(owner).__name__}.{name} still holds {request!r}, which ended long ago."
                    yield Lapse("request-is-forgotten", message, request=request)
                    return

    def _note_requests(self, _output: Any) -> None:
        self._step += 1
        for request_id, request in getattr(self._scheduler, "requests", {}).items():
            if not request.is_finished():
                self._last_seen[request_id] = self._step

    def _owners(self) -> list[Any]:
        scheduler, manager = self._scheduler, self._scheduler.kv_cache_manager
        encoder = getattr(scheduler, "encoder_cache_manager", None)
        return [scheduler, manager, manager.coordinator, *manager.coordinator.single_type_managers, encoder]


def ids_in(container: Any) -> Iterator[str]:
    """One that is kept in order may be a log of recent requests."""
    if isinstance(container, dict | set) and not isinstance(container, OrderedDict):
        ids = (getattr(each, "request_id", each) for each in container)
        yield from (each for each in ids if isinstance(each, str))
