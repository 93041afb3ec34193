"""Random schedules on one engine until its time is up, judged by the ledger."""

import itertools
import shlex
import time

from pytest_kvguard.examiner import Examiner, Run
from pytest_kvguard.findings import Finding
from pytest_kvguard.fuzz import finds, scenarios
from pytest_kvguard.fuzz.shrink import shrink
from pytest_kvguard.workloads.schedule import Workload


def fuzz(examiner: Examiner) -> list[Finding]:
    """Stops at the first find, unless that is of a known bug."""
    case, record = examiner.case, examiner.record
    deadline = time.monotonic() + case.fuzz.seconds
    known_rules = {known.rule for known in case.known_failures}
    found: dict[str, list[Finding]] = {}
    for number in itertools.count(1):
        run = examiner.run(scenarios.schedule(examiner.sizes, f"{case.engine.get('seed')}.{number}"))
        examiner.require_ledger_saw(run)
        record.metrics["fuzz_schedules"] = number
        if new := [finding for finding in run.findings if finding.rule not in found]:
            found[new[0].rule] = _reduce(examiner, run, new[0])
        if time.monotonic() > deadline or found.keys() - known_rules:
            break
    record.notes.append(f"fuzzed {number} schedules")
    return [finding for findings in found.values() for finding in findings]


def _reduce(examiner: Examiner, run: Run, finding: Finding) -> list[Finding]:
    failures = [finding]

    def still_fails(workload: Workload) -> bool:
        same = [other for other in examiner.run(workload).findings if other.rule == finding.rule]
        failures.extend(same)
        return bool(same)

    smallest = (
        shrink(run.workload, still_fails) if run.trace else run.workload
    )  # a crash leaves no engine to ask
    path = finds.save(examiner.runtime.settings.finds, examiner.case, smallest, failures[-1])
    lines = [
        failures[-1].message,
        f"Reduced from {len(run.workload.requests)} requests to {len(smallest.requests)}.",
        f"replay: pytest -p kvguard --kvguard-replay {shlex.quote(str(path))}",
    ]
    return [failures[-1].model_copy(update={"message": "\n".join(lines)})]
