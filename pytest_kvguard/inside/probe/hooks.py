"""Hooks runner creation in every worker, and the scheduler's in the engine core."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from pytest_kvguard.domain import snapshot
from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.inside import debugger, swallowed, worker_setup
from pytest_kvguard.inside.probe import (
    calls,
    core,
    generated_models,
    geometry,
    libraries,
    pool,
    replicas,
    scheduler_probe,
    weights,
)
from pytest_kvguard.inside.probe.hand_overs import HandOvers
from pytest_kvguard.inside.probe.load_errors import LoadErrors
from pytest_kvguard.inside.probe.memory import Memory
from pytest_kvguard.inside.probe.runner_records import RunnerRecords
from pytest_kvguard.inside.probe.watcher import StepWatcher
from pytest_kvguard.support import functions, journal, tracing
from pytest_kvguard.support.journal import Entry, ProbeConfig
from pytest_kvguard.support.patching import after, around, need
from pytest_kvguard.support.raised import Raised
from pytest_kvguard.virtual_gpu import in_flight

# A worker's methods, and the stage that it has reached on return from each.
_STAGES = {
    "init_device": snapshot.CREATED,
    "load_model": snapshot.MODEL_LOADED,
    "update_max_model_len": snapshot.AUTO_FIT,
    "initialize_from_config": snapshot.KV_INITIALISED,
    "compile_or_warm_up_model": snapshot.WARMED_UP,
}
# The platform picks the block size outside the worker; the next thing asked of it is one of these.
_SPEC_QUERIES = ("get_kv_cache_layer_configs", "get_kv_cache_spec")


def install(config_json: str) -> None:
    tracing.start()  # a spawned process inherits nothing
    from vllm.v1.worker import worker_base

    from pytest_kvguard.inside.faults import inject

    config = ProbeConfig.model_validate_json(config_json)
    swallowed.install(config.folder)
    debugger.install()
    if config.meeting_folder:
        replicas.meet_in(config.meeting_folder)

    def init_device(original: Callable[..., Any], wrapper: Any) -> Any:
        worker = need(wrapper, "worker")
        worker_setup.prepare(worker, config.folder)
        probe = WorkerProbe(worker, config)
        inject.into_worker(config, probe.watcher)
        return original(wrapper)

    around(need(worker_base, "WorkerWrapperBase"), "init_device", init_device)
    core.install(config, on_scheduler=[inject.into_scheduler, scheduler_probe.attach])
    pool.install(config)
    scheduler_probe.install()
    if config.is_generated:
        generated_models.seed_dummy_weights()


def _returns_outputs(worker: Any) -> bool:
    """Only the first rank of the last pipeline stage does, and its waits keep the others in step."""
    parallel = need(worker, "vllm_config.parallel_config")
    ranks: int = need(parallel, "world_size")
    return bool(need(worker, "rank") == ranks - ranks // need(parallel, "pipeline_parallel_size"))


class WorkerProbe:
    """Follows one worker. The engine's process reaches it by the methods that `calls` names."""

    def __init__(self, worker: Any, config: ProbeConfig) -> None:
        self._worker, self._config = worker, config
        self._stages: list[str] = []
        self.watcher = StepWatcher(worker, self._write, config)
        self._records = RunnerRecords(worker, self._write, config)
        self._memory = Memory(worker)
        for method, stage in _STAGES.items():
            self._watch(method, after=stage)
        for method in _SPEC_QUERIES:
            if hasattr(worker, method):
                self._watch(method, before=snapshot.BLOCK_SIZE_CHOSEN)
        self._watch("determine_available_memory")
        after(worker, "load_model", lambda _result: self._on_model())
        after(worker, "initialize_from_config", lambda _result: self._on_cache())
        setattr(worker, calls.DUMMY_STEP, self._dummy_step)
        setattr(worker, calls.READY, self._ready)
        setattr(worker, calls.KERNELS, libraries.available)
        setattr(worker, calls.BEGIN, self._begin)
        setattr(worker, calls.END, self._end)
        setattr(worker, calls.DESCRIBE, self._describe)
        setattr(worker, calls.EMBED, functools.partial(weights.embed, worker))
        setattr(worker, calls.RELOAD, self._reload)
        setattr(worker, calls.RUN_FUNCTION, functools.partial(functions.run, worker))
        setattr(worker, calls.SHUT_DOWN, self._memory.shut_down)
        setattr(worker, calls.STOP, self._stop)
        self._hand_overs = HandOvers(self.watcher)
        setattr(worker, calls.GIVE_BOOK, self._hand_overs.give_book)
        setattr(worker, calls.TAKE_BOOKS, self._hand_overs.take_books)
        setattr(worker, calls.SPOIL_BLOCKS, self._hand_overs.spoil_blocks)
        setattr(worker, calls.FAILED_HANDSHAKE, self._hand_overs.failed_handshake)

    def _on_model(self) -> None:
        with self._journalling_errors():
            if self._config.is_generated:
                generated_models.set_cache_scales(self._worker.vllm_config)
            self.watcher.follow_captures()
            self._records.follow_layers()
            if self._config.audits_memory:
                self._memory.follow()

    def _on_cache(self) -> None:
        self._records.follow_builders()
        self.watcher.follow_builders()

    def _stop(self, rank: str, why: str) -> None:
        if int(rank) == self._worker.rank:
            debugger.in_worker(why, self._worker, self._worker.model_runner)

    def _dummy_step(self) -> None:
        with self._journalling_errors():
            self.watcher.dummy_step()

    def _ready(self) -> None:
        with self._journalling_errors():
            self._records.follow_steps()
            self.watcher.attach(self._record(snapshot.READY))
            self._records.defer_to_ledger(self.watcher.is_astray)
            self._hand_overs.follow_handshakes()
            LoadErrors(self._worker).follow()
            if self._config.meeting_folder:
                replicas.IdleSteps(self.watcher).follow()
            # Not before: warm-up throws its outputs away, and so need not wait for them.
            if _returns_outputs(self._worker):
                in_flight.start_watching()
        # Outside the watcher's hooks, so that its own errors are not taken for vLLM's.
        self._watch("execute_model")
        self._watch("sample_tokens")
        if self._config.meeting_folder:
            self._watch("execute_dummy_batch")
        tracing.save()

    def _begin(self, beginning_json: str) -> None:
        with self._journalling_errors():
            if self._memory.is_shut_down:
                raise SetupError("The check `memory` has shut this engine down, so it must come last.")
            beginning = calls.Beginning.model_validate_json(beginning_json)
            self._records.begin(is_on=beginning.mode == "ledger")
            self.watcher.begin(beginning)

    def _describe(self, described_json: str) -> None:
        self.watcher.describe(calls.Described.model_validate_json(described_json))

    def _reload(self, seed: str) -> None:
        with self._journalling_errors():
            weights.reload(self._worker, int(seed))
            if self._config.is_generated:
                generated_models.set_cache_scales(self._worker.vllm_config)

    def _end(self, outputs_json: str) -> str:
        with self._journalling_errors():
            report = self.watcher.end(calls.Outputs.model_validate_json(outputs_json))
            report.quantised_queries = self._records.end()
            tracing.save()
            return report.model_dump_json()

    @contextlib.contextmanager
    def _journalling_errors(self) -> Iterator[None]:
        """Across processes vLLM reports only that a worker failed."""
        try:
            yield
        except Exception as error:
            self._write(Entry(raised=Raised.of(error)))
            tracing.save()
            debugger.after_crash(error)
            raise

    def _write(self, entry: Entry) -> None:
        journal.write(self._config.folder, f"rank{self._worker.rank}", entry)

    def _record(self, stage: str) -> snapshot.State:
        if stage == snapshot.AUTO_FIT and snapshot.WARMED_UP in self._stages:
            stage = snapshot.REFIT
        self._stages.append(stage)
        state = geometry.read(self._worker, stage, has_cache=snapshot.KV_INITIALISED in self._stages)
        self._write(Entry(state=state))
        return state

    def _watch(self, method: str, before: str | None = None, after: str | None = None) -> None:
        def watched(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with self._journalling_errors():
                if before and before not in self._stages:
                    self._record(before)
                result = original(*args, **kwargs)
                if after:
                    self._record(after)
            return result

        around(self._worker, method, watched)
