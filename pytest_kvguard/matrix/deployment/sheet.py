"""A line's arguments while they are being turned into a case. No change to them goes unrecorded."""

import copy
import json
from collections.abc import Iterator
from typing import Any

from pytest_kvguard.domain.deployment import Decision, Fate

Key = str | tuple[str, ...]  # an argument, or the way to a value in its table
Keys = tuple[str, ...]


class Sheet:
    """Whatever nothing is decided of stays in `engine`, and is kept."""

    def __init__(self, engine: dict[str, Any]) -> None:
        self.engine = copy.deepcopy(engine)
        self.axes: dict[str, Any] = {}
        self._decided: dict[Keys, Decision] = {}

    def get(self, key: Key, default: Any = None) -> Any:
        value: Any = self.engine
        for part in _keys(key):
            value = value.get(part) if isinstance(value, dict) else None
        return default if value is None else value

    def table(self, *keys: str) -> dict[str, Any]:
        """A copy, so that its keys can be decided while it is gone through."""
        value = self.get(keys)
        return dict(value) if isinstance(value, dict) else {}

    def leaves(self) -> list[tuple[Keys, Any]]:
        return list(_leaves(self.engine, ()))

    def scale(self, key: Key, value: Any) -> None:
        old = self.get(key)
        if old is not None and old != value:
            *above, last = _keys(key)
            self.get(tuple(above))[last] = value
            self._decide(key, "scaled", f"{shown(old)} to {shown(value)}")

    def scale_default(self, keys: Keys, value: Any) -> None:
        """Sets a value that the line leaves to vLLM."""
        table = self.engine
        for name in keys[:-1]:
            table[name] = table.get(name) or {}
            table = table[name]
        table[keys[-1]] = value
        self._decide(keys, "scaled", f"vLLM's default to {shown(value)}")

    def cap(self, key: Key, most: float) -> None:
        value = self.get(key)
        if isinstance(value, int | float) and value > most:
            self.scale(key, most)

    def leave_to_kvguard(self, key: Key, instead: str) -> None:
        self._take_out(key, "scaled", f"{shown(self.get(key))} to {instead}")

    def ignore(self, key: Key, reason: str) -> None:
        self._take_out(key, "ignored", reason)

    def gap(self, key: Key, reason: str) -> None:
        self._take_out(key, "gap", reason)

    def replace(self, key: str, table: dict[str, Any], note: str) -> None:
        self._take_out(key, "scaled", note)
        self.engine[key] = table

    def move_to_axis(self, key: Key, axis: str, value: Any, is_scaled: bool = False) -> None:
        old, earlier = self.get(key), self._decided.get(_keys(key))
        if is_scaled:
            self._take_out(key, "scaled", f"{shown(old)} to {shown(value)}")
        elif earlier:
            self._take_out(key, earlier.fate, earlier.note)
        else:
            self._take_out(key, "kept", shown(old))
        self.axes[axis] = value

    def decisions(self) -> list[Decision]:
        kept = [
            Decision(name=flag(keys), fate="kept", note=shown(value))
            for keys, value in self.leaves()
            if not any(keys[: len(decided)] == decided for decided in self._decided)
        ]
        return [*self._decided.values(), *kept]

    def _decide(self, key: Key, fate: Fate, note: str) -> None:
        keys = _keys(key)
        for earlier in [each for each in self._decided if each[: len(keys)] == keys]:
            if self._decided[earlier].fate != "gap":
                del self._decided[earlier]
        self._decided[keys] = Decision(name=flag(keys), fate=fate, note=note)

    def _take_out(self, key: Key, fate: Fate, note: str) -> None:
        """It does nothing if the line has no such value."""
        keys = _keys(key)
        holder = self.get(keys[:-1])
        if not isinstance(holder, dict) or keys[-1] not in holder:
            return
        del holder[keys[-1]]
        self._decide(keys, fate, note)
        while len(keys) > 1 and not self.get(keys := keys[:-1]):  # an empty table would turn its feature on
            del self.get(keys[:-1])[keys[-1]]


def flag(keys: Keys) -> str:
    return ".".join([f"--{keys[0].replace('_', '-')}", *keys[1:]])


def shown(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return value if isinstance(value, str) and value else json.dumps(value)


def _keys(key: Key) -> Keys:
    return (key,) if isinstance(key, str) else key


def _leaves(table: dict[str, Any], above: Keys) -> Iterator[tuple[Keys, Any]]:
    for name, value in table.items():
        if isinstance(value, dict) and value:
            yield from _leaves(value, (*above, name))
        else:
            yield (*above, name), value
