"""Keeps each case's tests on one xdist worker, so that its engine is built once."""

from typing import Any

import pytest
from xdist.remote import Producer
from xdist.scheduler import LoadScopeScheduling

from pytest_kvguard.session.collection import Plan


class CaseScheduling(LoadScopeScheduling):  # type: ignore[misc]
    def __init__(self, config: pytest.Config, plan: Plan, replaced: Any) -> None:
        super().__init__(config, Producer("kvguard", enabled=bool(config.getoption("debug"))))
        self._cases, self._replaced = plan.tests, replaced
        for node in replaced.nodes:
            self.add_node(node)

    def _split_scope(self, nodeid: str) -> str:
        """Other tests keep the grouping that the user asked for."""
        return self._cases.get(nodeid) or getattr(self._replaced, "_split_scope", str)(nodeid)


def install(config: pytest.Config, plan: Plan) -> None:
    """The controller makes its scheduler before anything is collected, so it is swapped afterwards."""
    controller: Any = config.pluginmanager.getplugin("dsession")
    if config.getoption("dist") != "each":
        config.option.loadscopereorder = False
        controller.sched = CaseScheduling(config, plan, controller.sched)
