"""Injects each fault into a case where it applies, and holds each check to the faults that it must catch."""

import contextlib
import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from pytest_kvguard.domain.ask import DEFAULT_CHECKS, RunSettings
from pytest_kvguard.domain.errors import NotRunError, RefusedError, SetupError
from pytest_kvguard.domain.findings import EngineDownError, Finding, errors
from pytest_kvguard.engine import limits
from pytest_kvguard.matrix import faults as catalogue
from pytest_kvguard.matrix.case import Case
from pytest_kvguard.matrix.faults import Catch
from pytest_kvguard.session.examiner import Examiner
from pytest_kvguard.support import installation
from pytest_kvguard.tools import engines, other_methods
from pytest_kvguard.tools.engines import EngineMaker

# Each column, with the checks whose findings it shows.
_CHECK_COLUMNS = {
    "geometry": ("geometry",),
    "ledger": ("ledger",),
    "logprobs": ("logprobs",),
    "Crash or stall": ("engine", "workload"),
}
_METHOD_COLUMNS = {
    "Equal greedy tokens": other_methods.greedy_tokens_differ,
    "Top-5 rule": other_methods.top_five_rule_fails,
}
_COLUMNS = ("Fault", "Kind", *_CHECK_COLUMNS, *_METHOD_COLUMNS)
_SILENT = "-"
_FIRST_WORKLOADS = ("block-boundaries", "decode-across-boundary")


@dataclass
class _Tally:
    failures: list[str] = field(default_factory=list)  # a check missed a fault, or blamed a healthy engine
    unproved: list[str] = field(default_factory=list)  # a row says nothing either way
    harmless_eagerly: list[str] = field(default_factory=list)
    devices: set[str] = field(default_factory=set)


def print_table(names: list[str], device: str, runner: str, is_quick: bool = False) -> bool:
    """`prove`, on real engines."""
    with engines.maker(device) as make_engine:
        return prove(names, make_engine, device, runner, is_quick)


def prove(
    names: list[str],
    make_engine: EngineMaker,
    device: str = "auto",
    runner: str = "auto",
    is_quick: bool = False,
) -> bool:
    """Whether each fault broke every rule that it must, and each control was clean and fully examined.

    Raises SetupError, after the table, if any row proves nothing. With `is_quick`, a fault that the first
    workloads catch is spared the rest.
    """
    chosen = [catalogue.parse(name)[0] for name in names] or list(catalogue.FAULTS)
    if not names and not limits.has_nixl():
        left_out = [name for name in chosen if catalogue.FAULTS[name].case.spec.uses_nixl]
        chosen = [name for name in chosen if name not in left_out]
        print(f"Left out: {', '.join(left_out)}. {limits.LACKS_NIXL}\n")
    cases = {name: catalogue.FAULTS[name].case.replace(runner=runner) for name in chosen}
    devices = {name: "virtual" if catalogue.FAULTS[name].is_virtual_only else device for name in chosen}
    controls = {(case.id, devices[name]): case for name, case in cases.items()}  # each on its fault's device
    rows = [(case, RunSettings(device=its_device)) for (_, its_device), case in controls.items()]
    rows += [(case, RunSettings(device=devices[name], fault=name)) for name, case in cases.items()]
    tally = _Tally()
    print(_row(_COLUMNS), "|---" * len(_COLUMNS) + "|", sep="\n", flush=True)
    for case, settings in rows:
        examiner = Examiner(case.spec, [case.ask], make_engine(case, settings), settings)
        print(_row(_try(settings.fault, case, examiner, tally, is_quick)), flush=True)
    for name, case in cases.items():
        if catalogue.FAULTS[name].needs_graphs:
            eager, settings = case.replace(eager=True), RunSettings(device=devices[name], fault=name)
            _try_eagerly(
                name, eager, Examiner(eager.spec, [eager.ask], make_engine(eager, settings), settings), tally
            )
    print(f"\nvLLM {installation.version('vllm')} on {', '.join(sorted(tally.devices)) or 'no device'}.")
    if tally.harmless_eagerly:
        print(f"With eager = true these fire, and do no harm: {', '.join(tally.harmless_eagerly)}.")
    for failure in tally.failures:
        print(failure)
    if tally.unproved:
        raise SetupError("\n".join(["These rows prove nothing:", *tally.unproved]))
    return not tally.failures


def _try(name: str | None, case: Case, examiner: Examiner, tally: _Tally, is_quick: bool) -> list[str]:
    """Gives the row's cells. `name` is None for a healthy control."""
    heading = [f"`{name}`", catalogue.FAULTS[name].kind] if name else ["none", f"`{case.id}`"]
    try:
        _examine(name, case, examiner, is_quick)
    except (NotRunError, RefusedError) as reason:
        raise SetupError(f"{case.id} cannot run here: {reason}") from None
    except SetupError as error:
        tally.unproved.append(f"{name or case.id}: {error}")
        return [*heading, *["error"] * (len(_COLUMNS) - len(heading))]
    record = examiner.record
    tally.devices.add(str(record.device))
    found = errors(record.findings)
    if name is None:
        tally.failures += [f"The healthy {case.id} broke {finding.heading}." for finding in found]
        tally.failures += [f"The healthy {case.id} has {gap}." for gap in _gaps(examiner)]
        return [*heading, *_cells(examiner, ())]
    required = catalogue.FAULTS[name].caught_by
    for catch in required:
        if not any(catch.is_met_by(finding) for finding in found):
            tally.failures.append(f"{name} was not caught by {catch}.")
    if not catalogue.FAULTS[name].is_told_by(found):
        tally.failures.append(f"No history of {name} names {catalogue.FAULTS[name].function}.")
    return [*heading, *_cells(examiner, required)]


def _try_eagerly(name: str, case: Case, examiner: Examiner, tally: _Tally) -> None:
    """A fault that shows without graphs proves nothing of them."""
    try:
        _examine(name, case, examiner)
    except SetupError as error:
        tally.unproved.append(f"{name}, with eager = true: {error}")
        return
    if found := errors(examiner.record.findings):
        tally.failures += [f"With eager = true, {name} broke {finding.heading}." for finding in found]
    elif gaps := _gaps(examiner):
        tally.unproved += [f"{name}, with eager = true: it has {gap}." for gap in gaps]
    else:
        tally.harmless_eagerly.append(name)


def _gaps(examiner: Examiner) -> list[str]:
    covered = examiner.record.coverage
    return [f"the gap {gap}: {covered.reasons[gap]}" for gap in covered.gaps]


def _examine(name: str | None, case: Case, examiner: Examiner, is_quick: bool = False) -> None:
    engine = examiner.engine
    try:
        with contextlib.suppress(EngineDownError):
            examiner.start()
            if not (name and is_quick and _is_caught_at_once(name, case, examiner)):
                for check in DEFAULT_CHECKS:
                    examiner.carry_out(check, case.ask)
        if name and not engine.has_fault_fired():
            crash = f" The engine went down first:\n{engine.crash}" if engine.crash else ""
            raise SetupError(f"the fault never changed anything.{crash}")
    except BaseException:
        with contextlib.suppress(SetupError):  # it would only add that the fault did not fire
            examiner.close()
        raise
    examiner.close()


def _is_caught_at_once(name: str, case: Case, examiner: Examiner) -> bool:
    if not case.ask.has_default_workloads:
        return False
    for check in DEFAULT_CHECKS:
        examiner.carry_out(check, dataclasses.replace(case.ask, workloads=_FIRST_WORKLOADS))
    found, fault = errors(examiner.record.findings), catalogue.FAULTS[name]
    return all(any(map(catch.is_met_by, found)) for catch in fault.caught_by) and fault.is_told_by(found)


def _cells(examiner: Examiner, required: Sequence[Catch]) -> list[str]:
    """Times count from the engine's start to the end of the workload that showed the fault."""
    runs = examiner.examination.runs if examiner.has_started else {}
    start = total = examiner.record.timings["start"]
    elapsed: dict[str | None, float] = {}
    for name, run in runs.items():
        total += run.trace.seconds if run.trace else 0
        elapsed[name] = total
    cells = []
    for checks in _CHECK_COLUMNS.values():
        own = [finding for finding in errors(examiner.record.findings) if finding.check in checks]
        if not own:
            cells.append(_SILENT)
            continue
        shown = _first_required(own, required)
        seconds = total if shown.check == "engine" else elapsed.get(shown.workload, start)
        cells.append(f"{shown.rule}, {seconds:.1f} s")
    for method in _METHOD_COLUMNS.values():
        failed = [
            name
            for name, run in runs.items()
            if run.references and method(*other_methods.freely_decoded(run))
        ]
        cells.append(f"fails, {elapsed[failed[0]]:.1f} s" if failed else _SILENT)
    return cells


def _first_required(findings: list[Finding], required: Sequence[Catch]) -> Finding:
    """The first that a required catch accepts, or else the first of all."""
    for finding in findings:
        if any(catch.is_met_by(finding) for catch in required):
            return finding
    return findings[0]


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"
