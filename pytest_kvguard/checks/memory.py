"""Whether workers give their memory back. It shuts them down, so it is a case's last check."""

from typing import Any

from pytest_kvguard.checks.examination import Examination
from pytest_kvguard.domain import subjects
from pytest_kvguard.domain.ask import Ask
from pytest_kvguard.domain.findings import Finding
from pytest_kvguard.domain.result import Result


def owes(_examination: Examination, _ask: Ask) -> list[str]:
    return []


def _shut_down(worker: Any) -> Any:
    return worker.kvguard_shut_down()


def run(examination: Examination, _ask: Ask, result: Result) -> None:
    subject, resolved = subjects.check("memory"), examination.built.resolved
    if resolved.capability is None or resolved.peers:
        result.gap(subject, "it needs one engine, on an NVIDIA or virtual GPU")
        return
    for rank, answer in enumerate(examination.engine.run_function("workers", _shut_down)):
        if answer is None:
            result.gap(subject, "the probe saw no cache being made; the case must list it under `checks`")
            continue
        lapses, has_profiled_with_cache = answer
        result.findings += [
            Finding(check="memory", rule=each.rule, message=each.message, rank=rank) for each in lapses
        ]
        result.saw(subject)
        result.metrics["profiled_with_cache"] = int(has_profiled_with_cache)
