"""A decoder and its prefiller. pytest's process is the router between them."""

import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from pytest_kvguard.domain.engine import Resolved
from pytest_kvguard.domain.errors import RefusedError
from pytest_kvguard.domain.findings import Finding
from pytest_kvguard.domain.schedule import PREFILLER, Mode, PeerRun, Request, Trace, Workload
from pytest_kvguard.domain.spec import EngineSpec
from pytest_kvguard.engine import team
from pytest_kvguard.engine.diagnosis import selection
from pytest_kvguard.engine.live import Answer, LiveEngine
from pytest_kvguard.engine.runtime import Runtime
from pytest_kvguard.engine.seats import Seat
from pytest_kvguard.matrix.case import Case

_EXTRA = "kv_connector_extra_config"
# No lease runs out on a slow machine, and a block that only its expiry would free shows as a leak.
_NIXL_DEFAULTS = {"kv_lease_duration": 3600, "num_threads": 0}
_TRIAL = Workload("handshake", [Request(name="trial", prompt=[3, 4, 5, 6], max_tokens=1, handed_over=True)])


class HandOverTeam(team.Team):
    def __init__(self, case: Case, runtime: Runtime) -> None:
        spec = case.spec
        self._decoder = team.Member(case, runtime, _seat(spec, "decoder", "kv_consumer"))
        own_case = case.replace(**(spec.prefiller or {}))
        self._prefiller = team.Member(own_case, runtime, _seat(spec, PREFILLER, "kv_producer"))
        super().__init__(case, runtime, self._decoder, self._prefiller)
        self._uncompared: dict[int, str] = {}  # the decoder's groups that the ledger lost in the latest run

    def take_ledger_findings(self) -> list[Finding]:
        findings = super().take_ledger_findings()
        return [each for each in findings if PREFILLER in each.facts or each.group not in self._uncompared]

    def _start_members(self) -> tuple[Resolved, Resolved]:
        resolved = self._decoder.do(LiveEngine.start), self._prefiller.do(LiveEngine.start)
        if self._prefiller.spec.axes != self._decoder.spec.axes:  # vLLM compares them only once they meet
            self._try_hand_over()
        return resolved

    def _try_hand_over(self) -> None:
        self._open_run(_TRIAL, "plain")
        self._serve_wave(_TRIAL, 0)
        raised = self._decoder.call(lambda engine: engine.failed_handshake())
        if raised and (reason := selection.connector_refusal(raised)):
            raise RefusedError(reason)
        for member in self._members:
            member.call(lambda engine: engine.close_run())

    def _do(self, task: team.Task[Answer]) -> Answer:
        return self._decoder.do(task)

    def _run(self, workload: Workload, mode: Mode) -> Trace:
        prefills = workload.for_prefiller()
        self._uncompared = self._recut_states() if prefills.requests and mode == "ledger" else {}
        if not prefills.requests:
            return self._decoder.do(lambda engine: engine.run(workload, mode))
        self._open_run(workload, mode)
        for number in workload.waves:
            if not self._serve_wave(workload, number):
                break
        trace = self._decoder.call(lambda engine: engine.close_run())
        own = self._prefiller.call(lambda engine: engine.close_run())
        if mode == "ledger":
            self._decoder.engine.keep_events(workload)
        trace.activity.unfollowed |= self._uncompared
        return team.with_peer(trace, PeerRun(PREFILLER, prefills, own), mode)

    def _open_run(self, workload: Workload, mode: Mode) -> None:
        self._prefiller.call(lambda engine: engine.open_run(workload.for_prefiller(), mode))
        self._decoder.call(lambda engine: engine.open_run(workload, mode))

    def _recut_states(self) -> dict[int, str]:
        """Keys are fingerprinted head by head, but a state only as the whole of one rank's share."""
        if self._prefiller.spec.tensor_parallel == self._decoder.spec.tensor_parallel:
            return {}
        reason = "the ledger cannot compare states between engines of unequal tensor parallelism"
        return {group.index: reason for group in self.stages()[0][-1].groups if group.holds_state}

    def _serve_wave(self, workload: Workload, number: int) -> bool:
        is_pool_tight = workload.pool_blocks is not None
        hand_over = self._prefiller.call(lambda engine: engine.prefill_wave(number, is_pool_tight))
        if hand_over is None:
            return False
        is_over = threading.Event()
        with ThreadPoolExecutor(1) as background:
            attending = background.submit(self._attend_to_transfers, is_over)
            try:
                return self._decoder.call(lambda engine: engine.serve_wave(number, hand_over))
            finally:
                is_over.set()
                attending.result()  # if the prefiller went down, that is why the decoder did

    def _attend_to_transfers(self, is_over: threading.Event) -> None:
        """A prefiller sends, renews leases and frees blocks only while it is stepped."""
        has_more = True
        while has_more and not is_over.is_set():
            has_more = self._prefiller.call(lambda engine: engine.attend_to_transfers())


def _seat(spec: EngineSpec, name: str, role: str) -> Seat:
    connector: dict[str, Any] = {"engine_id": name}
    if spec.connector.get("kv_role") != "kv_both":
        connector["kv_role"] = role
    if spec.uses_nixl:
        asked = spec.connector.get(_EXTRA) or {}
        connector[_EXTRA] = _NIXL_DEFAULTS | asked
        if asked.get("bidirectional_kv_xfer"):  # a gap: no second turn would fetch what the decoder holds
            connector[_EXTRA]["bidirectional_kv_xfer"] = False
    return Seat(name, {}, connector, case_id=spec.id)
