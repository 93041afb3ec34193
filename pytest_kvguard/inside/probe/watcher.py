"""Hooks a worker's steps, tells the ledger of each, and counts what it was able to tell."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from pytest_kvguard.domain.findings import Finding
from pytest_kvguard.domain.snapshot import State
from pytest_kvguard.domain.steps import FAST_PREFILL, SPLIT_PREFILL, Scheduled, Step
from pytest_kvguard.inside import debugger, request_ids
from pytest_kvguard.inside.ledger.book import Book
from pytest_kvguard.inside.ledger.ledger import Ledger
from pytest_kvguard.inside.ledger.operations import AttentionGroup, Batch, Operation, Read
from pytest_kvguard.inside.probe import (
    attention_groups,
    attention_taps,
    chunks,
    drafter,
    graphs,
    notes,
    runners,
    scheduler_output,
)
from pytest_kvguard.inside.probe.attention_groups import Survey
from pytest_kvguard.inside.probe.builder_inputs import common_of
from pytest_kvguard.inside.probe.calls import Beginning, Described, Outputs, WorkerReport
from pytest_kvguard.inside.probe.dry_runner import DryRunner
from pytest_kvguard.inside.probe.forward_pass import ForwardPass
from pytest_kvguard.inside.probe.junk import Junk, near_prompt_ends
from pytest_kvguard.inside.probe.run import Run
from pytest_kvguard.support.event_log import EventLog
from pytest_kvguard.support.journal import Entry, ProbeConfig
from pytest_kvguard.support.patching import around, need

_STEPS_BETWEEN_SAMPLES = 32  # of a trained model, whose contexts are too large to fingerprint at each


class StepWatcher:
    """One worker's hooks. The target runs in `execute_model`, and a drafter in `sample_tokens`."""

    def __init__(self, worker: Any, write: Callable[[Entry], None], config: ProbeConfig) -> None:
        self.worker, self._is_generated = worker, config.is_generated
        self._events = EventLog(config.folder, f"rank{worker.rank}")
        self.book: Book | None = None  # only under a connector
        # For faults: called once the hooks are in, with each attention builder's input before anything
        # reads it, and with each state builder's input and result.
        self.on_attach: list[Callable[[], None]] = []
        self.on_metadata: list[Callable[[Any, AttentionGroup], None]] = []
        self.on_state_metadata: list[Callable[[Any, Any], None]] = []
        self._write = write
        self._survey = Survey()
        self.junk = Junk()
        self._graphs = graphs.Graphs(self._before_replay, self._after_replay)
        self._taps: dict[str, attention_taps.Tap] = {}
        self._has_drafters_weights = True
        self._graph_tokens: list[int] = []  # of each replay in this step that counts
        self._whole_graph_layers: list[str] = []  # if there are whole graphs, their pieces prove too little
        self._model_hook: Any = None
        self._is_attached = self._is_dummy = False
        self._run = Run()
        self._pass: ForwardPass | None = None  # while the worker executes a step
        self._drafting: drafter.Drafting | None = None  # while it samples
        self._is_sampled = False  # whether this step's bytes are compared
        self._last_common: Any = None  # the latest builder's input in this step
        self._common_prefix = 0  # and the `common_prefix_len` that it was given
        self._dry_reply: Any = None
        self._unannounced: set[str] = set()  # requests whose end the runner missed in a dry run

    def follow_captures(self) -> None:
        """Called once the model is loaded, which is before any graph is captured."""
        from vllm import forward_context

        around(forward_context, "override_forward_context", self._enter_context)
        self._model_hook = self._graphs.follow_model(need(self.worker, "model_runner.get_model")())
        if self._is_generated:  # how far rounding moves a trained drafter's attention is not known
            self._taps = attention_taps.of_drafter(self.worker)

    def follow_builders(self) -> None:
        """Called once the cache is made, which is before the drafter's graphs are captured."""
        self._graphs.builder_inputs.follow(drafter.builders(self.worker))

    def attach(self, state: State) -> None:
        """Called once start-up is over, so that its dummy runs are not taken for steps."""
        self._is_attached = True
        self._model_hook.remove()
        self.inputs = runners.adapter(self.worker.model_runner).follow_inputs()
        self._survey = attention_groups.survey(self.worker, state)
        self.junk.attach(self.worker, state)
        layers = [layer for followed in self._survey.followed for layer in followed.layers]
        self._whole_graph_layers = layers if self._graphs.has_whole_graph_of(layers) else []
        for followed in self._survey.followed:
            around(followed.builder, "build", functools.partial(self._build, followed.group))
            if hasattr(followed.builder, "update_block_table"):
                around(followed.builder, "update_block_table", functools.partial(self._reuse, followed.group))
        chunks.follow(self._survey.followed, self._on_chunks)
        around(self.worker, "execute_model", self._execute)
        around(self.worker, "sample_tokens", self._sample)
        if self._survey.drafting and hasattr(self.worker, "sleep"):
            around(self.worker, "sleep", self._sleep)
        for limit in self._limits(state):
            self._write(Entry(not_covered=f"ledger: {limit}"))
        for callback in self.on_attach:
            callback()

    def _limits(self, state: State) -> Iterator[str]:
        yield "which numbers a kernel writes, and which slots it really reads"
        yield "which blocks need zeroing, and a used one that is never given to the zeroer"
        yield "a dummy step's writes through a builder's metadata, or a drafter's own slot mappings"
        if not self._is_generated:
            yield f"the bytes that are read, but after a hit and once in {_STEPS_BETWEEN_SAMPLES} steps"
        if state.graphs and not hasattr(torch.cuda.CUDAGraph, "only_reads"):
            yield "a graph's inputs, other than its tokens, slots, tables and lengths"
        if self._survey.drafting:
            yield "which hidden states the drafter is given, and which tokens after its first pass"
        for each in self._survey.drafting:
            if not (each.memory and each.memory.is_layout_known and self._taps.keys() >= set(each.layers)):
                yield f"the numbers that the drafter's attention gives in group {each.group.kv_group}"
        if any(tap.is_latent for tap in self._taps.values()):
            yield "the numbers that the drafter's attention gives in what MLA takes for a prefill"

    def _sleep(self, original: Callable[..., Any], level: int = 1) -> Any:
        if level == 2:  # vLLM discards the drafter's weights too, and reloads only the target's
            self._taps, self._has_drafters_weights = {}, False
            limit = "the drafter's attention, and whether its writes change bytes, after a sleep of level 2"
            self._write(Entry(not_covered=f"ledger: {limit}"))
        return original(level)

    def begin(self, beginning: Beginning) -> None:
        mode, self._run = beginning.mode, Run()
        self._events.clear()
        if need(self.worker, "vllm_config.kv_transfer_config"):
            if not (self.book and beginning.is_store_kept):
                self.book = Book()
            self.book.is_whole = not beginning.is_store_kept
        self._graphs.replays = 0
        self._run.loses_writes = mode == "lossy"
        self.junk.zeroing.is_checked = mode == "ledger"
        if mode in ("ledger", "dry"):
            is_async = bool(need(self.worker, "vllm_config.scheduler_config.async_scheduling"))
            self._run.ledger = Ledger(self.worker.rank, is_async, self.book, not self._is_generated)
        if mode == "dry":
            self._run.dry_runner = DryRunner(
                [each.group for each in self._survey.followed if not each.states]
            )
        else:
            self.junk.fill(must_be_finite=self._run.loses_writes)  # whose effect is to be measured

    def is_astray(self) -> bool:
        return bool(self._run.ledger and self._run.ledger.is_astray)

    def describe(self, described: Described) -> None:
        if self._run.ledger:
            self._run.ledger.describe(described.by_name)

    def end(self, outputs: Outputs) -> WorkerReport:
        run, unseen_tokens = self._run, 0
        if run.ledger and self._survey.followed:
            findings, unseen_tokens = run.ledger.compare_outputs(outputs.tokens)
            self._report([*run.ledger.conclude_loads(), *findings])
        return run.report(self._survey, unseen_tokens, self._graphs.replays, bool(self._whole_graph_layers))

    def _execute(self, original: Callable[..., Any], output: Any, *args: Any, **kwargs: Any) -> Any:
        run, scheduled = self._run, self._follow_scheduler(output)
        if run.dry_runner and run.ledger:
            self._unannounced |= output.finished_req_ids
            self._step_dry(run.ledger, run.dry_runner, output, scheduled)
            return None if scheduled else self._dry_reply
        output.finished_req_ids |= self._unannounced
        self._unannounced = set()
        if spoilt := notes.of(output).spoilt_blocks:
            self.junk.fill_blocks(spoilt)
        forward = self._pass = ForwardPass(self._survey.followed, self.inputs, scheduled)
        self._graph_tokens = []
        has_run = False
        try:
            reply = original(output, *args, **kwargs)
            has_run = True
            self.junk.spoil_noted_slots()
            return reply
        finally:  # a step that crashes is the one most worth checking
            self._pass = self._last_common = None
            if scheduled and self._graph_tokens:
                run.replayed_steps += 1
                run.padded_steps += self._graph_tokens[0] > output.total_num_scheduled_tokens
            if run.ledger:
                self._is_sampled = self._is_sample_due(scheduled)
                self._check(run.ledger, output, forward, has_run)

    def _is_sample_due(self, scheduled: dict[str, Scheduled]) -> bool:
        has_hit = any(each.admitted and each.computed for each in scheduled.values())
        return self._is_generated or has_hit or len(self._run.steps) % _STEPS_BETWEEN_SAMPLES == 2

    def dummy_step(self) -> None:
        """What a data-parallel rank runs when only others have requests."""
        if not self._run.ledger or self._run.dry_runner:
            return
        forward = self._pass = ForwardPass(self._survey.followed, self.inputs, {})
        self._is_dummy = True
        try:
            need(self.worker, "execute_dummy_batch")()
            # Wait for it. This engine did not ask for the step, and may count on each step ending in a wait.
            torch.zeros(1, device=need(self.worker, "device")).item()
        finally:
            self._pass, self._is_dummy = None, False
            self._report(self._run.ledger.dummy_step(forward.dummy_writes()))
        if forward.has_seen_slot_mappings:
            self._run.idle_steps += 1
        else:
            self._write(Entry(not_covered="ledger: what a dummy step writes, since its slots were not seen"))

    def _sample(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        run, ledger = self._run, self._run.ledger
        if run.dry_runner:
            return self._dry_reply
        if not ledger or not self._survey.drafting or run.unseen_drafter:
            return original(*args, **kwargs)
        drafting = self._drafting = drafter.Drafting(
            self.worker,
            self._survey.drafting,
            self._graphs.builder_inputs,
            self._taps,
            lambda operations: self._report(ledger.draft(operations)),
            self._is_sampled,
            self._has_drafters_weights,
        )
        try:
            reply = original(*args, **kwargs)
        finally:
            self._drafting = None
        drafting.close()
        run.unseen_drafter = drafting.unseen
        run.drafter_steps += drafting.passes > 0
        return reply

    def _follow_scheduler(self, output: Any) -> dict[str, Scheduled]:
        run, preempted = self._run, scheduler_output.preempted(output)
        run.running -= {*preempted, *output.finished_req_ids}
        scheduled = scheduler_output.scheduled(output, run.running)
        run.running.update(scheduled)
        if scheduled or preempted:
            names = [request_ids.request_name(request_id) for request_id in preempted]
            run.steps.append(Step(list(scheduled.values()), names, notes.of(output).step or None))
        if run.ledger:
            scheduler_output.announce_requests(output, run.ledger)
        return scheduled

    def _step_dry(
        self, ledger: Ledger, runner: DryRunner, output: Any, scheduled: dict[str, Scheduled]
    ) -> None:
        batch, operations, self._dry_reply = runner.step(output, scheduled)
        operations += scheduler_output.block_operations(output, runner.groups)
        if operations:
            self._report(ledger.step(self._with_owners(batch, output), operations, notes.of(output).step))
            ledger.take_events()  # they would slow the fuzzer, which confirms a find on the full engine
        if batch:
            self._run.checked.update(group.where for group in runner.groups)

    def _check(self, ledger: Ledger, output: Any, forward: ForwardPass, has_run: bool) -> None:
        run = self._run
        operations: list[Operation] = []
        to_zero = need(output, "new_block_ids_to_zero") if has_run else None
        unzeroed = self.junk.zeroing.take_unzeroed(to_zero or [])
        for followed in self._survey.followed:
            group = followed.group
            if output.num_scheduled_tokens and not forward.has_seen(followed):
                run.missed.add(group)
            if group in run.missed:
                continue
            if not followed.states:  # a state is judged by its bytes, whatever moved them
                operations += scheduler_output.block_operations(output, [group], unzeroed)
            if forward.has_built(group):
                operations += forward.operations(followed, has_run)
                if has_run:
                    operations += forward.bytes_left(followed, self._is_sampled)
                if forward.has_seen_layers(followed):
                    run.checked[group.where] += 1
        operations += scheduler_output.block_operations(
            output, [each.group for each in self._survey.drafting], unzeroed
        )
        run.cascade_steps += forward.has_cascade
        run.steps_with[FAST_PREFILL] += forward.has_fast_prefill
        if self._survey.splits_prefills and has_run and output.num_scheduled_tokens:  # a row for each part
            run.steps_with[SPLIT_PREFILL] += len(self.inputs()[0]) > len(output.num_scheduled_tokens)
        run.split_steps += any(each.group.shard.ranks > 1 for each in operations if isinstance(each, Read))
        if operations:
            findings = ledger.step(
                self._with_owners(forward.batch, output), operations, notes.of(output).step
            )
            self._events.add(ledger.take_events())
            self._report(findings, output)
        if not has_run:
            self._report(ledger.conclude_loads())

    def _with_owners(self, batch: Batch | None, output: Any) -> Batch | None:
        if batch is None:
            return None
        owned = notes.of(output).owned
        if not owned.keys() >= batch.scheduled.keys():
            self._run.lacks_notes = True
            return batch
        return dataclasses.replace(batch, owned=owned)

    def _report(self, findings: list[Finding], output: Any = None) -> None:
        for finding in findings:
            self._write(Entry(finding=finding))
        if findings and self.is_astray():  # at once, as a crash may follow
            limit = "the rest of a workload, once the runner has not gone back after a failed load"
            self._write(Entry(not_covered=f"ledger: {limit}"))
        debugger.at_findings(findings, self.worker, output)

    def _build(self, group: AttentionGroup, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        build = functools.partial(original, *args, **kwargs)
        if self._pass is None or self._is_dummy or self._pass.has_built(group):
            return build()
        common = common_of(args, kwargs)
        self._last_common = common
        self._common_prefix = kwargs["common_prefix_len"] if "common_prefix_len" in kwargs else args[0]
        return self._watch(self._pass, group, build, need(common, "block_table_tensor"), common.slot_mapping)

    def _reuse(
        self, group: AttentionGroup, original: Callable[..., Any], metadata: Any, table: Any, slots: Any
    ) -> Any:
        """A group that reuses another's metadata, with its own table and slots."""
        build = functools.partial(original, metadata, table, slots)
        if self._pass is None or self._pass.has_built(group) or self._last_common is None:
            return build()
        reused = self._watch(self._pass, group, build, table, slots)
        if self._run.ledger:
            self._pass.after_reuse(group, reused)
        return reused

    def _watch(
        self, forward: ForwardPass, group: AttentionGroup, build: Callable[[], Any], table: Any, slots: Any
    ) -> Any:
        common, is_followed = self._last_common, self._run.ledger is not None
        if common.block_table_tensor is not table:  # it reuses another group's metadata
            common = copy.copy(common)
            common.block_table_tensor, common.slot_mapping = table, slots
        if not group.holds_state:
            for change in self.on_metadata:
                change(common, group)
            if self._run.loses_writes:
                self.junk.lose_writes(group, slots, near_prompt_ends(common))
        if is_followed:
            forward.before_build(group, common, table, slots)
        metadata = build()
        if group.holds_state:
            for change_result in self.on_state_metadata:
                change_result(common, metadata)
        if is_followed:
            forward.after_build(group, metadata, self._common_prefix)
        return metadata

    def _on_chunks(self, group: AttentionGroup, common: Any, table: Any) -> None:
        if self._pass and self._pass.has_built(group):
            self._pass.split_into_chunks(group, common, table)

    def _enter_context(self, original: Callable[..., Any], forward_context: Any) -> Any:
        if forward_context is not None and not self._is_attached:
            self._graphs.enter_context(forward_context)
        elif forward_context is not None and self._pass and self._run.ledger:
            self._pass.enter_context(forward_context)
        elif forward_context is not None and self._drafting:
            self._drafting.enter_context(forward_context)
        return original(forward_context)

    def _after_replay(self, replay: graphs.Replay) -> None:
        if self._drafting:
            self._drafting.after_replay(replay)

    def _before_replay(self, replay: graphs.Replay) -> None:
        if self._drafting:
            self._drafting.before_replay(replay)
        if self._pass is None:
            return
        capture, layers = replay.capture, self._whole_graph_layers
        if not capture or not layers or capture.is_whole_for(layers):
            self._graph_tokens.append(capture.tokens if capture else 0)
        if self._run.ledger:
            self._pass.before_replay(replay)
