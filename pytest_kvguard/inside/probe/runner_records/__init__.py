"""Audits what a runner keeps and derives, where a wrong value may change no output of these workloads.

Like the scheduler's auditors, each passes over a vLLM that keeps its records in another way.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from pytest_kvguard.domain.findings import Finding
from pytest_kvguard.domain.steps import Lapse
from pytest_kvguard.inside import debugger
from pytest_kvguard.inside.probe import groups
from pytest_kvguard.inside.probe.builder_inputs import common_of
from pytest_kvguard.inside.probe.runner_records import (
    common_metadata,
    indexer_metadata,
    quantised_layers,
    token_history,
)
from pytest_kvguard.inside.probe.runner_records.common_metadata import Step
from pytest_kvguard.inside.probe.runner_records.leftovers import Leftovers
from pytest_kvguard.support.journal import Entry, ProbeConfig
from pytest_kvguard.support.patching import after, around
from pytest_kvguard.virtual_gpu import work


def _is_capturing() -> bool:
    """A plugin's torch may have no CUDA to ask."""
    return work.is_capturing() or (torch.cuda.is_available() and torch.cuda.is_current_stream_capturing())


class RunnerRecords:
    """It is on through start-up, and in each run under the ledger."""

    def __init__(self, worker: Any, write: Callable[[Entry], None], config: ProbeConfig) -> None:
        self._worker, self._write, self._is_exact = worker, write, config.is_exact
        self._is_plain = common_metadata.is_plain(worker.vllm_config)
        self._is_on = True
        self._broken: set[str] = set()  # rules
        self._leftovers = Leftovers(worker)
        self._taps: dict[str, quantised_layers.Tap] = {}
        self._steps: dict[str, tuple[Step, int]] = {}  # by layer, with its table's block size
        self._is_astray: Callable[[], bool] = lambda: False
        self._held: list[Lapse] | None = None  # while the worker executes a step

    def follow_layers(self) -> None:
        """Called once the model is loaded."""
        if self._is_exact and self._is_plain:
            self._taps = quantised_layers.taps(self._worker)

    def follow_builders(self) -> None:
        """Called once the cache is made, which is before its graphs are captured."""
        if self._is_plain:
            for found in groups.builders(self._worker.model_runner):
                around(found.builder, "build", functools.partial(self._build, found))

    def follow_steps(self) -> None:
        """Called once start-up is over."""
        runner = self._worker.model_runner
        self._leftovers.follow()
        if self._is_plain and token_history.is_kept(runner):
            history = token_history.TokenHistory(runner)
            after(runner, "prepare_inputs", lambda batch: self._report(history.lapses(batch)))
        if self._taps:
            around(self._worker, "execute_model", self._execute)

    def defer_to_ledger(self, is_astray: Callable[[], bool]) -> None:
        """A runner that the ledger finds astray breaks these rules too, for that one cause.

        Called once the ledger follows steps, so that it has judged each before its lapses are reported.
        """
        self._is_astray = is_astray
        around(self._worker, "execute_model", self._hold_lapses)

    def begin(self, is_on: bool) -> None:
        self._is_on, self._broken = is_on, set()
        self._leftovers.begin()
        for tap in self._taps.values():
            tap.begin()

    def end(self) -> dict[str, int]:
        """By quantised layer, the queries that were worked out again."""
        self._report(self._leftovers.lapses())
        return {name: tap.shadow.compared for name, tap in self._taps.items()}

    def _build(
        self, found: groups.FoundBuilder, original: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        if not self._is_on or _is_capturing():
            return original(*args, **kwargs)
        step = Step.of(common_of(args, kwargs))
        self._report(
            common_metadata.lapses(
                step, type(found.builder).__name__, self._worker.model_config.max_model_len
            )
        )
        for name in self._taps.keys() & found.attention.layer_names:
            self._steps[name] = step, found.builder.kv_cache_spec.block_size
        metadata = original(*args, **kwargs)
        self._report(indexer_metadata.lapses(found.builder, step, metadata))
        return metadata

    def _execute(self, original: Callable[..., Any], output: Any, *args: Any, **kwargs: Any) -> Any:
        self._steps = {}
        reply = original(output, *args, **kwargs)
        for name, tap in self._taps.items():
            is_missed = output.num_scheduled_tokens and name not in self._steps
            if is_missed or getattr(output, "kv_cache_block_copies", None):
                tap.shadow.clear()
            if name in self._steps:
                self._report(tap.lapses(*self._steps[name]))
        return reply

    def _hold_lapses(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        held: list[Lapse] = []
        self._held = held
        try:
            return original(*args, **kwargs)
        finally:
            self._held = None
            self._report(held)

    def _report(self, lapses: Iterable[Lapse]) -> None:
        """They are worked out only as they are asked for."""
        if not self._is_on or self._is_astray():
            return
        if self._held is not None:
            self._held += lapses
            return
        for lapse in lapses:
            if lapse.rule not in self._broken:
                self._broken.add(lapse.rule)
                finding = Finding(
                    check="ledger",
                    rule=lapse.rule,
                    message=lapse.message,
                    rank=self._worker.rank,
                    request=lapse.request,
                )
                self._write(Entry(finding=finding))
                debugger.at_findings([finding], self._worker, None)
