"""What each kind of child does on request. The child's class and its callers are both checked against it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from pytest_kvguard.domain.answers import Evaluation, Rows
from pytest_kvguard.domain.deployment import Judgement, Parsed
from pytest_kvguard.domain.engine import Launch, Place, Resolved, Rounding
from pytest_kvguard.domain.schedule import Completion, HandOver, Logprobs, Mode, Trace, Workload
from pytest_kvguard.domain.settings import Gsm8k
from pytest_kvguard.support.raised import Raised
from pytest_kvguard.support.trial_results import Result

Calls = TypeVar("Calls")
Beat = Callable[[], None]  # tells the parent that work is moving


@dataclass(frozen=True)
class Service(Generic[Calls]):
    """Names a class as module:name, so that only the child imports it. The class is given a Beat."""

    name: str


class EngineCalls(Protocol):
    def start(self, plan: Launch) -> Resolved: ...

    def run(self, workload: Workload, mode: Mode) -> Trace: ...

    def open_run(self, workload: Workload, mode: Mode) -> None:
        """A run that two engines share goes wave by wave."""

    def prefill_wave(self, number: int, reuses_free_blocks: bool) -> HandOver | None: ...

    def serve_wave(self, number: int, hand_over: HandOver) -> bool: ...

    def attend_to_transfers(self) -> bool: ...

    def close_run(self) -> Trace: ...

    def failed_handshake(self) -> Raised | None: ...

    def take_new_lines(self) -> list[str]: ...

    def prefill(self, completions: list[Completion]) -> list[Logprobs]: ...

    def run_function(self, place: Place, packed: str) -> list[str]: ...

    def stop_at(self, step: int | None, rank: int, why: str) -> None: ...

    def encode(self, text: str) -> list[int]: ...

    def begin_gsm8k(self, settings: Gsm8k, rows: Rows) -> Evaluation: ...

    def answer_gsm8k(self, count: int) -> Evaluation: ...

    def stop(self) -> None: ...


class ReferenceCalls(Protocol):
    def score(
        self, folder: str, completions: list[Completion], dtype: str, rounding: Rounding | None
    ) -> list[Logprobs]: ...

    def build_twin(self, real: dict[str, Any], folder: str, queries_per_kv_head: int) -> str | None: ...


class TrialCalls(Protocol):
    def require_real(self, capability: tuple[int, int]) -> None: ...

    def rehearse(self, hook: str) -> None: ...

    def run(self, call: str, settings: dict[str, Any], seed: int) -> tuple[Result, bool]: ...


class ParserCalls(Protocol):
    def parse(self, words: list[str]) -> Parsed | str: ...

    def judge(self, folder: str, arguments: dict[str, Any], variables: dict[str, str]) -> Judgement: ...

    def knows_config(self, model_type: str) -> bool: ...


ENGINE = Service[EngineCalls]("pytest_kvguard.inside.service:EngineService")
PARSER = Service[ParserCalls]("pytest_kvguard.inside.serve_parser:ServeParser")
REFERENCE = Service[ReferenceCalls]("pytest_kvguard.models.reference:Reference")
TRIALS = Service[TrialCalls]("pytest_kvguard.inside.conformance.service:Service")
