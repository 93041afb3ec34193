"""The child side: builds one engine and does as it is asked. The same code serves real and virtual GPUs."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from pytest_kvguard.domain.answers import Evaluation, Rows
from pytest_kvguard.domain.engine import Launch, Place, Resolved
from pytest_kvguard.domain.errors import NotRunError, SetupError
from pytest_kvguard.domain.schedule import Completion, HandOver, Logprobs, Mode, Trace, Workload
from pytest_kvguard.domain.settings import Gsm8k
from pytest_kvguard.domain.snapshot import CoreState, LengthCopy
from pytest_kvguard.domain.spec import merge
from pytest_kvguard.inside import connectors, limits, probe, resolved, swallowed
from pytest_kvguard.inside.core import Core
from pytest_kvguard.inside.driver import Driver
from pytest_kvguard.inside.gsm8k import vllm_harness
from pytest_kvguard.inside.probe import pool
from pytest_kvguard.inside.workers import Workers
from pytest_kvguard.models import id_tokenizer
from pytest_kvguard.models.twins import manifest
from pytest_kvguard.support import functions, journal, tracing
from pytest_kvguard.support.journal import Entry, ProbeConfig
from pytest_kvguard.support.raised import Raised
from pytest_kvguard.support.services import Beat

_VIRTUAL_STEP = 512  # tokens


class EngineService:
    """pytest's side calls these methods through a channel."""

    def __init__(self, beat: Beat) -> None:
        tracing.start()
        self._beat = beat
        self._evaluator: Any = None

    def start(self, plan: Launch) -> Resolved:
        """Gives the settings that vLLM resolved outside its workers."""
        import torch
        import vllm

        arguments = plan.arguments
        folder = ProbeConfig.model_validate_json(os.environ[journal.PROBE_VARIABLE]).folder
        # vLLM's sockets then go with the case's folder, whose path here is always short enough.
        os.environ["VLLM_RPC_BASE_PATH"] = str(folder)
        if plan.virtual:
            from pytest_kvguard.virtual_gpu import platform
            from pytest_kvguard.virtual_gpu.graphs import dynamo

            arguments = merge(platform.engine_arguments(), arguments)
            if plan.compiles:
                dynamo.enable(arguments["compilation_config"]["backend"])
            if arguments["max_num_batched_tokens"] is None:
                # vLLM's choice is for an H100, and its trial step of that size takes a CPU minutes.
                arguments["max_num_batched_tokens"] = max(_VIRTUAL_STEP, arguments["max_num_seqs"] or 0)
            if plan.is_large and arguments["tensor_parallel_size"] == 1:
                torch.set_num_threads(int(os.environ["KVGUARD_THREADS"]))
        if plan.refit and not pool.has_second_fit():
            raise NotRunError("this vLLM has no second auto-fit")
        if arguments.get("disable_cascade_attn") is False:
            limits.require_cascade()
        known = {field.name for field in dataclasses.fields(vllm.EngineArgs)}
        if "allow_deprecated_quantization" in known:  # as in vLLM's CI, whose configs hold such models
            arguments = {"allow_deprecated_quantization": True, **arguments}
        if unknown := arguments.keys() - known:
            raise SetupError(
                f"vLLM has no engine argument {', '.join(sorted(unknown))}. Correct the suite's engine table."
            )
        limits.require_backend(arguments.get("attention_backend"))
        arguments, store = connectors.with_private_store(arguments, folder / "store")
        probe.register()
        swallowed.install(folder)
        try:
            self._llm = vllm.LLM(**arguments)
        except ValueError as error:
            if plan.is_large:
                limits.explain_small_steps(arguments, error)
            raise
        workers = self._workers = Workers(self._llm)
        self._driver = Driver(self._llm, workers, self._beat, folder, store)
        workers.ready()

        config = self._llm.llm_engine.vllm_config
        length = LengthCopy(
            label="front end",
            where="llm_engine.model_config.max_model_len",
            value=config.model_config.max_model_len,
            use="read",
        )
        journal.write(folder, "front-end", Entry(core=CoreState(lengths=[length])))
        return resolved.read(self._llm, kernels=workers.kernels())

    def run(self, workload: Workload, mode: Mode) -> Trace:
        limits.require_left_to_right(self._llm.llm_engine.vllm_config.model_config)
        return self._driver.run(workload, mode)

    def open_run(self, workload: Workload, mode: Mode) -> None:
        limits.require_left_to_right(self._llm.llm_engine.vllm_config.model_config)
        self._driver.open_run(workload, mode)

    def prefill_wave(self, number: int, reuses_free_blocks: bool) -> HandOver | None:
        return self._driver.prefill_wave(number, reuses_free_blocks)

    def serve_wave(self, number: int, hand_over: HandOver) -> bool:
        return self._driver.serve_wave(number, hand_over)

    def attend_to_transfers(self) -> bool:
        return self._driver.attend_to_transfers()

    def close_run(self) -> Trace:
        return self._driver.close_run()

    def failed_handshake(self) -> Raised | None:
        return self._workers.failed_handshake()

    def take_new_lines(self) -> list[str]:
        return Core(self._llm).take_new_lines()

    def prefill(self, completions: list[Completion]) -> list[Logprobs]:
        return self._driver.prefill(completions)

    def run_function(self, place: Place, packed: str) -> list[str]:
        if place == "workers":
            return self._workers.run_function(packed)
        if place == "scheduler":
            return [Core(self._llm).run_function(packed)]
        return [functions.run(self._llm, packed)]

    def stop_at(self, step: int | None, rank: int, why: str) -> None:
        if step:
            Core(self._llm).stop_at(step, why)
        else:
            self._workers.stop(rank, why)

    def encode(self, text: str) -> list[int]:
        config = self._llm.llm_engine.vllm_config.model_config
        takes_images = manifest.image_layout(Path(config.model)) is not None
        if config.skip_tokenizer_init or takes_images or id_tokenizer.is_same(self._llm.get_tokenizer()):
            raise SetupError("This model has no tokenizer. Give prompts as lists of token ids.")
        return list(self._llm.get_tokenizer().encode(text))

    def begin_gsm8k(self, settings: Gsm8k, rows: Rows) -> Evaluation:
        self._evaluator = self._new_evaluator(settings, rows)
        return self.answer_gsm8k(0)

    def answer_gsm8k(self, count: int) -> Evaluation:
        evaluation: Evaluation = self._evaluator.evaluate(count)
        return dataclasses.replace(evaluation, activity=self._driver.take_free_activity())

    def _new_evaluator(self, settings: Gsm8k, rows: Rows) -> Any:
        config, complete = self._llm.llm_engine.vllm_config.model_config, self._driver.complete
        limits.require_left_to_right(config)
        if settings.harness == "vllm":
            return vllm_harness.Evaluator(settings, rows, self._llm, complete)
        from pytest_kvguard.inside.gsm8k import harness  # lm-eval is slow to import

        tokenizer = self._llm.get_tokenizer()
        return harness.Evaluator(settings, rows, tokenizer, config.max_model_len, complete, config)

    def stop(self) -> None:
        self._llm.llm_engine.engine_core.shutdown()
