"""What is done to an engine that has requests in flight."""

from collections.abc import Callable
from typing import Any

from pytest_kvguard.domain.schedule import Interruption


def interrupt(engine: Any, kind: Interruption, beat: Callable[[], None]) -> list[Any]:
    """Gives the outputs of the steps that were in flight."""
    if kind == "reset":
        engine.reset_prefix_cache(reset_running_requests=True)
        return []
    engine.sleep(level=0, mode="keep")
    # As a server's core does, it ends the steps in flight. One more shows whether it has really paused.
    steps = engine.vllm_config.parallel_config.pipeline_parallel_size + 2
    outputs = [output for _ in range(steps) for output in engine.step()]
    if kind == "pause":
        engine.wake_up(["scheduling"])
        return outputs
    engine.sleep(level=1, mode="keep")
    beat()
    engine.wake_up()
    return outputs
