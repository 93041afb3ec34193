"""A case: one engine to build, and what to ask of it."""

import dataclasses
from typing import TYPE_CHECKING, Any

from pytest_kvguard.domain.ask import Ask
from pytest_kvguard.domain.spec import EngineSpec
from pytest_kvguard.matrix import axes

_ASKED = frozenset(field.name for field in dataclasses.fields(Ask))


class Case:
    """It takes the keys of a [[matrix]] table, each with one value, and sorts them into `spec` and `ask`."""

    spec: EngineSpec
    ask: Ask

    def __init__(self, **settings: Any) -> None:
        self._settings = dict(settings)
        self.ask = Ask(**{name: settings.pop(name) for name in _ASKED & settings.keys()})
        engine, env = settings.pop("engine", {}), settings.pop("env", {})
        prefiller = settings.pop("prefiller", None)
        self.spec = axes.spec(settings, engine, env, prefiller)

    @property
    def id(self) -> str:
        return self.spec.id

    def replace(self, **changes: Any) -> "Case":
        return Case(**{**self._settings, **changes})

    def axis_values(self) -> dict[str, Any]:
        return dict(self.spec.axes)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Case) and (self.spec, self.ask) == (other.spec, other.ask)

    def __repr__(self) -> str:
        return f"Case({self.id})"

    if not TYPE_CHECKING:  # for users' tests; our own code says which half it means

        def __getattr__(self, name):
            if name.startswith("_"):
                raise AttributeError(name)
            return getattr(self.ask if name in _ASKED else self.spec, name)
