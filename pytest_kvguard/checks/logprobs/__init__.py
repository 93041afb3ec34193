"""The logprobs check: along the engine's own tokens, does a reference agree with it?"""

from pytest_kvguard.checks import general_runs
from pytest_kvguard.checks.examination import Examination
from pytest_kvguard.checks.logprobs import causality, comparison, power
from pytest_kvguard.domain import subjects
from pytest_kvguard.domain.ask import Ask
from pytest_kvguard.domain.findings import errors
from pytest_kvguard.domain.result import Result


def owes(examination: Examination, ask: Ask) -> list[str]:
    return general_runs.owed(ask, examination.spec)


def run(examination: Examination, ask: Ask, result: Result) -> None:
    """It fails on its own evidence, and on a workload that went wrong."""
    compared = []
    for watched in general_runs.runs(examination, ask, result):
        runs = [watched]
        # The ledger's reads wait for the device, which can hide a race. But a run without the ledger
        # would show a bug that it has found again, and with no sign of the cause.
        if not examination.built.device.virtual and not errors(watched.findings):
            runs.append(general_runs.run(examination, watched.workload, "plain"))
        for each in runs:
            if each.missed_aim:
                result.gap(subjects.workload(each.workload.name), each.missed_aim)
            result.findings += [finding for finding in each.findings if finding.check != "ledger"]
            comparison.compare(examination, ask, each, result)
        compared.append(watched)
    power.require(examination, ask, compared, result)
    causality.serve_pairs(examination, ask, compared, result)
