"""The logprobs check: along the engine's own tokens, does a reference agree with it?"""

from pytest_kvguard.checks import general_runs
from pytest_kvguard.checks.examination import Examination, Run
from pytest_kvguard.checks.logprobs import causality, comparison, power
from pytest_kvguard.domain import subjects
from pytest_kvguard.domain.ask import Ask
from pytest_kvguard.domain.findings import errors
from pytest_kvguard.domain.result import Result


def owes(examination: Examination, ask: Ask) -> list[str]:
    return general_runs.owed(ask, examination.spec)


def run(examination: Examination, ask: Ask, result: Result) -> None:
    """It fails on its own evidence, and on a workload that went wrong."""
    compared, wrong_only_again = [], []
    for watched in general_runs.runs(examination, ask, result):
        runs = [watched]
        # The ledger's reads wait for the device, which can hide a race. But a run without the ledger
        # would show a bug that it has found again, and with no sign of the cause.
        if not examination.built.device.virtual and not errors(watched.findings):
            runs.append(general_runs.run(examination, watched.workload, "plain"))
        are_right = [_judge(examination, ask, each, result) for each in runs]
        if are_right == [True, False]:
            wrong_only_again.append(watched.workload.name)
        compared.append(watched)
    if wrong_only_again:
        result.notes.append(
            f"Right with the ledger, and wrong when run again without it: {', '.join(wrong_only_again)}. "
            "That points to a race, or to something that another workload left behind."
        )
    power.require(examination, ask, compared, result)
    causality.serve_pairs(examination, ask, compared, result)


def _judge(examination: Examination, ask: Ask, run: Run, result: Result) -> bool:
    """Gives whether it added no error."""
    before = len(result.findings)
    if run.missed_aim:
        result.gap(subjects.workload(run.workload.name), run.missed_aim)
    result.findings += [finding for finding in run.findings if finding.check != "ledger"]
    comparison.compare(examination, ask, run, result)
    return not errors(result.findings[before:])
