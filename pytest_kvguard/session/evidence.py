"""What a case's record keeps of its runs, for whoever follows a finding or compares two builds."""

from collections.abc import Sequence

from pytest_kvguard.checks.examination import Run
from pytest_kvguard.domain.findings import Finding, errors
from pytest_kvguard.domain.record import CaseRecord
from pytest_kvguard.domain.schedule import Request, Trace, Workload
from pytest_kvguard.domain.settings import KnownFailure
from pytest_kvguard.domain.spec import EngineSpec
from pytest_kvguard.fuzz import causes, finds
from pytest_kvguard.matrix.deployment import line

_FOR_A_START = Workload("start", [Request(name="any", prompt=[3], max_tokens=1)])


def add_findings(
    record: CaseRecord, spec: EngineSpec, origins: dict[Finding, Run], known: Sequence[KnownFailure]
) -> None:
    found = errors(record.findings)
    for run in (origins[finding] for finding in found if finding in origins):
        sent = {request.name: list(request.prompt) for request in run.workload.requests}
        record.prompts[run.workload.name] = sent | {done.name: done.prompt for done in run.completions}
    new = [finding for finding in found if not any(bug.explains(finding) for bug in known)] or found
    runs = [origins[finding] for finding in new if finding in origins]
    record.block_map = next((run.block_map for run in runs if run.block_map), None)
    # A wrong output tells more than the wrong size behind it.
    for finding in (causes.nearest([each for each in new if each in origins]) or causes.nearest(new))[:1]:
        find = finds.of(spec, origins[finding].workload if finding in origins else _FOR_A_START, finding)
        record.find = line.table_without_secrets(find.model_dump(by_alias=True, exclude_defaults=True))


def counts(trace: Trace) -> dict[str, int]:
    return {
        "cached tokens": trace.activity.cached_tokens,
        "evictions": trace.ending.evictions,
        "preemptions": trace.activity.preemptions,
    }
