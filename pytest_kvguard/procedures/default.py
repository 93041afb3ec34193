"""The checks that every case gets. Each fails on its own evidence, and on a workload that went wrong."""

from pytest_kvguard.examiner import Examiner
from pytest_kvguard.findings import Finding
from pytest_kvguard.procedures import comparison


def geometry(examiner: Examiner) -> list[Finding]:
    return [finding for finding in examiner.record.findings if finding.check == "geometry"]


def ledger(examiner: Examiner) -> list[Finding]:
    runs = examiner.general_runs()
    for run in runs:
        examiner.require_ledger_saw(run)
    return [finding for run in runs for finding in run.findings]


def logprobs(examiner: Examiner) -> list[Finding]:
    runs = examiner.general_runs()
    if not examiner.record.virtual:  # the ledger's reads wait for the device, which can hide a race
        runs += [examiner.run(run.workload, "plain") for run in runs]
    findings = [finding for run in runs for finding in comparison.compare(examiner, run)]
    return findings + [finding for run in runs for finding in run.findings if finding.check != "ledger"]
