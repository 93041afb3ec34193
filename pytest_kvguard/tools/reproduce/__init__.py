"""`kvguard reproduce`: shrinks a failing case, and writes it as a script that needs only vLLM."""

import dataclasses
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from pytest_kvguard.checks import fuzz
from pytest_kvguard.domain.ask import RunSettings
from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.domain.findings import Finding
from pytest_kvguard.domain.schedule import Workload
from pytest_kvguard.engine import launch, scripts
from pytest_kvguard.fuzz import finds
from pytest_kvguard.fuzz.causes import Cause
from pytest_kvguard.fuzz.shrink import Settings, shrink_settings
from pytest_kvguard.matrix.axes import gpu
from pytest_kvguard.report import record
from pytest_kvguard.report.text import printable, some_of
from pytest_kvguard.support import files
from pytest_kvguard.tools.bench import Bench
from pytest_kvguard.tools.engines import EngineMaker
from pytest_kvguard.tools.reproduce import pages
from pytest_kvguard.tools.reproduce.failure import Failure

SCRIPT, PAGE, FIND = "reproduce.py", "report.md", "find.json"
_DUE_BY_EARLIER_REQUESTS = ("cached-prefix-hits", "stored-prefix-loads", "event-happened")
_SCRIPT_SECONDS = 1800
_LIMIT = 1024 * files.MEBIBYTE


def load(source: Path, case_id: str | None) -> finds.Find:
    """Of a find's file, or of a report's case: by default its first that has a finding, and is red."""
    if source.is_file() and "requests" in files.read_object(source, _LIMIT):
        return finds.load(source)
    report = record.load(source)
    if report.fault:
        raise SetupError(
            f"That run had the fault {report.fault} injected, which no script of vLLM alone has."
        )
    failed = sorted((case for case in report.cases if case.find), key=lambda case: not case.is_red)
    chosen = next((case for case in failed if case_id in (None, case.id)), None)
    if chosen is None:
        others = f" These have one: {some_of([case.id for case in failed], 10)}." if failed else ""
        raise SetupError(f"{source} has no case {case_id or 'at all'} with a finding to reproduce.{others}")
    now = record.environment()
    for key in ("vllm", "vllm_commit"):
        if (then := report.environment.get(key)) and then != now.get(key):
            print(printable(f"The report's {key} is {then}, but here it is {now.get(key)}. See --vllm."))
    return files.parse(finds.Find, chosen.find, source)


def write(find: finds.Find, output: Path, make_engine: EngineMaker, settings: RunSettings) -> bool:
    """Gives whether the script shows the bug."""
    for name in (SCRIPT, PAGE, FIND):
        files.write_atomically(output / name, "")
        (output / name).unlink()
    bench, workload = Bench(make_engine, settings), find.workload("reproducer")
    cause, whole = _confirmed(bench, find, workload)
    small = _shrunk(bench, cause, whole)
    requests = len(small.workload.requests)
    print(printable(f"Reduced from {len(workload.requests)} requests to {requests}:\n{small.finding}\n"))
    finds.Find(finding=str(small.finding), **finds.fields(small.settings, small.workload)).write(
        output / FIND
    )
    failure, carries_model, shown, obstacle = small, False, None, small.obstacle
    for failure, carries_model in _attempts(bench, cause, small, whole):
        shown, obstacle = _try_script(failure, output, carries_model)
        if shown:
            break
    script = files.read_text(output / SCRIPT, _LIMIT) if (output / SCRIPT).exists() else None
    files.write_atomically(output / PAGE, pages.report(failure, script, carries_model, shown, obstacle))
    print(printable(shown or f"No script shows it: {obstacle}."))
    if shown and failure.doubt:
        print(printable(failure.doubt))
    print(
        f"\nWrote {', '.join(name for name in (SCRIPT, PAGE, FIND) if (output / name).exists())} in {output}."
    )
    return shown is not None


def _confirmed(bench: Bench, find: finds.Find, workload: Workload) -> tuple[Cause, Failure]:
    rule = re.match(r"\w+: ([\w-]+)", find.finding)
    wanted = rule[1] if rule else None
    failures = _failures(bench, find.case, _with_demands_of(wanted, workload))
    if not failures:
        raise SetupError(
            f"On a new engine of this vLLM, that workload no longer shows {wanted or 'a finding'}."
        )
    lines = map(str.strip, find.finding.splitlines()[1:])
    gist = Finding(check="", rule="", message=next(lines, "")).gist

    def distance(cause: Cause) -> tuple[bool, ...]:
        finding = failures[cause].finding
        return finding.rule != wanted, finding.gist != gist, cause.is_known

    cause = min(failures, key=distance)
    if wanted and (found := failures[cause].finding.rule) != wanted:
        print(printable(f"A new engine breaks {found} and not {wanted}, so this may be another bug."))
    return cause, failures[cause]


def _with_demands_of(rule: str | None, workload: Workload) -> Workload:
    """The other demands would break on any vLLM, as soon as a request was dropped."""
    if rule != "event-happened":
        workload = dataclasses.replace(workload, events=())
    if rule in _DUE_BY_EARLIER_REQUESTS:
        return workload
    requests = [dataclasses.replace(each, min_hit=0, min_load=0) for each in workload.requests]
    return dataclasses.replace(workload, requests=requests)


def _failures(bench: Bench, settings: Settings, workload: Workload) -> dict[Cause, Failure]:
    with bench.examiner(settings) as examiner:
        findings = examiner.record.findings
        if examiner.has_started:
            shown = bench.replay(examiner, settings, workload) or bench.causes_of(findings, settings)
        else:  # a script would crash too, before it could read a size
            shown = bench.causes_of([each for each in findings if each.check == "engine"], settings)
        return {cause: Failure.of(examiner, settings, workload, finding) for cause, finding in shown.items()}


def _shrunk(bench: Bench, cause: Cause, whole: Failure) -> Failure:
    workload = _up_to_finding(_with_demands_of(whole.finding.rule, whole.workload), whole.finding)
    if whole.finding.rule not in _DUE_BY_EARLIER_REQUESTS:
        workload = bench.shrunk(whole.settings, workload, cause, whole.finding)
    settings = whole.settings
    if whole.finding.rule not in (*_DUE_BY_EARLIER_REQUESTS, *fuzz.LEAVE_IT_STUCK):
        settings = shrink_settings(settings, lambda each: cause in bench.on_new_engine(each, workload))
    return _failures(bench, settings, workload).get(cause, whole)


def _up_to_finding(workload: Workload, finding: Finding) -> Workload:
    waves = [each.wave for each in workload.samples if each.name == finding.request] or workload.waves
    return workload.up_to(max(waves))


def _attempts(bench: Bench, cause: Cause, small: Failure, whole: Failure) -> Iterator[tuple[Failure, bool]]:
    """kvguard's own weights show a smaller error than random ones do, and a longer run may show more."""

    def known_beside(failure: Failure) -> tuple[str, ...]:
        """A script cannot tell whose wrong output it sees."""
        if not failure.is_of_output:
            return ()
        return tuple(sorted(bench.known_in(failure.settings, failure.workload) - {cause.name}))

    if small.obstacle:
        return
    if small.makes_own_model and not known_beside(longer := small.with_more_outputs()):
        yield longer, False
    yield dataclasses.replace(small, known_beside=known_beside(small)), small.model.is_generated
    if whole.workload != small.workload and not whole.obstacle and not known_beside(whole):
        yield whole, whole.model.is_generated


def _try_script(failure: Failure, output: Path, carries_model: bool) -> tuple[str | None, str | None]:
    """What it printed of the bug, or else why it did not."""
    if carries_model:
        for name, folder in failure.folders.items():
            shutil.copytree(folder, output / name, dirs_exist_ok=True)
    files.write_atomically(output / SCRIPT, pages.script(failure, carries_model))
    command = [str((output / SCRIPT).absolute())]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "timeout": _SCRIPT_SECONDS}
    try:
        if failure.device.virtual and (capability := gpu.capability(failure.spec.gpu)):
            ended = scripts.on_virtual_gpu(command, capability, launch.compiles(failure.spec), **options)
        else:
            ended = scripts.on_real_gpu(command, **options)
    except subprocess.TimeoutExpired:
        return None, f"it had not ended after {_SCRIPT_SECONDS} s"
    if shown := failure.shown_in(ended.stdout):
        return shown, None
    if ended.returncode:
        lines = ended.stdout.strip().splitlines() or [f"status {ended.returncode}, and no output"]
        return None, f"it failed in another way: {lines[-1]}"
    if failure.is_of_output:
        return None, "it runs, and its outputs are within tolerance, so only kvguard's own checks see this"
    return None, f"it runs to its end, and has no way to see {failure.finding.rule}"
