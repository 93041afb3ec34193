"""Keeps data-parallel replicas in step. They share experts, so each forward pass needs them all."""

from collections.abc import Callable
from typing import Any

from pytest_kvguard.support.patching import around, need

_LATE_STEPS = 2


class Lockstep:
    """Before each step the replicas agree on whether any has work. With one replica it does nothing."""

    def __init__(self, llm: Any, beat: Callable[[], None]) -> None:
        self._engine, self._beat = llm.llm_engine, beat
        self._config = self._engine.vllm_config.parallel_config
        self.has_replicas: bool = self._config.data_parallel_size > 1
        if self.has_replicas:
            around(self._engine, "step", self._step)

    def take_turn(self, wave: int) -> None:
        """One replica starts each wave late. So each is idle at times, and their batches differ."""
        if self.has_replicas and wave % 2 != self._config.data_parallel_rank:
            for _ in range(_LATE_STEPS):
                self._has_any_work(True)
                self._idle_step()

    def wait_for_others(self) -> None:
        while self.has_replicas and self._has_any_work(False):
            self._idle_step()

    def have_all(self, has_finished: bool) -> bool:
        """Waits for the others' answers, so that all go on or all give up."""
        self.wait_for_others()
        return not self._has_any_work(not has_finished) if self.has_replicas else has_finished

    def _step(self, original: Callable[[], Any]) -> Any:
        self._has_any_work(True)
        return original()

    def _idle_step(self) -> None:
        self._beat()
        need(self._engine, "engine_core.execute_dummy_batch")()

    def _has_any_work(self, has_work: bool) -> bool:
        return bool(need(self._config, "has_unfinished_dp")(need(self._engine, "dp_group"), has_work))
