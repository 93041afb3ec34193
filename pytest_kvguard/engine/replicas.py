"""Two data-parallel replicas. Neither can step alone, so both are given every task."""

import shutil
import uuid
from concurrent import futures

from pytest_kvguard.domain.engine import Resolved
from pytest_kvguard.domain.errors import NotRunError
from pytest_kvguard.domain.schedule import Mode, PeerRun, Trace, Workload
from pytest_kvguard.engine import team
from pytest_kvguard.engine.live import Answer, LiveEngine
from pytest_kvguard.engine.runtime import Runtime
from pytest_kvguard.engine.seats import Seat
from pytest_kvguard.matrix.case import Case
from pytest_kvguard.models import store

_NAMES = ("first replica", "second replica")
_KILL_SECONDS = 0.2


class ReplicaTeam(team.Team):
    def __init__(self, case: Case, runtime: Runtime) -> None:
        self._folder = runtime.folder / f"replicas-{uuid.uuid4().hex[:12]}"
        first, second = (
            team.Member(case, runtime, Seat(name, {}, replica=number, meeting_folder=self._folder))
            for number, name in enumerate(_NAMES)
        )
        super().__init__(case, runtime, first, second)

    def _start_members(self) -> tuple[Resolved, Resolved]:
        self._runtime.prepare_model(self._case.spec)  # before two threads would both make it
        store.served_folder(self._case.spec)
        self._folder.mkdir()
        self._resources.callback(shutil.rmtree, self._folder, ignore_errors=True)
        return self._do_together(LiveEngine.start)

    def _do(self, task: team.Task[Answer]) -> Answer:
        return self._do_together(task)[0]

    def _run(self, workload: Workload, mode: Mode) -> Trace:
        if mode == "dry":
            raise NotRunError("a dry run has no forward passes for replicas to share")
        first, second = self._do_together(lambda engine: engine.run(workload, mode))
        first.activity.idle_steps = min(first.activity.idle_steps, second.activity.idle_steps)
        return team.with_peer(first, PeerRun(self._second.seat.name, workload, second), mode)

    def _do_together(self, task: team.Task[Answer]) -> tuple[Answer, Answer]:
        """A replica would wait for ever for one that has failed, so it is then killed."""
        with futures.ThreadPoolExecutor(len(self._members)) as threads:
            jobs = {threads.submit(member.do, task): member for member in self._members}
            try:
                ended, _ = futures.wait(jobs, return_when=futures.FIRST_EXCEPTION)
            finally:
                while futures.wait(jobs, _KILL_SECONDS).not_done:
                    for member in self._members:
                        member.engine.kill()
        # One failure brings on the other. A replica that died with no exception did so first, or by our hand.
        failed = [job for job in jobs if job.exception() and (job in ended or jobs[job].engine.raised_at)]
        if failed:
            min(failed, key=lambda job: jobs[job].engine.raised_at or 0).result()
        first, second = jobs
        return first.result(), second.result()
