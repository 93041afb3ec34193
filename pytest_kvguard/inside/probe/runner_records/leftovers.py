"""What a runner still holds after the scheduler has done with it, which is memory that nobody counts."""

from collections.abc import Callable, Iterator
from typing import Any

from pytest_kvguard.domain.steps import Lapse
from pytest_kvguard.inside.probe import notes
from pytest_kvguard.inside.probe.bookkeeping.leftovers import GRACE_STEPS, ids_in
from pytest_kvguard.inside.request_ids import request_name
from pytest_kvguard.support.patching import around, attributes

_DEEPEST_PART = 2
_PARTS = "vllm.v1.worker."  # and not a connector, which may hold a request until its transfer ends


class Leftovers:
    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self._step = 0
        self.begin()

    def follow(self) -> None:
        around(self._worker, "execute_model", self._execute)

    def begin(self) -> None:
        self._ended_at: dict[str, int] = {}  # by request id
        self._last_counted: dict[str, int] = {}  # by an image's hash

    def lapses(self) -> Iterator[Lapse]:
        # The first runner lets some of its records of requests lie, to no harm.
        if hasattr(self._worker.model_runner, "req_states"):
            yield from self._kept_requests()
        yield from self._kept_encoder_outputs()

    def _long_past(self, steps: dict[str, int]) -> set[str]:
        return {each for each, step in steps.items() if step + GRACE_STEPS <= self._step}

    def _kept_encoder_outputs(self) -> Iterator[Lapse]:
        cache = getattr(self._worker.model_runner, "encoder_cache", None)
        held = getattr(cache, "encoder_outputs", cache)  # the first runner's is a plain dict
        if isinstance(held, dict) and (kept := self._long_past(self._last_counted).intersection(held)):
            yield Lapse(
                "encoder-output-is-freed",
                f"The runner still holds {len(kept)} encoder outputs that the scheduler evicted long ago.",
            )

    def _kept_requests(self) -> Iterator[Lapse]:
        ended = self._long_past(self._ended_at)
        for where, container in _containers(self._worker.model_runner, "runner", _DEEPEST_PART):
            if kept := sorted(ended.intersection(ids_in(container))):
                name = request_name(kept[0])
                yield Lapse(
                    "request-is-forgotten", f"{where} still holds {name!r}, which ended long ago.", name
                )
                return

    def _execute(self, original: Callable[..., Any], output: Any, *args: Any, **kwargs: Any) -> Any:
        self._step += bool(output.num_scheduled_tokens)
        self._last_counted |= dict.fromkeys(notes.of(output).encoded, self._step)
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
