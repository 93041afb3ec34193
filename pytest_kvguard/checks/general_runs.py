"""Runs the general workloads that a test asks for. The ledger and logprobs share the runs."""

import contextlib
import dataclasses
from collections.abc import Iterator

from pytest_kvguard.checks import features, graphs, sizing
from pytest_kvguard.checks.examination import Examination, Run, timed
from pytest_kvguard.domain import subjects
from pytest_kvguard.domain.ask import Ask
from pytest_kvguard.domain.result import Result
from pytest_kvguard.domain.schedule import PREFILLER, Mode, Workload
from pytest_kvguard.domain.spec import PRODUCTION, EngineSpec
from pytest_kvguard.domain.tally import FOCUSED
from pytest_kvguard.workloads import general
from pytest_kvguard.workloads.builder import MisfitError

# Token budgets, for each workload.
_REAL_BUDGET, _LONGEST_REAL_REQUEST = 50_000, 1 << 18
_VIRTUAL_BUDGET, _VIRTUAL_LARGE_MODEL_BUDGET = 10_000, 2_500


def owed(ask: Ask, spec: EngineSpec) -> list[str]:
    return [subjects.workload(name) for name in _names(ask, spec)]


def _names(ask: Ask, spec: EngineSpec) -> list[str]:
    called_for = features.workloads(spec)
    usual = general.AT_SCALE if spec.scale == PRODUCTION else general.GENERAL
    defaults = [*usual, *called_for]
    if not ask.has_default_workloads:
        defaults = [name for name in defaults if ask.has_shapes and name not in general.OF_LIFETIMES]
    return list(dict.fromkeys([*defaults, *ask.named_workloads]))


def runs(examination: Examination, ask: Ask, result: Result) -> Iterator[Run]:
    """Says in `result` why any workload was left out. The caller says which it examined."""
    fitting = workloads(examination, ask, result)
    if not fitting:
        return
    highest_block = 0
    for workload in _with_padding(examination, fitting):
        done = examination.runs.get(workload.name)
        if done is None or done.workload != workload:  # another test's budget may have given another form
            with timed(examination.timings, "workloads"):
                done = examination.runs[workload.name] = run(examination, workload)
        if done.missed_aim:
            result.gap(subjects.workload(workload.name), done.missed_aim)
        yield done
        if not done.trace:
            return
        shares = [share for step in done.trace.steps for share in step.scheduled]
        highest_block = max([highest_block, *(block for share in shares for block in share.new_blocks)])
    result.metrics["highest_block"] = highest_block
    if not examination.settings.workloads:
        graphs.account(examination, result)
    elif graphs.are_captured(examination):
        result.waived(subjects.feature(features.GRAPHS), FOCUSED)


def _with_padding(examination: Examination, fitting: list[Workload]) -> Iterator[Workload]:
    """A case that names its workloads gets one more, if they turn out to pad no step."""
    yield from fitting
    if examination.settings.workloads or any(workload.name == general.FOR_GRAPHS for workload in fitting):
        return
    is_needed = general.FOR_GRAPHS in examination.runs or not examination.activity.padded_steps
    if is_needed and graphs.are_captured(examination):
        with contextlib.suppress(MisfitError):
            yield general.build(
                general.FOR_GRAPHS, examination.sizes, examination.settings.seed, is_frugal=True
            )


def run(examination: Examination, workload: Workload, mode: Mode = "ledger") -> Run:
    """A workload that misses its aim blames vLLM only if kvguard could size it with certainty."""
    done = examination.run(workload, mode)
    peer = done.trace.peer if done.trace else None
    if peer and peer.name != PREFILLER:  # a replica's logprobs are compared too
        theirs = [dataclasses.replace(each, name=peer.label(each.name)) for each in peer.trace.completions]
        done.completions = [*done.completions, *theirs]
    doubt = sizing.doubt(examination.spec, examination.model, examination.built, workload)
    if not doubt:
        return done
    rules = {"event-happened", "cached-prefix-hits", "stored-prefix-loads"}
    if workload.pool_blocks:
        rules.add("request-finishes")
    if misses := [finding for finding in done.findings if finding.rule in rules]:
        done.findings = [finding for finding in done.findings if finding not in misses]
        done.missed_aim = f"it missed its aim ({misses[0].rule}), perhaps because {doubt}"
    return done


def workloads(examination: Examination, ask: Ask, result: Result) -> list[Workload]:
    """Those that fit the engine and the budget. Says in `result` why each other one is left out."""
    budget = ask.budget(_default_budget(examination, ask))
    spec, sizes, seed = examination.spec, examination.sizes, examination.settings.seed
    fitting, over_budget = [], {}
    if only := examination.settings.workloads:
        for name in (*_names(Ask(), spec), *ask.workloads_left_out):
            if name not in only:
                result.waived(subjects.workload(name), FOCUSED)
    for name in _names(ask, spec):
        subject = subjects.workload(name)
        try:
            sizing.require_features(name, spec, sizes)
            workload = general.build(name, sizes, seed)
            if workload.tokens > budget:
                workload = general.build(name, sizes, seed, is_frugal=True)
        except MisfitError as misfit:
            if name not in ask.named_workloads and sizing.is_ruled_out(
                name, misfit, spec, examination.model, sizes
            ):
                result.inapplicable(subject, str(misfit))
            else:
                result.gap(subject, str(misfit))
            continue
        if workload.tokens > budget:
            over_budget[name] = f"its {workload.tokens} tokens are over the budget of {budget}"
        else:
            fitting.append(workload)
    for name, reason in over_budget.items():
        subject = subjects.workload(name)
        # A budget may thin out the default workloads. It excuses neither a named one, nor all of them.
        if name in ask.named_workloads or not fitting:
            result.gap(subject, f"{reason}, which `token_budget` raises")
        else:
            result.waived(subject, reason)
    return fitting


def _default_budget(examination: Examination, ask: Ask) -> int:
    if examination.spec.scale == PRODUCTION and examination.model.is_small:
        return max(_REAL_BUDGET, 2 * examination.sizes.max_model_len)
    if not examination.built.device.virtual:
        # Room for a full-length request, unless transformers would have to follow it on the CPU.
        length = examination.sizes.max_model_len if examination.compares_with_cold_prefill(ask) else 0
        return max(_REAL_BUDGET, min(length, _LONGEST_REAL_REQUEST))
    if not examination.model.is_small:
        return _VIRTUAL_LARGE_MODEL_BUDGET
    return _VIRTUAL_BUDGET
