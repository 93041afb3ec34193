"""The two child processes of a GPU, real and virtual, and the running of a trial on both."""

import contextlib
import os
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pytest_kvguard import virtual_gpu
from pytest_kvguard.conformance import judge
from pytest_kvguard.conformance.site import Site
from pytest_kvguard.conformance.trial import Trial
from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.domain.record import CaseRecord
from pytest_kvguard.engine import launch
from pytest_kvguard.engine.child import Child, ChildLostError, ChildRaisedError, Deadline
from pytest_kvguard.engine.diagnosis import machine
from pytest_kvguard.engine.runtime import Runtime
from pytest_kvguard.engine.servers import ServerSpec
from pytest_kvguard.support import logs, services
from pytest_kvguard.support.services import TrialCalls
from pytest_kvguard.support.trial_results import Result

_PATIENCE_SECONDS = 600
# The caller's environment must not turn the real side into an interpreter, or make it synchronous.
_REAL_SERVER = ServerSpec(
    environment=(
        *launch.PRIVATE.items(),
        ("CUDA_LAUNCH_BLOCKING", "0"),
        ("TORCH_COMPILE_DISABLE", "0"),
        ("TORCHDYNAMO_DISABLE", "0"),
        ("TRITON_INTERPRET", "0"),
    )
)


def virtual_server(capability: tuple[int, int]) -> ServerSpec:
    return ServerSpec(capability, (), tuple(sorted({**launch.PRIVATE, **virtual_gpu.ENVIRONMENT}.items())))


class _Side:
    """A child that is started when needed, and again after it is lost or spoilt."""

    def __init__(
        self,
        runtime: Runtime,
        spec: ServerSpec,
        environment: dict[str, str],
        log: Path,
        first_call: Callable[[TrialCalls], None] | None = None,
    ) -> None:
        self._runtime, self._spec, self._environment, self._log = runtime, spec, environment, log
        self._first_call = first_call
        self._deadline = Deadline(runtime.settings.timeout or _PATIENCE_SECONDS)
        self._child: Child[TrialCalls] | None = None
        self._start_failure: SetupError | None = None

    def _started(self) -> TrialCalls:
        if self._start_failure:
            raise self._start_failure
        if self._child is None:
            try:
                self._child = Child(
                    self._runtime.servers, self._spec, services.TRIALS, self._environment, self._log
                )
                if self._first_call:
                    self._first_call(self._child.service(self._deadline))
            except (OSError, SetupError, ChildLostError, ChildRaisedError) as error:
                self.close()
                cause = error.raised.message if isinstance(error, ChildRaisedError) else error
                self._start_failure = SetupError(f"A process for the trials did not start: {cause}")
                raise self._start_failure from None
        return self._child.service(self._deadline)

    def run(self, call: str, settings: dict[str, Any], seed: int) -> Result:
        try:
            result, is_usable = self._started().run(call, settings, seed)
        except ChildRaisedError as error:
            result, is_usable = Result("broke", message=error.raised.text[-2000:]), False
        except ChildLostError as error:
            # Some kernels refuse by aborting.
            is_own_doing = not error.hung and not machine.of_status(error.status)
            message = f"its process {error}. Its log ends:\n{logs.tail(self._log)}"
            result, is_usable = Result("crashed" if is_own_doing else "broke", message=message), False
        if not is_usable:
            self.close()
        return result

    def close(self) -> None:
        if self._child:
            self._child.close()
            self._child = None


class Bench:
    """Holds a lease on the GPU until it is closed."""

    def __init__(self, runtime: Runtime, site: Site) -> None:
        self.site, self._seed = site, runtime.settings.seed
        self._resources = contextlib.ExitStack()
        virtual = virtual_server(site.capability)
        real_log, reference_log = (runtime.folder / f"trials-{os.getpid()}-{side}.log" for side in "ab")
        self._reference = _Side(runtime, virtual, {}, reference_log)
        if stand_in := site.stand_in:
            self._real = _Side(runtime, virtual, {}, real_log, lambda side: side.rehearse(stand_in))
        else:
            runtime.servers.connect(virtual).close()  # it imports while the real side does
            environment = self._resources.enter_context(runtime.lease(site.placement, 1))
            self._real = _Side(
                runtime, _REAL_SERVER, environment, real_log, lambda side: side.require_real(site.capability)
            )
        self._resources.callback(self._reference.close)
        self._resources.callback(self._real.close)

    def run(self, trial: Trial, record: CaseRecord) -> str | None:
        """Gives the disagreement, if there is one."""
        started = time.monotonic()
        try:
            return self._compare(trial, zlib.crc32(f"{trial.id} {self._seed}".encode()), record)
        finally:
            if trial.spoils_process:
                self._real.close()
            record.seconds = round(time.monotonic() - started, 2)

    def _compare(self, trial: Trial, seed: int, record: CaseRecord) -> str | None:
        if trial.expects is not None:
            return judge.assumed(self._real.run(trial.call, trial.settings, seed), trial.expects)
        if not trial.violation:
            pair = self._both(trial.call, trial.settings, seed)
            problem = judge.legal(pair)
            if not problem and pair.reference.outputs:
                record.metrics["share_of_tolerance"] = round(judge.share_of_tolerance(pair), 3)
            return problem
        # The control goes second, or its right answer could stay in a buffer that the kernel fails to write.
        pair = self._both(trial.call, {**trial.settings, **trial.violation}, seed)
        control = self._both(trial.call, trial.settings, seed)
        if not (problem := judge.illegal(pair, control, trial.is_silent)):
            record.refusal = pair.real.message or "The real kernel answers, but wrongly."
        return problem

    def _both(self, call: str, settings: dict[str, Any], seed: int) -> judge.Pair:
        real = self._real.run(call, settings, seed)
        return judge.Pair(self._reference.run(call, settings, seed), real)

    def close(self) -> None:
        self._resources.close()
