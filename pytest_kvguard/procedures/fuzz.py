"""Random schedules on one engine until its time is up, judged by the ledger."""

import itertools
import shlex
import time

from pytest_kvguard.examiner import Examiner
from pytest_kvguard.findings import Finding
from pytest_kvguard.fuzz import finds
from pytest_kvguard.fuzz.search import Search
from pytest_kvguard.fuzz.shrink import shrink
from pytest_kvguard.workloads.schedule import Mode, Workload

# A dry schedule tries the scheduler alone, many times faster. The others try the runner too.
_DRY_FOR_EACH_FULL = 20


def fuzz(examiner: Examiner) -> list[Finding]:
    """Stops at the first find, unless that is of a known bug."""
    case, record = examiner.case, examiner.record
    deadline = time.monotonic() + case.fuzz.seconds
    known_rules = {known.rule for known in case.known_failures}
    found: dict[str, Finding] = {}
    search = Search(examiner.sizes, case.engine.get("seed"))
    for number in itertools.count():
        workload = search.schedule(number)
        is_dry = (number + 1) % (_DRY_FOR_EACH_FULL + 1) and not examiner.sizes.drafter  # drafts need a model
        mode: Mode = "dry" if is_dry else "ledger"
        run = examiner.run(workload, mode)
        examiner.require_ledger_saw(run)
        if run.trace:
            search.learn(workload, run.trace)
        if first := next((finding for finding in run.findings if finding.rule not in found), None):
            if not run.trace:  # a crash leaves no engine to shrink with
                found[run.findings[-1].rule] = _saved(examiner, workload, workload, run.findings[-1])
                break
            found |= _confirm(examiner, workload, first, mode)
        if time.monotonic() > deadline or found.keys() - known_rules:
            break
    record.metrics["fuzz_schedules"] = number + 1
    record.notes.append(f"fuzzed {number + 1} schedules")
    return list(found.values())


def _confirm(examiner: Examiner, workload: Workload, first: Finding, mode: Mode) -> dict[str, Finding]:
    """Shrinks as it was found, and then asks the full engine. What that has shown once stands."""
    rule, seen = first.rule, [first]

    def breaks(tried: Workload, how: Mode = mode) -> bool:
        same = [finding for finding in examiner.run(tried, how).findings if finding.rule == rule]
        seen.extend(same)
        return bool(same)

    smallest = shrink(workload, breaks)
    if breaks(smallest, "ledger") or mode == "ledger":
        return {rule: _saved(examiner, workload, smallest, seen[-1])}
    examiner.record.notes.append(f"{workload.name} broke {rule} in a dry run, but not on the full engine")
    return {}


def _saved(examiner: Examiner, workload: Workload, smallest: Workload, finding: Finding) -> Finding:
    path = finds.save(examiner.runtime.settings.finds, examiner.case, smallest, finding)
    lines = [
        finding.message,
        f"Reduced from {len(workload.requests)} requests to {len(smallest.requests)}.",
        f"replay: pytest -p kvguard --kvguard-replay {shlex.quote(str(path))}",
    ]
    return finding.model_copy(update={"message": "\n".join(lines)})
