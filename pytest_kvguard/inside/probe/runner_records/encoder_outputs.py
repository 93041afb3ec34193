"""`encoder-output-is-freed`. One that outlives the scheduler's record is memory that nobody counts."""

from collections.abc import Callable, Iterator
from typing import Any

from pytest_kvguard.domain.steps import Lapse
from pytest_kvguard.inside.probe import notes
from pytest_kvguard.inside.probe.bookkeeping.leftovers import GRACE_STEPS
from pytest_kvguard.support.patching import around


class EncoderOutputs:
    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self._step = 0
        self._last_counted: dict[str, int] = {}  # by an image's hash

    def follow(self) -> None:
        around(self._worker, "execute_model", self._execute)

    def begin(self) -> None:
        self._last_counted = {}

    def lapses(self) -> Iterator[Lapse]:
        cache = getattr(self._worker.model_runner, "encoder_cache", None)
        held = getattr(cache, "encoder_outputs", cache)  # the first runner's is a plain dict
        evicted = {each for each, step in self._last_counted.items() if step + GRACE_STEPS <= self._step}
        if isinstance(held, dict) and (kept := evicted.intersection(held)):
            yield Lapse(
                "encoder-output-is-freed",
                f"The runner still holds {len(kept)} encoder outputs that the scheduler evicted long ago.",
            )

    def _execute(self, original: Callable[..., Any], output: Any, *args: Any, **kwargs: Any) -> Any:
        self._step += bool(output.num_scheduled_tokens)
        self._last_counted |= dict.fromkeys(notes.of(output).encoded, self._step)
        return original(output, *args, **kwargs)
