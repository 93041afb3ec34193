"""`request-is-forgotten`, in a worker."""

from collections.abc import Callable, Iterator
from typing import Any

from pytest_kvguard.domain.steps import Lapse
from pytest_kvguard.inside.probe.bookkeeping.leftovers import GRACE_STEPS, ids_in
from pytest_kvguard.inside.request_ids import request_name
from pytest_kvguard.support.patching import around, attributes

_DEEPEST_PART = 2
_PARTS = "vllm.v1.worker."  # and not a connector, which may hold a request until its transfer ends


class Leftovers:
    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self._step = 0
        self._ended_at: dict[str, int] = {}  # by request id

    def follow(self) -> None:
        around(self._worker, "execute_model", self._execute)

    def begin(self) -> None:
        self._ended_at = {}

    def lapses(self) -> Iterator[Lapse]:
        ended = {each for each, step in self._ended_at.items() if step + GRACE_STEPS <= self._step}
        for where, container in _containers(self._worker.model_runner, "runner", _DEEPEST_PART):
            if kept := sorted(ended.intersection(ids_in(container))):
                name = request_name(kept[0])
                yield Lapse(
                    "request-is-forgotten", f"{where} still holds {name!r}, which ended long ago.", name
                )
                return

    def _execute(self, original: Callable[..., Any], output: Any, *args: Any, **kwargs: Any) -> Any:
        self._step += bool(output.num_scheduled_tokens)
        self._ended_at |= dict.fromkeys(output.finished_req_ids, self._step)
        for request_id in output.num_scheduled_tokens:  # an id may be used again
            self._ended_at.pop(request_id, None)
        return original(output, *args, **kwargs)


def _containers(owner: Any, where: str, depth: int) -> Iterator[tuple[str, Any]]:
    for name, value in attributes(owner).items():
        if isinstance(value, dict | set):
            yield f"{where}.{name}", value
        elif depth and type(value).__module__.startswith(_PARTS) and "connector" not in name:
            yield from _containers(value, f"{where}.{name}", depth - 1)
