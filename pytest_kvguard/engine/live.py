"""One case's engine, from the pytest side."""

import contextlib
import dataclasses
import os
import shutil
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from pytest_kvguard.checks import features
from pytest_kvguard.domain.answers import Evaluation, Rows
from pytest_kvguard.domain.engine import Device, Place, Resolved, Rounding
from pytest_kvguard.domain.errors import NO_FAULT_OF_VLLM, NotRunError, SetupError
from pytest_kvguard.domain.findings import EngineDownError, Finding
from pytest_kvguard.domain.history import Event
from pytest_kvguard.domain.schedule import Completion, Logprobs, Mode, Trace, Workload
from pytest_kvguard.domain.settings import Gsm8k
from pytest_kvguard.domain.snapshot import CoreState, State
from pytest_kvguard.domain.spec import merge
from pytest_kvguard.engine import case_files, devices, launch, limits, seats
from pytest_kvguard.engine.child import Child, ChildLostError, ChildRaisedError, Deadline
from pytest_kvguard.engine.console import Console
from pytest_kvguard.engine.diagnosis import Diagnosis, machine
from pytest_kvguard.engine.runtime import Runtime
from pytest_kvguard.matrix.axes import core
from pytest_kvguard.matrix.case import Case
from pytest_kvguard.models import generated, store
from pytest_kvguard.support import event_log, functions, installation, logs, services, tracing
from pytest_kvguard.support.journal import Journal
from pytest_kvguard.support.raised import Raised
from pytest_kvguard.support.services import EngineCalls

Answer = TypeVar("Answer")
Call = Callable[[EngineCalls], Answer]

_STOP_SECONDS = 20
_STALL_SECONDS = 300
_LONGEST_VIRTUAL_SILENCE = 900  # its kernels are quick to build


class LiveEngine:
    """A real vLLM, in a child of a fork server."""

    def __init__(self, case: Case, runtime: Runtime, seat: seats.Seat | None = None) -> None:
        self._seat = seat
        self._case, self._spec, self._runtime = case, case.spec, runtime
        self._folder = runtime.folder / f"case-{uuid.uuid4().hex[:12]}"  # made only if there is an engine
        self._journal = Journal(self._folder)
        self._log = self._folder / "engine.log"
        self.device: Device | None = None
        self.arguments: dict[str, Any] = {}
        self.crash: Finding | None = None
        self._has_started = False
        self._child: Child[EngineCalls] | None = None
        self._raised: Raised | None = None
        self._failure: Exception | None = None
        self._findings_taken = 0
        self._resources = contextlib.ExitStack()

    def place(self) -> devices.Placement:
        """It first raises whatever keeps the case from being tried."""
        if not installation.has_vllm():
            raise NotRunError("vLLM is not installed")
        spec = self._spec
        placement = self._runtime.place(self._case)
        virtual = placement.virtual
        self.device = Device(placement.description, virtual, placement.capability)
        limits.require_offered(spec)
        limits.require_startable(spec)
        limits.require_libraries(spec)
        return placement

    def start(self) -> Resolved:
        spec, placement = self._spec, self.place()
        self._runtime.prepare_model(spec)
        plan = launch.launch(
            spec,
            store.served_folder(spec, placement.capability),
            placement.virtual,
            placement.capability,
            store.drafter_folder(spec),
            generated.tokenizer_folder() if features.asks_for_grammars(spec) else None,
        )
        if self._seat and spec.connector:
            arguments = merge(plan.arguments, {"kv_transfer_config": self._seat.connector})
            plan = dataclasses.replace(plan, arguments=arguments)
        self.arguments = plan.arguments
        try:
            self._fork(placement)
        except OSError as error:
            raise machine.of_own_error(error) from None
        except SetupError as error:
            raise machine.of_disk(self._runtime.folder) or error from None
        resolved = self.call(lambda engine: engine.start(plan))
        if resolved.source != installation.vllm_source():
            paths = f"{resolved.source}, and pytest the one in {installation.vllm_source()}"
            raise self._end_with(
                SetupError(f"The engine imported the vLLM in {paths}. Pass --kvguard-vllm DIR.")
            )
        self._has_started = True
        return resolved

    def _fork(self, placement: devices.Placement) -> None:
        spec, settings, virtual = self._spec, self._runtime.settings, placement.virtual
        self._folder.mkdir()
        replica = self._seat if spec.replicas > 1 else None
        meeting_folder = replica.meeting_folder if replica else None
        folder = self._folder_alias()
        environment = launch.environment(
            spec,
            folder,
            virtual,
            settings.fault,
            settings.fault_rank,
            meeting_folder,
            "memory" in self._case.ask.checks,
        )
        console = Console(folder / "console", self._log, self._runtime.terminal)
        self._resources.callback(console.close)
        environment[logs.CONSOLE_VARIABLE] = str(console.address)
        if settings.pdb:
            environment |= {logs.PDB_VARIABLE: "1", **launch.NO_LIMIT_ON_STEPS}  # whatever the suite sets
        if replica:
            environment |= seats.replica_variables(replica.replica, spec.replicas)
        environment["KVGUARD_THREADS"] = str(max(len(os.sched_getaffinity(0)) // settings.workers, 1))
        environment[tracing.CASE_VARIABLE] = (self._seat and self._seat.case_id) or spec.id
        if spec.connector:
            environment |= seats.connector_variables(self._resources.enter_context(seats.reserved_port()))
        if self._seat:
            environment |= self._seat.gpus
        elif placement.candidates:
            lease = self._runtime.lease(placement, spec.ranks)
            environment |= self._resources.enter_context(lease)
        server = self._runtime.server_for(self._case, virtual)
        self._child = Child(self._runtime.servers, server, services.ENGINE, environment, self._log, console)
        self._resources.callback(self._child.close)

    def _folder_alias(self) -> Path:
        """A path that is short enough for a socket, and safe in a URL, whatever TMPDIR is."""
        descriptor = os.open(self._folder, os.O_RDONLY)
        self._resources.callback(os.close, descriptor)
        return Path(f"/proc/{os.getpid()}/fd/{descriptor}")

    def stages(self) -> list[list[State]]:
        return self._journal.ranks()

    def core(self) -> CoreState:
        return self._journal.core()

    def not_covered(self) -> list[str]:
        return self._journal.not_covered()

    def run(self, workload: Workload, mode: Mode) -> Trace:
        trace = self.call(lambda engine: engine.run(workload, mode))
        if mode == "ledger":
            self.keep_events(workload)
        return trace

    def keep_events(self, workload: Workload) -> None:
        try:
            event_log.keep(self._folder, workload.name)
        except OSError as error:
            raise self._end_with(machine.of_own_error(error)) from None

    def take_ledger_findings(self) -> list[Finding]:
        new = self._journal.findings()[self._findings_taken :]
        self._findings_taken += len(new)
        return new

    def history(self, finding: Finding) -> list[Event]:
        is_late = finding.check == "logprobs"
        folder = event_log.kept_folder(self._folder, finding.workload or "") if is_late else self._folder
        return event_log.read(folder, finding.rank or 0)

    def stop_at(self, finding: Finding, step: int | None) -> None:
        self.call(lambda engine: engine.stop_at(step, finding.rank or 0, str(finding)))

    def take_new_lines(self) -> list[str]:
        return self.call(lambda engine: engine.take_new_lines())

    def prefill(self, completions: list[Completion]) -> list[Logprobs]:
        return self.call(lambda engine: engine.prefill(completions))

    def reference(
        self, completions: list[Completion], dtype: str = "float32", rounding: Rounding | None = None
    ) -> list[Logprobs]:
        folder = store.served_folder(self._spec, self.device.capability if self.device else None)
        return self._runtime.reference(folder, completions, dtype, rounding)

    def run_function(self, place: Place, function: Callable[[Any], Any]) -> list[Any]:
        packed = functions.pack(function)
        return [
            functions.result(each) for each in self.call(lambda engine: engine.run_function(place, packed))
        ]

    def encode(self, text: str) -> list[int]:
        return self.call(lambda engine: engine.encode(text))

    def begin_gsm8k(self, settings: Gsm8k, rows: Rows) -> Evaluation:
        return self.call(lambda engine: engine.begin_gsm8k(settings, rows))

    def answer_gsm8k(self, count: int) -> Evaluation:
        return self.call(lambda engine: engine.answer_gsm8k(count))

    def has_fault_fired(self) -> bool:
        return self._journal.fault_fired()

    def call(self, call: Call[Answer]) -> Answer:
        """After a failure, every later call cites it."""
        if self._failure:
            raise self._failure
        assert self._child is not None
        assert self.device is not None
        diagnosis = Diagnosis(self._case, self.device.virtual, self._has_started, self._journal, self._log)
        try:
            answer = call(self._child.service(self._deadline(self.device)))
        except ChildRaisedError as error:
            # The journal has what a worker raised. Of that, the front end may say only that it failed.
            first = self._journal.first_raised()
            if self._has_started and error.raised.own_kind == "setup" and not first:
                raise SetupError(error.raised.message) from None  # a bad request, and the engine is unharmed
            self._raised = error.raised if error.raised.own_kind or not first else first
        except ChildLostError as error:
            self._raised = None if error.hung else self._journal.first_raised()
            if not self._raised:
                raise self._end_with(diagnosis.of_loss(error)) from None
        except OSError as error:
            raise self._end_with(machine.of_own_error(error)) from None
        else:
            if failure := diagnosis.of_answer():
                raise self._end_with(failure)
            return answer
        self._resources.close()  # a retry needs its GPUs
        raise self._end_with(diagnosis.of_exception(self._raised, lambda case: self._retry(case, call)))

    @property
    def raised_at(self) -> float | None:
        """When the exception that ended it was raised, if one did."""
        return self._raised.at if self._raised else None

    def kill(self) -> None:
        """From any thread. A call that is waiting for it then fails."""
        if self._child:
            self._child.kill()

    def _deadline(self, device: Device) -> Deadline:
        starting = not self._has_started
        has_failed = None if starting else self._journal.first_raised
        if asked := self._runtime.settings.timeout or self._case.ask.limit("timeout", _STALL_SECONDS):
            return Deadline(asked, starting, has_failed=has_failed)
        longest = _LONGEST_VIRTUAL_SILENCE if device.virtual else None
        return Deadline(_STALL_SECONDS, starting, longest, has_failed)

    def _end_with(self, failure: Exception) -> Exception:
        self._failure = failure
        if isinstance(failure, EngineDownError):
            self.crash = failure.finding
        self._resources.close()
        return failure

    def _retry(self, case: Case, call: Call[object]) -> Raised | None:
        """What another case's engine raises, when it is taken as far as this one came."""
        other = LiveEngine(case, self._runtime, self._seat)
        with (
            contextlib.closing(other),
            contextlib.suppress(EngineDownError, *NO_FAULT_OF_VLLM),
        ):
            other.start()
            if self._has_started:
                other.call(call)
        return other._raised

    def close(self, keep_in: Path | None = None) -> None:
        # Killed outright, vLLM's other processes would leave shared memory behind.
        has_helpers = self._spec.ranks * self._spec.replicas > 1 or core.is_separate(self._spec)
        try:
            if self._child and self._has_started and has_helpers and not self._failure:
                with contextlib.suppress(ChildLostError, ChildRaisedError):
                    self._child.service(Deadline(_STOP_SECONDS)).stop()
        finally:
            self._failure = self._failure or SetupError("This case's engine has been closed.")
            self._resources.close()
        if not self._child:
            return
        try:
            stages = self.stages()  # the last reading of the journal
            if keep_in:
                case_files.write(keep_in, stages, self._log)
        finally:
            shutil.rmtree(self._folder, ignore_errors=True)
