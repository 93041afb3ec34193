"""The ledger check. The ledger itself runs in each worker; this gathers what it found and what it saw."""

from pytest_kvguard.checks import general_runs
from pytest_kvguard.checks.examination import Examination, Run
from pytest_kvguard.domain import subjects
from pytest_kvguard.domain.ask import Ask
from pytest_kvguard.domain.result import Result
from pytest_kvguard.domain.schedule import Activity


def owes(examination: Examination, ask: Ask) -> list[str]:
    return [*general_runs.owed(ask, examination.spec), *owed_groups(examination)]


def owed_groups(examination: Examination) -> list[str]:
    return [subjects.group(group.index, "ledger") for group in examination.built.snapshot.groups]


def run(examination: Examination, ask: Ask, result: Result) -> None:
    for each in general_runs.runs(examination, ask, result):
        take(examination, each, result)
    if queries := examination.activity.quantised_queries:
        result.metrics["quantised_queries"] = sum(queries.values())
    for layer in (layer for layer, count in queries.items() if not count):
        result.gap(
            subjects.check("ledger"), f"no query of {layer}, whose cache is quantised, was worked out again"
        )


def take(examination: Examination, run: Run, result: Result) -> None:
    result.findings += run.findings
    if run.trace:
        account(examination, run.trace.activity, result)
        result.saw(subjects.workload(run.workload.name), run.trace.activity.steps)


def account(examination: Examination, activity: Activity, result: Result) -> None:
    """The ledger must have compared every group at every step, and seen the step behind each token."""
    for group in examination.built.snapshot.groups:
        subject, checked = subjects.group(group.index, "ledger"), activity.checked[group.index]
        if group.index in activity.unfollowed:
            result.gap(subject, activity.unfollowed[group.index])
        elif checked < activity.steps:
            result.gap(
                subject,
                f"the ledger saw {checked} of {activity.steps} steps, so this vLLM builds the group's "
                "attention metadata, or hands it to the layers, in a way that the probe misses",
            )
        elif activity.unseen_tokens:
            result.gap(
                subject,
                f"{activity.unseen_tokens} tokens came out of steps that the ledger never saw, so this vLLM "
                "runs steps in a way that the probe misses",
            )
        result.saw(subject, checked)
