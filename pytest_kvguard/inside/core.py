"""The calls from an engine's own process to the probe in its core, which may be in another."""

import json
from typing import Any

from pytest_kvguard.domain.schedule import Mode
from pytest_kvguard.domain.steps import Ending
from pytest_kvguard.inside.probe import scheduler_probe
from pytest_kvguard.support.patching import need


class Core:
    def __init__(self, llm: Any) -> None:
        self._client = need(llm, "llm_engine.engine_core")
        self.is_shared = hasattr(self._client, "engine_core")

    def begin(self, mode: Mode) -> None:
        self._call("begin", mode)

    def stop_at(self, step: int, why: str) -> None:
        """In a debugger, once it has scheduled that step of the next run."""
        self._call("stop_at", step, why)

    def end(self) -> Ending:
        return scheduler_probe.ENDING.validate_python(self._call("end"))

    def abort_unknown_request(self) -> None:
        """As a server does when a client hangs up just as its request ends."""
        need(self._client, "abort_requests")(["long-gone"])

    def hold_blocks_back(self, blocks: int | None) -> None:
        """Leaves the idle scheduler that many free blocks. None gives it all of them back."""
        self._call("hold_blocks_back", blocks)

    def evict_free_blocks(self) -> list[int]:
        """Gives those that no request or transfer holds. The prefix cache forgets them."""
        return list(self._call("evict_free_blocks"))

    def fail_loads(self, names: list[str]) -> None:
        self._call("fail_loads", names)

    def hold_loads(self, names: list[str]) -> None:
        self._call("hold_loads", names)

    def has_begun_work(self) -> bool:
        return bool(self._call("has_begun_work"))

    def has_work(self) -> bool:
        return bool(self._call("has_work"))

    def is_any_running(self) -> bool:
        return bool(self._call("is_any_running"))

    def working_steps(self) -> int:
        return int(self._call("working_steps"))

    def can_empty_store(self) -> bool:
        return bool(self._call("can_empty_store"))

    def take_new_lines(self) -> list[str]:
        return list(self._call("take_new_lines"))

    def run_function(self, packed: str) -> str:
        return str(self._call("run_function", packed))

    def _call(self, method: str, *arguments: Any) -> Any:
        if self.is_shared:
            return json.loads(
                need(self._client.engine_core, scheduler_probe.CALL)(method, json.dumps(arguments))
            )
        return json.loads(
            need(self._client, "call_utility")(scheduler_probe.CALL, method, json.dumps(arguments))
        )
