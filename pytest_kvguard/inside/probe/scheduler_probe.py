"""The probe in the engine's core. It annotates each step for the workers, and answers the driver."""

import json
from collections.abc import Callable
from typing import Any

from pydantic import TypeAdapter

from pytest_kvguard.domain.schedule import Mode
from pytest_kvguard.domain.steps import Ending, Lapse
from pytest_kvguard.inside import debugger
from pytest_kvguard.inside.probe import block_accounts, bookkeeping, hash_trials, large_pools, notes
from pytest_kvguard.inside.probe.block_history import BlockHistory
from pytest_kvguard.inside.probe.transfers import Transfers
from pytest_kvguard.support import functions, tracing
from pytest_kvguard.support.event_log import SCHEDULER, EventLog
from pytest_kvguard.support.journal import ProbeConfig
from pytest_kvguard.support.patching import after, around, need

CALL = "kvguard_call"  # a method of the core. Arguments and answers cross as JSON
ENDING = TypeAdapter(Ending)
_OFFLOADERS = ("OffloadingConnector", "SimpleCPUOffloadConnector")


def install() -> None:
    from vllm.v1.engine import core

    def call(engine_core: Any, method: str, arguments: str) -> str:
        probe = need(engine_core, "scheduler.kvguard_probe")
        probe.core = engine_core
        return json.dumps(getattr(probe, method)(*json.loads(arguments)))

    setattr(need(core, "EngineCore"), CALL, call)


def attach(config: ProbeConfig, scheduler: Any) -> None:
    scheduler.kvguard_probe = SchedulerProbe(scheduler, EventLog(config.folder, SCHEDULER))


class SchedulerProbe:
    def __init__(self, scheduler: Any, log: EventLog) -> None:
        self.core: Any = None  # known from its first call
        self._scheduler = scheduler
        self._manager = need(scheduler, "kv_cache_manager")
        self._pool = need(self._manager, "block_pool")
        self._notes_owners = False
        self._held: list[Any] = []
        self._free_at_start = self._working_steps = 0
        self._transfers = None
        if need(scheduler, "connector"):
            self._transfers = Transfers(scheduler)
        self._history = BlockHistory(scheduler, log)
        self._auditors = bookkeeping.attach(scheduler)
        self._stop: tuple[int, str] | None = None  # a step of the next run, and why
        self._restarted: list[str] = []
        after(scheduler, "schedule", self._annotate)
        around(scheduler, "reset_prefix_cache", self._reset)

    def begin(self, mode: Mode) -> None:
        self._notes_owners = mode in ("ledger", "dry")
        self._working_steps = 0
        self._history.begin(is_on=mode == "ledger")
        large_pools.hand_out_first(self._scheduler, highest=True)
        self._free_at_start = need(self._pool, "get_num_free_blocks")()
        for auditor in self._auditors:
            auditor.begin()
        if self._transfers:
            self._transfers.begin()

    def end(self) -> Any:
        self._history.save()
        ending = Ending(
            evictions=self._history.evictions, evictions_for_room=self._history.evictions_for_room
        )
        ending.pool_fault, ending.pool_block = block_accounts.fault(self._pool, self._free_at_start)
        ending.lapses = [lapse for auditor in self._auditors for lapse in auditor.lapses()]
        if self._transfers:
            ending.failed_loads, ending.aborted_loads = self._transfers.failed, self._transfers.aborted
            ending.lapses += self._transfers.lapses
            bases = type(self._scheduler.connector).__mro__
            ending.connector = next(
                (each.__name__ for each in bases if each.__module__.startswith("vllm.")), ""
            )
            ending.has_loads_in_steps = self._transfers.is_synchronous
        tracing.save()
        return ENDING.dump_python(ending, mode="json")

    def hold_blocks_back(self, blocks: int | None) -> None:
        """Leaves that many free. They are taken as a request would take them, so the accounts stay right."""
        with self._history.paused():
            if self._held:
                need(self._pool, "free_blocks")(self._held)
            spare = 0 if blocks is None else need(self._pool, "get_num_free_blocks")() - blocks
            large_pools.hand_out_first(self._scheduler, highest=False)
            self._held = need(self._pool, "get_new_blocks")(spare) if spare > 0 else []
            large_pools.hand_out_first(self._scheduler, highest=True)

    def evict_free_blocks(self) -> list[int]:
        with self._history.paused():
            blocks = need(self._pool, "get_new_blocks")(need(self._pool, "get_num_free_blocks")())
            need(self._pool, "free_blocks")(blocks)
        return [block.block_id for block in blocks]

    def fail_loads(self, names: list[str]) -> None:
        if self._transfers:
            self._transfers.to_fail.update(names)

    def hold_loads(self, names: list[str]) -> None:
        """The scheduler hears that these have ended only once their requests have been aborted."""
        if self._transfers:
            self._transfers.to_hold.update(names)

    def has_begun_work(self) -> bool:
        is_loading = self._transfers is not None and self._transfers.is_any_loading
        return is_loading or self.is_any_running() or not self.has_work()

    def has_work(self) -> bool:
        return bool(need(self._scheduler, "has_requests")())

    def is_any_running(self) -> bool:
        return bool(need(self._scheduler, "running"))

    def working_steps(self) -> int:
        """Those of this run that have scheduled any token."""
        return self._working_steps

    def can_empty_store(self) -> bool:
        return _can_reset(self._scheduler.connector)

    def take_new_lines(self) -> list[str]:
        return tracing.take_new_lines()

    def run_function(self, packed: str) -> str:
        return functions.run(self._scheduler, packed)

    def try_hashes(self) -> tuple[list[Lapse], int, int] | None:
        """Also gives the count of trials, and how many tokens past its block a hash looks at."""
        if (hasher := hash_trials.hasher_of(self.core)) is None:
            return None
        trials = hash_trials.Trials(hasher)
        lapses = trials.disagreements(self._pool) + trials.lapses()
        tracing.save()
        return lapses, trials.count, trials.lookahead

    def stop_at(self, step: int, why: str) -> None:
        self._stop = step, why

    def _reset(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        before = list(need(self._scheduler, "running"))
        result = original(*args, **kwargs)
        self._restarted += [each.request_id for each in before if each not in self._scheduler.running]
        return result

    def _annotate(self, output: Any) -> None:
        self._working_steps += bool(output.num_scheduled_tokens)
        made = notes.Notes(self._history.step)
        made.restarted, self._restarted = self._restarted, []
        if self._stop and self._stop[0] <= made.step:
            why, self._stop = self._stop[1], None
            debugger.in_scheduler(why, self._scheduler, output)
        if self._notes_owners:
            made.owned = block_accounts.owned(self._manager, output.num_scheduled_tokens)
            for request_id, group, block in block_accounts.checkpoints(output):
                made.owned[request_id][group].append(block)
            encoder_cache = getattr(self._scheduler, "encoder_cache_manager", None)
            made.encoded = list(getattr(encoder_cache, "cached", ()))
        if self._transfers:
            self._transfers.annotate(output, made)
        if self._notes_owners or self._transfers or made.restarted:
            notes.put_on(output, made)


def _can_reset(connector: Any) -> bool:
    """Judged by its class. By the result, a reset that never reached it would pass for one that it lacks."""
    if parts := getattr(connector, "_connectors", None):
        return all(map(_can_reset, parts))
    bases = type(connector).__mro__
    is_offloader = any(base.__name__ in _OFFLOADERS for base in bases)
    return is_offloader or sum("reset_cache" in vars(base) for base in bases) > 1
