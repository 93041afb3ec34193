"""Random schedules on one engine until its time is up, judged by the ledger."""

import itertools
import shlex
import time
from collections.abc import Iterator

from pytest_kvguard.checks import ledger, standing_bugs
from pytest_kvguard.checks.examination import Examination, Run
from pytest_kvguard.domain.ask import Ask
from pytest_kvguard.domain.findings import Finding, errors
from pytest_kvguard.domain.result import Result
from pytest_kvguard.domain.schedule import Mode, Workload
from pytest_kvguard.fuzz import finds, variations
from pytest_kvguard.fuzz.search import Search
from pytest_kvguard.fuzz.shrink import shrink
from pytest_kvguard.support import installation

# A dry schedule tries the scheduler alone, many times faster. The others try the runner too.
_DRY_FOR_EACH_FULL = 20
LEAVE_IT_STUCK = ("request-finishes", "blocks-return-to-pool")  # the next schedule would fail for that
Signature = tuple[str, tuple[str, ...]]


def owes(examination: Examination, _ask: Ask) -> list[str]:
    return ledger.owed_groups(examination)


def run(examination: Examination, ask: Ask, result: Result) -> None:
    """Stops at the first find, unless that is of a known bug and leaves the engine fit to go on."""
    deadline = time.monotonic() + ask.fuzz.seconds
    known = [bug for bug in ask.known_failures if bug.applies_to(installation.vllm_release())]
    known += standing_bugs.in_this_release()
    search = Search(examination.sizes, examination.spec.engine.get("seed"))
    schedules = 0
    for tried, mode, _ in attempts(examination, search):
        schedules += 1
        if tried.trace:
            ledger.account(examination, tried.trace.activity, result)
        for finding in tried.findings:
            if _signature(finding) not in {_signature(each) for each in errors(result.findings)}:
                result.findings += _confirm(examination, tried.workload, finding, mode)
        is_new = any(not any(bug.explains(each) for bug in known) for each in errors(result.findings))
        is_stuck = any(each.rule in LEAVE_IT_STUCK for each in errors(result.findings))
        is_over = time.monotonic() > deadline and schedules >= ask.fuzz.min_schedules
        if is_new or is_stuck or is_over:
            break
    result.metrics["fuzz_schedules"] = schedules
    result.notes.append(f"fuzzed {schedules} schedules")


def attempts(examination: Examination, search: Search) -> Iterator[tuple[Run, Mode, set[str]]]:
    """Until the engine is down. Each comes with its signs: the ledger's states, and vLLM's new lines."""
    engine, sizes = examination.engine, examination.sizes
    needs_model = sizes.drafter or sizes.state_groups or sizes.features - {"prefix-caching"}
    engine.take_new_lines()
    for number in itertools.count():
        workload = search.schedule(number)
        # The first is a full one, so that even the shortest search tries the runner.
        is_dry = number % (_DRY_FOR_EACH_FULL + 1) and not needs_model and _is_plain(workload)
        mode: Mode = "dry" if is_dry else "ledger"
        tried, signs = examination.run(workload, mode), set()
        if tried.trace:
            situations, lines = tried.trace.activity.situations, sorted(engine.take_new_lines())
            # One line stands for all that came with it, or the first schedule's thousands drown the rest.
            search.learn(workload, [*sorted(situations), *lines[:1]])
            signs = {*situations, *lines}
        yield tried, mode, signs
        if engine.crash:
            return


def _is_plain(workload: Workload) -> bool:
    """The dry runner gives no logprobs, follows no stream, and samples what it likes."""
    return not any(
        each.prompt_logprobs or each.continues or each.allowed_token_ids for each in workload.requests
    )


def _signature(finding: Finding) -> Signature:
    return finding.rule, finding.facts


def _confirm(examination: Examination, workload: Workload, first: Finding, mode: Mode) -> list[Finding]:
    """Shrinks as it was found, and then asks the full engine. Whatever that engine shows is reported."""
    shown: dict[Signature, tuple[Workload, Finding]] = {}  # each with the last schedule that showed it
    if mode == "ledger" or examination.engine.crash:
        shown[_signature(first)] = workload, first

    def breaks(candidate: Workload, how: Mode = mode) -> bool:
        if examination.engine.crash or not variations.is_valid(candidate, examination.sizes):
            return False
        tried = examination.run(candidate, how)
        if how == "ledger" or not tried.trace:
            shown.update({_signature(finding): (candidate, finding) for finding in tried.findings})
        return _signature(first) in map(_signature, tried.findings)

    if first.rule not in LEAVE_IT_STUCK:
        breaks(shrink(workload, breaks, block_size=examination.sizes.block_size), "ledger")
    if _signature(first) not in shown:  # the full engine may need a request that the dry one could do without
        breaks(workload, "ledger")
    found = [_saved(examination, workload, smallest, finding) for smallest, finding in shown.values()]
    if _signature(first) not in shown:
        message = f"A dry run broke this rule, but the full engine did not.\n{first.message}"
        found.append(first.model_copy(update={"severity": "warning", "message": message}))
    return found


def _saved(examination: Examination, workload: Workload, smallest: Workload, finding: Finding) -> Finding:
    path = finds.save(examination.settings.finds, examination.spec, smallest, finding)
    lines = [
        finding.message,
        f"Reduced from {len(workload.requests)} requests to {len(smallest.requests)}.",
        f"replay: pytest -p kvguard --kvguard-replay {shlex.quote(str(path))}",
    ]
    saved = finding.model_copy(update={"message": "\n".join(lines)})
    examination.keep(examination.origins[finding], [saved])
    return saved
