"""Whether a block's hash follows what its keys depend on, and nothing else. It needs no model's step."""

from typing import Any

from pytest_kvguard.checks.examination import Examination
from pytest_kvguard.domain import subjects
from pytest_kvguard.domain.ask import Ask
from pytest_kvguard.domain.findings import Finding
from pytest_kvguard.domain.result import Result


def owes(_examination: Examination, _ask: Ask) -> list[str]:
    return []


def _try_hashes(scheduler: Any) -> Any:
    return scheduler.kvguard_probe.try_hashes()


def run(examination: Examination, _ask: Ask, result: Result) -> None:
    subject = subjects.check("hashes")
    for answer in examination.engine.run_function("scheduler", _try_hashes):
        if answer is None:
            result.gap(subject, "this engine hashes no blocks, since it has no prefix cache or connector")
            continue
        lapses, trials, lookahead = answer
        result.findings += [Finding(check="hashes", rule=each.rule, message=each.message) for each in lapses]
        result.saw(subject, trials)
        result.metrics |= {"hash_trials": trials, "hash_lookahead": lookahead}
