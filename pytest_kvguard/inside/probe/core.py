"""Reads the sizes that the scheduler holds, in the engine core."""

from collections.abc import Callable, Sequence
from typing import Any

from pytest_kvguard.domain.snapshot import BlockSizeCopy, CoreState, LengthCopy, SizeCopy
from pytest_kvguard.support import journal, tracing
from pytest_kvguard.support.journal import Entry, ProbeConfig
from pytest_kvguard.support.patching import after, around, need


def install(config: ProbeConfig, on_scheduler: Sequence[Callable[[ProbeConfig, Any], None]]) -> None:
    """Each of `on_scheduler` gets the scheduler once it is made, and before it is read."""
    import vllm.config

    watched: set[type] = set()

    def watch(chosen: type) -> None:
        """Whichever class vLLM is about to make, since one of the user's need not derive from its own."""

        def create(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> None:
            original(self, *args, **kwargs)
            if type(self) is chosen:  # and not a subclass, which is still being made
                for callback in on_scheduler:
                    callback(config, self)
                journal.write(config.folder, "core", Entry(core=_read_scheduler(self)))
                tracing.save()

        if chosen not in watched:
            watched.add(chosen)
            around(chosen, "__init__", create)
            if "__new__" in vars(chosen):  # which may make one of these in its place
                subclasses: list[type] = chosen.__subclasses__()
                for subclass in subclasses:
                    watch(subclass)

    after(need(vllm.config, "SchedulerConfig"), "get_scheduler_cls", watch)


def _read_scheduler(scheduler: Any) -> CoreState:
    managers = need(scheduler, "kv_cache_manager.coordinator.single_type_managers")
    blocks = need(scheduler, "kv_cache_manager.block_pool.num_gpu_blocks")
    length = need(scheduler, "max_model_len")
    return CoreState(
        lengths=[LengthCopy(label="scheduler", where="scheduler.max_model_len", value=length, use="read")],
        block_counts=[
            SizeCopy(label="scheduler's blocks", where="scheduler.block_pool.num_gpu_blocks", value=blocks)
        ],
        block_sizes=[
            BlockSizeCopy(
                label="scheduler",
                where=f"scheduler.managers[{index}].block_size",
                value=need(manager, "block_size"),
                unit="block",
            )
            for index, manager in enumerate(managers)
        ],
    )
