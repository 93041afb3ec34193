"""An engine with no vLLM, on which verdicts are tested in milliseconds. A test subclasses it to break it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from pytest_kvguard.checks import features, sizing
from pytest_kvguard.domain.answers import Evaluation, Rows
from pytest_kvguard.domain.engine import Device, Place, Resolved, Rounding
from pytest_kvguard.domain.errors import NotRunError, RefusedError, SetupError
from pytest_kvguard.domain.findings import EngineDownError, Finding
from pytest_kvguard.domain.history import Event
from pytest_kvguard.domain.images import ImageLayout
from pytest_kvguard.domain.schedule import Activity, Completion, Logprobs, Mode, Sizes, Trace, Workload
from pytest_kvguard.domain.settings import Gsm8k
from pytest_kvguard.domain.snapshot import CoreState, State
from pytest_kvguard.engine.fake import geometry, scheduler
from pytest_kvguard.matrix.axes import core, engine_table, gpu
from pytest_kvguard.matrix.case import Case
from pytest_kvguard.models import families, store, tiny

_IMAGE = ImageLayout(width=6, height=4, sent=(504,), expanded=(505, *[504] * 24, 506), token=504)


class FakeEngine:
    """Healthy, and built as its case asks. It has no tokenizer."""

    scheduler_class = scheduler.Scheduler

    def __init__(self, case: Case) -> None:
        self.case, self.spec = case, case.spec
        self.device: Device | None = None
        self.arguments = self.spec.arguments
        self.crash: Finding | None = None
        self.ranks: list[list[State]] = []
        self.ledger_findings: list[Finding] = []  # those not yet taken
        self.served: list[str] = []  # the names of the workloads, in order
        self.prefix_caching: bool = self.spec.engine.get("enable_prefix_caching") is not False
        self.chunked_prefill: bool = self.spec.arguments.get("enable_chunked_prefill") is not False
        self.drafter, self.drafts = sizing.asked_drafter(self.spec)

    def start(self) -> Resolved:
        spec = self.spec
        if self.case.ask.needs_real_gpu:
            raise NotRunError(f"it needs a real {spec.gpu} GPU")
        self.device = Device(f"fake {spec.gpu}", virtual=True)
        if (spec.block_size or 16) % 16:
            raise RefusedError("block_size not supported")
        self.ranks = [geometry.stages(spec, rank) for rank in range(spec.ranks)]
        self._core = geometry.core(self.ranks[0][-1])
        return Resolved(
            dtype=geometry.dtype(spec),
            kv_cache_dtype=spec.kv_cache_dtype,
            vocabulary=tiny.VOCABULARY,
            prefix_caching=self.prefix_caching,
            chunked_prefill=self.chunked_prefill,
            priorities=spec.engine.get("scheduling_policy") == "priority",
            drafts=self.drafts if self.drafter else 0,
            drafter=self.drafter,
            has_separate_core=core.is_separate(spec),
            capability=gpu.capability(spec.gpu),
            config={
                "model_config.model": str(store.served_folder(spec)),
                "parallel_config.tensor_parallel_size": spec.tensor_parallel,
                **{place: spec.engine.get(name) for name, place in engine_table.IN_CONFIG.items()},
            },
            image=_IMAGE if families.describe(spec.model).is_sent_images(spec.engine) else None,
        )

    def stages(self) -> list[list[State]]:
        return self.ranks

    def core(self) -> CoreState:
        return self._core

    def not_covered(self) -> list[str]:
        return []

    def run(self, workload: Workload, mode: Mode) -> Trace:
        if self.crash:
            raise EngineDownError(self.crash)
        self.served.append(workload.name)
        state = self.ranks[0][-1]
        sizes = Sizes(
            block_size=state.block_size,
            kernel_block_size=state.block_size,
            max_model_len=state.max_model_len,
            usable_blocks=(state.num_blocks or 1) - 1,
            max_num_seqs=state.max_num_seqs,
            step_tokens=state.max_num_batched_tokens,
            vocabulary=tiny.VOCABULARY,
            prefix_caching=self.prefix_caching,
            chunked_prefill=self.chunked_prefill,
            drafts=self.drafts,
            drafter=self.drafter,
            groups=len(state.groups),
            long_prefill_token_threshold=self.spec.engine.get("long_prefill_token_threshold", 0),
            prompt_lookup=sizing.asked_prompt_lookup(self.spec),
            features=frozenset(feature.name for feature in features.asked(self.spec)),
            recomputes_failed_loads=self.spec.connector.get("kv_load_failure_policy") == "recompute",
        )
        stepper = self.scheduler_class(sizes)
        stepper.run(workload)
        activity = Activity.of(stepper.steps)
        if state.graphs:
            activity.graph_replays = activity.replayed_steps = activity.padded_steps = activity.steps
        if mode != "plain":
            activity.checked[0] = activity.steps
        return Trace(
            list(stepper.completions.values()),
            stepper.steps,
            scheduler.STEP_LIMIT,
            activity,
            1,
            stepper.ending,
            interrupted=stepper.interrupted,
        )

    def go_down(self, message: str = "The engine was ended by SIGSEGV.") -> NoReturn:
        self.crash = Finding(check="engine", rule="no-crash", message=message)
        raise EngineDownError(self.crash)

    def take_ledger_findings(self) -> list[Finding]:
        taken, self.ledger_findings = self.ledger_findings, []
        return taken

    def history(self, finding: Finding) -> list[Event]:
        return []

    def stop_at(self, finding: Finding, step: int | None) -> None:
        raise SetupError("This engine has no process to stop.")

    def take_new_lines(self) -> list[str]:
        return []

    def prefill(self, completions: list[Completion]) -> list[Logprobs]:
        return self.reference(completions)

    def reference(
        self, completions: list[Completion], dtype: str = "float32", rounding: Rounding | None = None
    ) -> list[Logprobs]:
        return [[{token: scheduler.LOGPROB} for token in done.tokens] for done in completions]

    def run_function(self, place: Place, function: Callable[[Any], Any]) -> list[Any]:
        raise SetupError("This engine has no vLLM to run a function in.")

    def encode(self, text: str) -> list[int]:
        raise SetupError("This model has no tokenizer. Give prompts as lists of token ids.")

    def begin_gsm8k(self, settings: Gsm8k, rows: Rows) -> Evaluation:
        raise SetupError("This model has no tokenizer.")

    def answer_gsm8k(self, count: int) -> Evaluation:
        raise SetupError("This model has no tokenizer.")

    def has_fault_fired(self) -> bool:
        return False

    def close(self, keep_in: Path | None = None) -> None:
        pass
