"""`events-mirror-cache`, at the publisher. An event that is made and never sent tells a router nothing."""

from collections.abc import Callable, Iterator
from typing import Any

from pytest_kvguard.domain.steps import Lapse
from pytest_kvguard.inside.probe.groups import kind_of, specs
from pytest_kvguard.support.patching import after, around, has

_RULE = "events-mirror-cache"


class Publishing:
    def __init__(self, scheduler: Any) -> None:
        self._groups = [(kind_of(each), _windows(each)) for each in scheduler.kv_cache_config.kv_cache_groups]
        self._unsent: dict[int, Any] = {}  # by their ids
        self._first: Lapse | None = None
        manager, publisher = scheduler.kv_cache_manager, getattr(scheduler, "kv_event_publisher", None)
        is_on = getattr(manager.block_pool, "enable_kv_cache_events", False)
        if is_on and has(publisher, "publish") and has(manager, "take_events"):
            after(manager, "take_events", self._note_the_pools)
            around(publisher, "publish", self._publish)
            if has(scheduler.connector, "take_events"):
                around(scheduler.connector, "take_events", self._take_the_connectors)

    def begin(self) -> None:
        self._unsent, self._first = {}, None

    def lapses(self) -> Iterator[Lapse]:
        if self._first:
            yield self._first
        elif self._unsent:
            yield Lapse(_RULE, f"The scheduler took {len(self._unsent)} events, and never published them.")

    def _note_the_pools(self, events: list[Any] | None) -> None:
        for event in events or ():
            self._unsent[id(event)] = event
            if (
                has(event, "kv_cache_spec_kind", "kv_cache_spec_sliding_window")
                and event.group_idx is not None
            ):
                self._judge_labels(event)

    def _judge_labels(self, event: Any) -> None:
        kind, windows = self._groups[event.group_idx]
        told, window = event.kv_cache_spec_kind, event.kv_cache_spec_sliding_window
        if told is None or (window is None and "sliding" in told):
            self._first = Lapse(
                _RULE, f"An event does not say what kind of cache group {event.group_idx} is."
            )
        elif kind and kind.event_labels and not any(word in told for word in kind.event_labels):
            self._first = Lapse(_RULE, f"An event calls group {event.group_idx}, a {kind.name} one, {told}.")
        elif windows and window not in (None, *windows):
            self._first = Lapse(_RULE, f"An event gives group {event.group_idx} a window of {window}.")

    def _take_the_connectors(self, original: Callable[..., Any]) -> list[Any]:
        events = list(original() or ())
        self._unsent |= {id(event): event for event in events}
        return events

    def _publish(self, original: Callable[..., Any], batch: Any) -> Any:
        for event in batch.events:
            self._unsent.pop(id(event), None)
        return original(batch)


def _windows(group: Any) -> set[int | None]:
    return {getattr(spec, "sliding_window", None) for spec in specs(group)} - {None}
