"""Decides whom an engine's failure blames. It is vLLM only when the evidence points at nothing else."""

import re
from dataclasses import dataclass
from pathlib import Path

from pytest_kvguard.domain.errors import MissingKernelError, NotRunError, RefusedError, SetupError
from pytest_kvguard.domain.findings import EngineDownError, Finding
from pytest_kvguard.engine.child import ChildLostError
from pytest_kvguard.engine.diagnosis import imports, machine, own_code, selection, settings
from pytest_kvguard.matrix.case import Case
from pytest_kvguard.support import installation, logs
from pytest_kvguard.support.journal import BackendLoad, Journal
from pytest_kvguard.support.raised import Raised

_LOG_LINES = 6
_FATAL_TRACE = re.compile(r"^(?!.*WARNING).*Traceback \(most recent", re.MULTILINE)
# One that only passes a call on. The innermost frame stays, whoever's it is.
_PROBES_FRAME = re.compile(
    r'^  File ".*/pytest_kvguard/(support/patching|inside/probe/).*\n(    .*\n)*(?=  File )', re.MULTILINE
)


def missing_kernel(journal: Journal) -> SetupError | None:
    if builds := journal.failed_builds():
        return SetupError(builds[0])
    kernels = journal.missing_kernels()
    return MissingKernelError(kernels[0]) if kernels else None


@dataclass(frozen=True)
class Diagnosis:
    """Each method gives the exception that the case ends with. Only EngineDownError blames vLLM."""

    case: Case
    virtual: bool
    has_started: bool
    journal: Journal
    log: Path

    def of_exception(self, raised: Raised, retry: settings.Retry) -> Exception:
        if error := self._kernel_fault() or own_code.stated(raised) or missing_kernel(self.journal):
            return error
        if not self.has_started and selection.was_selecting(raised) and (ending := self._selection(raised)):
            return ending
        if error := self._not_vllms(raised) or machine.of_log(raised.message + logs.tail(self.log, 400)):
            return error
        if not self.has_started and (lack := selection.runner_lack(self.case.spec, raised)):
            return NotRunError(lack)
        is_connecting = self.case.spec.hands_over and raised.passed_through("create_connector")
        if is_connecting and (reason := selection.connector_refusal(raised)):
            return RefusedError(reason)
        if error := settings.rejection(self.case, raised, self.has_started, retry):
            return error
        log = "\n".join(_FATAL_TRACE.split(logs.tail(self.log, 400))[0].splitlines()[-_LOG_LINES:])
        origin = f"\nIt was raised from {raised.origin.summary}" if raised.causes else ""
        return self._down("no-crash", f"{raised.summary}{origin}\n{_trace(raised)}\nIts log ends:\n{log}")

    def of_loss(self, lost: ChildLostError) -> Exception:
        """The engine died or hung, and left no exception."""
        error = self._kernel_fault() or missing_kernel(self.journal) or machine.of_disk(self.log.parent)
        if not error and not lost.hung:
            error = machine.of_status(lost.status)
        raised = self.journal.first_raised()
        if raised and not error:  # the others may have waited for that worker
            error = own_code.stated(raised) or self._not_vllms(raised)
        if error:
            return error
        stacks = f"\nIts stacks, innermost frame first:\n{lost.stacks}" if lost.stacks else ""
        what = f"The engine {lost}.{stacks}\nIts log ends:\n{logs.tail(self.log, 60)}"
        return self._down("no-hang" if lost.hung else "no-crash", what)

    def of_answer(self) -> Exception | None:
        """The engine answered, but vLLM may have caught an exception on the way."""
        if error := self._kernel_fault() or missing_kernel(self.journal):
            return error
        if self.has_started:
            return None
        load = self._passed_over()
        return self._unimportable(load, "so vLLM chose another") if load else None

    def _passed_over(self) -> BackendLoad | None:
        chosen = {backend for stages in self.journal.ranks() for backend in stages[-1].backends}
        return imports.passed_over(self.journal.backend_loads(), chosen)

    def _kernel_fault(self) -> Exception | None:
        faults = self.journal.kernel_faults()
        # If vLLM carried on without a kernel, what it would have written may be what led the next astray.
        if not faults or missing_kernel(self.journal):
            return None
        fault = faults[0]
        return self._down(
            fault.rule, f"{fault.message}\nIt was called from, innermost first:\n{fault.callers}"
        )

    def _not_vllms(self, raised: Raised) -> SetupError | None:
        error = machine.of_exception(raised) or imports.of_exception(raised)
        if not error and self.virtual:
            error = own_code.virtual_gpu_lack(raised)
        return error or own_code.mistake(raised)

    def _selection(self, raised: Raised) -> Exception | None:
        if load := self._passed_over():
            return self._unimportable(load, "so vLLM cannot choose it")
        if reason := selection.refusal(self.case.spec, raised):
            return RefusedError(reason)
        if selection.lacks_library(raised):
            return SetupError(
                f"This machine lacks a backend's library. Install it. vLLM says:\n{raised.message}"
            )
        return None

    def _unimportable(self, load: BackendLoad, consequence: str) -> Exception:
        assert load.failure is not None
        what = f"The {load.kind} backend {load.name} does not import, {consequence}."
        if error := own_code.stated(load.failure) or self._not_vllms(load.failure):
            return SetupError(f"{what} {error}")
        return self._down("backend-imports", f"{what}\n{_trace(load.failure)}")

    def _down(self, rule: str, what: str) -> EngineDownError:
        when = "While serving" if self.has_started else "While starting"
        if not self.has_started and (ranks := self.journal.ranks()):
            when += f", after stage {ranks[0][-1].stage}"
        links, checkout = installation.vllm_folder(), installation.vllm_source()
        what = what.replace(f"{links}/", f"{checkout}/")
        return EngineDownError(Finding(check="engine", rule=rule, message=f"{when}: {what}"))


def _trace(raised: Raised) -> str:
    return "\n".join(_PROBES_FRAME.sub("", raised.text).splitlines()[-30:])
