"""What the command line asks for, read and checked once."""

import dataclasses
import functools
import math
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from pytest_kvguard import options
from pytest_kvguard.domain.ask import RunSettings
from pytest_kvguard.domain.deployment import Deployment
from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.fuzz import finds
from pytest_kvguard.matrix import axes, expand, suite, waivers
from pytest_kvguard.matrix import faults as catalogue
from pytest_kvguard.matrix.case import Case
from pytest_kvguard.matrix.deployment import line
from pytest_kvguard.matrix.shards import Shard
from pytest_kvguard.matrix.suite import MatrixTable, Suite
from pytest_kvguard.session import rerun, serve
from pytest_kvguard.support import files, installation
from pytest_kvguard.workloads import general

_NOT_IN_RERUN = ("case", "report", "shard")
_COMMA_LISTS = (*options.AXES, "waive", "workload")


@dataclass(frozen=True)
class RunRequest:
    """The options, and the suite's cases that follow from them."""

    given: dict[str, list[str]]  # each option's values, as typed
    settings: RunSettings
    overrides: dict[str, list[Any]]  # the axis options, parsed
    suite: Suite
    cases: list[Case]
    shard: Shard | None
    report: Path | None
    deployment: Deployment | None = None
    as_written: bool = False
    pytest_options: tuple[str, ...] = ()  # those of its own that change a verdict

    def gaps_of(self, case: Case) -> dict[str, str]:
        """Those that a case has before it starts, since its deployment's line asks for more than it does."""
        if self.deployment and any(case.id == own.id for own in self.cases):
            return self.deployment.gaps
        return {}

    def expand(self, tables: tuple[MatrixTable, ...], overrides: dict[str, list[Any]]) -> list[Case]:
        runners = installation.runners() if installation.has_vllm() else ()
        cases = expand.expand(tables, overrides, runners, self.settings.seed)
        if only := self.settings.workloads:
            return [
                case.replace(workloads=only, workloads_left_out=case.ask.named_workloads) for case in cases
            ]
        return cases

    def with_suite(self, chosen: Suite) -> "RunRequest":
        cases = self.expand(chosen.tables, self.overrides)
        if chosen.tables and not cases:
            raise SetupError(
                "The suite excludes every one of its cases. Widen an axis, or drop an exclusion."
            )
        return dataclasses.replace(self, suite=chosen, cases=cases)

    def with_named_suite(self, name: str) -> "RunRequest":
        return dataclasses.replace(self, given={"suite": [name], **self.given}).with_suite(suite.load(name))

    def with_gsm8k_cases(self, count: int) -> "RunRequest":
        settings = dataclasses.replace(self.settings, gsm8k_cases=max(count, 1))
        return dataclasses.replace(self, settings=settings)

    def rerun(self, case_id: str, paths: list[str]) -> str:
        """The command that runs one case again."""
        start = shlex.join(["pytest", "-p", "kvguard", *self.pytest_options, *paths])
        return " ".join(
            [*self._rerun_variables, start, *self._rerun_options, "--kvguard-case", shlex.quote(case_id)]
        )

    @functools.cached_property
    def _rerun_variables(self) -> list[str]:
        return rerun.assignments()

    @functools.cached_property
    def _rerun_options(self) -> list[str]:
        words = []
        for name, values in self.given.items():
            if name in _COMMA_LISTS:
                words += [options.flag(name), shlex.quote(",".join(values))]
            elif name == "serve":
                words += [f"{options.flag(name)}={shlex.quote(line.read(values[0]).without_secrets())}"]
            elif name not in _NOT_IN_RERUN:
                for value in values:
                    words += [options.flag(name), shlex.quote(value)]
        if self.as_written:
            words.append(options.AS_WRITTEN)
        return words


def read(config: pytest.Config, run_folder: Path) -> RunRequest:
    given = options.given(config)
    _refuse_empty_and_conflicting(given)
    single = {name: values[0] for name, values in given.items() if name not in options.REPEATABLE}
    if "replay" in given and given.keys() & {"suite", *options.AXES}:
        raise SetupError("--kvguard-replay takes its case from the file. Leave out the suite and the axes.")
    if "serve" in given and given.keys() & {"suite", "replay"}:
        raise SetupError(
            "--kvguard-serve makes its own case. Leave out --kvguard-suite and --kvguard-replay."
        )
    if config.getoption(options.AS_WRITTEN) and "serve" not in given:
        raise SetupError(f"{options.AS_WRITTEN} needs a line. Give it one with --kvguard-serve.")
    chosen = _all_of([suite.load(name) for name in given.get("suite", [])])
    if not has_trials(chosen):  # some of those need only torch and Triton
        installation.vllm_folder()
    overrides = {axis: _axis(axis, given[axis]) for axis in options.AXES if axis in given}
    shard = Shard.parse(single["shard"]) if "shard" in single else None
    report = Path(single["report"]).absolute() if "report" in single else None
    settings = _settings(config, single, _waivers(given.get("waive", [])), report)
    settings = dataclasses.replace(settings, workloads=_workloads(given.get("workload", [])))
    request = RunRequest(given, settings, overrides, Suite(), [], shard, report, pytest_options=_own(config))
    if "replay" in single:
        return request.with_suite(_replay_suite(single["replay"]))
    if "serve" in single:
        return _with_deployment(request, config, run_folder)
    if "suite" in given:
        return request.with_suite(chosen)
    if overrides:
        return request.with_suite(Suite((MatrixTable(),)))
    return request


def _with_deployment(request: RunRequest, config: pytest.Config, run_folder: Path) -> RunRequest:
    as_written = bool(config.getoption(options.AS_WRITTEN))
    try:
        typed = line.read(request.given["serve"][0])
        deployment = serve.from_controller(config) or serve.read(
            config, run_folder, typed, request.overrides, request.settings, as_written
        )
    except SetupError as error:
        raise SetupError(f"--kvguard-serve: {error}") from None
    table = files.parse(MatrixTable, deployment.table, "--kvguard-serve")
    overrides = {axis: values for axis, values in request.overrides.items() if axis != "model"}
    request = dataclasses.replace(request, overrides=overrides, deployment=deployment, as_written=as_written)
    return request.with_suite(Suite((table,)))


def has_trials(chosen: Suite) -> bool:
    return (installation.suites_folder() / "test_conformance.py").resolve() in chosen.tests


def _refuse_empty_and_conflicting(given: dict[str, list[str]]) -> None:
    for name, values in given.items():
        for value in values:
            # Most often a shell variable that was not set.
            if not value.strip() or (name in _COMMA_LISTS and not _split([value])):
                raise SetupError(f"{options.flag(name)} is empty. Give it a value, or leave it out.")
        if len(values) > 1 and name not in options.REPEATABLE:
            raise SetupError(
                f"{options.flag(name)} takes one value, but was given {' and '.join(map(repr, values))}. "
                "Leave out all but one."
            )


def _all_of(suites: list[Suite]) -> Suite:
    """As if one file included them all."""
    tables: list[MatrixTable] = []
    for each in suites:
        tables += [table for table in each.tables if table not in tables]
    tests = dict.fromkeys(test for each in suites for test in each.tests)
    return Suite(tuple(tables), tuple(tests))


def _replay_suite(path: str) -> Suite:
    case = {**finds.load(Path(path)).case, "required": True, "checks": "geometry"}  # its test does the rest
    table = files.parse(MatrixTable, case, path)
    return Suite((table,), (installation.suites_folder() / "test_replay.py",))


def _split(comma_lists: list[str]) -> list[str]:
    return [value for value in ",".join(comma_lists).split(",") if value.strip()]


def _axis(axis: str, comma_lists: list[str]) -> list[Any]:
    try:
        return axes.parse_values(axis, _split(comma_lists))
    except ValueError as error:
        raise SetupError(f"{options.flag(axis)}: {error}.") from None


def _waivers(comma_lists: list[str]) -> tuple[str, ...]:
    try:
        return waivers.parse(_split(comma_lists))
    except ValueError as error:
        raise SetupError(f"--kvguard-waive: {error}.") from None


def _workloads(comma_lists: list[str]) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(name.strip().lower() for name in _split(comma_lists)))
    if unknown := [name for name in names if name not in general.ALL]:
        raise SetupError(f"--kvguard-workload: there is no {unknown[0]!r}. Use {', '.join(general.ALL)}.")
    return names


def _own(config: pytest.Config) -> tuple[str, ...]:
    plugins = [name.strip() for name in config.getoption("plugins") or ()]
    words = [word for name in plugins if name not in ("kvguard", "no:cacheprovider") for word in ("-p", name)]
    return (*words, *(["--runxfail"] if config.getoption("runxfail", False) else []))


def _settings(
    config: pytest.Config, given: dict[str, str], waive: tuple[str, ...], report: Path | None
) -> RunSettings:
    device = given.get("device", "auto").strip().lower()
    if device not in ("auto", "real", "virtual"):
        raise SetupError(f"--kvguard-device takes auto, real or virtual, not {device!r}.")
    fault, fault_rank = catalogue.parse(given["fault"]) if "fault" in given else (None, None)
    update = bool(config.getoption("--kvguard-update-baselines"))
    if fault and update:
        raise SetupError("Baselines are never recorded under a fault. Leave out --kvguard-fault.")
    if config.getoption(options.PDB) and config.getoption("numprocesses", None):
        raise SetupError(f"{options.PDB} needs the terminal. Leave out -n.")
    return RunSettings(
        pdb=bool(config.getoption(options.PDB)),
        device=device,
        fault=fault,
        fault_rank=fault_rank,
        seed=int(_number(given, "seed", int, 0, 1_000_000) or 0),
        timeout=_number(given, "timeout", float, 0.1, 86400),
        waive=waive,
        workers=getattr(config, "workerinput", {}).get("workercount", 1),
        gsm8k_data=Path(given["gsm8k_data"]).absolute() if "gsm8k_data" in given else None,
        baselines=Path(given.get("baselines", RunSettings.baselines)).absolute(),
        needs_baselines="baselines" in given,
        update_baselines=update,
        finds=(report / "finds" if report else RunSettings.finds).absolute(),
    )


def _number(
    given: dict[str, str], name: str, kind: type[int] | type[float], least: float, most: float
) -> float | None:
    if name not in given:
        return None
    try:
        number: float = kind(given[name])
    except ValueError:
        number = math.nan
    if not least <= number <= most:
        raise SetupError(f"--kvguard-{name} takes a number from {least} to {most}, not {given[name]!r}.")
    return number
