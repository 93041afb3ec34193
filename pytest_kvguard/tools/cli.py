"""The `kvguard` command."""

import argparse
import io
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

from pytest_kvguard import options
from pytest_kvguard.checkout import choice
from pytest_kvguard.domain.ask import RunSettings
from pytest_kvguard.domain.errors import NO_FAULT_OF_VLLM, SetupError
from pytest_kvguard.report import record
from pytest_kvguard.report.compare import compare
from pytest_kvguard.report.merge import merge_into
from pytest_kvguard.report.text import printable
from pytest_kvguard.support import installation

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"


def _folder(text: str) -> Path:
    if not text.strip():
        raise argparse.ArgumentTypeError("it is empty; name a folder")
    return Path(text)


def _checkout(text: str) -> str:
    return text if text == choice.INSTALLED else str(_folder(text))


def _percent(text: str) -> float:
    if not 0 <= float(text) <= 100:
        raise argparse.ArgumentTypeError("it must be from 0 to 100")
    return float(text)


def _minutes(text: str) -> float:
    if not 0 < float(text) <= 7 * 24 * 60:
        raise argparse.ArgumentTypeError("it must be over 0, and a week at most")
    return float(text)


def _pass_on_to_pytest(command: argparse.ArgumentParser, *but: str) -> None:
    """Were these left unknown, the value of one that comes before the suite would be taken for the suite."""
    command.set_defaults(for_pytest=[])
    for flag in ("-k", "-m", "-n", *(options.flag(name) for name in options.WITH_VALUES if name not in but)):
        command.add_argument(
            flag,
            action="append",
            dest="for_pytest",
            type=f"{flag}={{}}".format,
            help=argparse.SUPPRESS,
        )


def _here(_arguments: argparse.Namespace) -> list[Path]:
    return [Path.cwd()]


def _take_checkout(command: argparse.ArgumentParser) -> None:
    command.add_argument("--vllm", "--kvguard-vllm", type=_checkout, metavar="DIR", help="a checkout of vLLM")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="kvguard", description="Tools beside `pytest -p kvguard`.")
    commands = parser.add_subparsers(required=True)
    parser.set_defaults(vllm=None, imports_from=None)  # the folders whose vLLM its engines might import
    _add_merge(commands)
    _add_compare(commands)
    _add_doctor(commands)
    _add_reach(commands)
    _add_faults(commands)
    _add_hunt(commands)
    _add_bisect(commands)
    _add_reproduce(commands)
    _add_run(commands)
    return parser


def _add_merge(commands: Commands) -> None:
    merge = commands.add_parser("merge", help="merge shards' reports; fails if one is missing or red")
    merge.add_argument("reports", nargs="*", type=Path, help="report folders, or report.json files")
    merge.add_argument("--output", required=True, type=_folder, metavar="DIR")
    merge.set_defaults(run=_merge)


def _add_compare(commands: Commands) -> None:
    comparison = commands.add_parser("compare", help="fails on what newly fails or is no longer examined")
    comparison.add_argument("before", type=Path)
    comparison.add_argument("after", type=Path)
    comparison.set_defaults(run=_compare)


def _add_doctor(commands: Commands) -> None:
    doctor = commands.add_parser(
        "doctor",
        help="say whether this machine can run a suite, with the remedy for each lack",
        epilog="Further options, such as --kvguard-backend or -k, narrow the suite as they do for pytest.",
        allow_abbrev=False,
    )
    doctor.add_argument(
        "suite", nargs="?", default="smoke", help="a shipped suite or a file (default: smoke)"
    )
    doctor.add_argument("--device", "--kvguard-device", choices=("auto", "real", "virtual"), default="auto")
    doctor.add_argument("--gsm8k-data", "--kvguard-gsm8k-data", type=Path, metavar="DIR")
    doctor.add_argument("--allow-partial", action="store_true", help="exit with 0 if only some cases can run")
    doctor.set_defaults(run=_doctor, imports_from=_here)
    _pass_on_to_pytest(doctor, "device", "gsm8k_data", "vllm")
    _take_checkout(doctor)


def _add_reach(commands: Commands) -> None:
    reach = commands.add_parser(
        "reach",
        help="say which lines of vLLM's KV code a suite executes",
        epilog="Further options, such as -n or --kvguard-shard, go to pytest.",
        allow_abbrev=False,
    )
    reach.add_argument("suite", nargs="?", help="a shipped suite or a file")
    reach.add_argument("--diff", metavar="REF", help="name the lines changed since REF that no case ran")
    reach.add_argument(
        "--from",
        dest="earlier",
        nargs="+",
        type=_folder,
        metavar="DIR",
        help="run nothing, and read the output of an earlier run, or of all its shards",
    )
    reach.add_argument("--output", "--kvguard-report", type=_folder, default="kvguard-report", metavar="DIR")
    reach.add_argument(
        "--fail-under",
        type=_percent,
        default=0,
        metavar="PERCENT",
        help="of the KV code's statements, or with --diff of the changed ones",
    )
    reach.set_defaults(run=_reach)
    _pass_on_to_pytest(reach, "report", "vllm")
    _take_checkout(reach)


def _add_faults(commands: Commands) -> None:
    faults = commands.add_parser("faults", help="inject each fault, and show which check catches it")
    faults.add_argument("names", nargs="*", metavar="NAME", help="only these faults")
    faults.add_argument("--device", choices=("auto", "real", "virtual"), default="auto")
    faults.add_argument("--runner", choices=("auto", "v1", "v2"), default="auto")
    faults.add_argument(
        "--quick", action="store_true", help="stop early where the first workloads catch a fault"
    )
    faults.set_defaults(run=_faults, imports_from=_here)
    _take_checkout(faults)


def _add_hunt(commands: Commands) -> None:
    hunt = commands.add_parser(
        "hunt", help="fuzz engines and schedules; fails on a find that is no known bug"
    )
    hunt.add_argument("folder", type=_folder, metavar="DIR", help="keeps the corpus and the finds")
    hunt.add_argument("--minutes", type=_minutes, default=10, help="default: 10")
    hunt.add_argument("--seed", type=int, default=0)
    hunt.add_argument("--model", action="append", default=[], help="a tiny model or a twin; may be repeated")
    hunt.add_argument("--device", choices=("auto", "real", "virtual"), default="auto")
    hunt.set_defaults(run=_hunt, imports_from=_here)
    _take_checkout(hunt)


def _add_bisect(commands: Commands) -> None:
    bisect = commands.add_parser(
        "bisect",
        help="find the commit of a vLLM checkout that brought a finding",
        epilog="Further options, such as those of a `rerun:` line, choose the cases (default: smoke).",
        allow_abbrev=False,
    )
    bisect.add_argument("good", metavar="GOOD")
    bisect.add_argument("bad", metavar="BAD")
    bisect.add_argument(
        "--rule", help="follow a finding of this rule (default: the one nearest to the cause)"
    )
    bisect.set_defaults(run=_bisect)
    _pass_on_to_pytest(bisect, "vllm")
    _take_checkout(bisect)


def _add_reproduce(commands: Commands) -> None:
    reproduce = commands.add_parser("reproduce", help="shrink a failure to a script that needs only vLLM")
    reproduce.add_argument("source", type=Path, metavar="REPORT|FIND")
    reproduce.add_argument(
        "--case", "--kvguard-case", metavar="ID", help="default: the report's first red one"
    )
    reproduce.add_argument("--output", type=_folder, default="kvguard-reproducer", metavar="DIR")
    reproduce.add_argument("--device", choices=("auto", "real", "virtual"), default="auto")
    reproduce.set_defaults(run=_reproduce, imports_from=_here)
    _take_checkout(reproduce)


def _add_run(commands: Commands) -> None:
    script = commands.add_parser("run", help="run a vLLM script on the virtual GPU")
    script.add_argument(
        "--gpu", default="h100", help="h100, b200, b300 or a compute capability (default: h100)"
    )
    script.add_argument("script", type=Path, metavar="SCRIPT")
    script.add_argument("words", nargs=argparse.REMAINDER, metavar="ARGUMENT")
    script.set_defaults(run=_run, imports_from=lambda given: [Path.cwd(), given.script.resolve()])
    _take_checkout(script)


def _merge(arguments: argparse.Namespace) -> int:
    # An unknown option is then a report that cannot be read, and like any failure it clears the output.
    merged = merge_into(arguments.output, [*arguments.reports, *map(Path, arguments.others)])
    print(printable("\n".join([*merged.problems, f"{merged.totals}; {merged.setting}"])))
    return int(merged.is_red)


def _compare(arguments: argparse.Namespace) -> int:
    comparison = compare(record.load(arguments.before), record.load(arguments.after))
    print(printable(comparison.text))
    return int(comparison.is_worse)


def _for_pytest(arguments: argparse.Namespace) -> list[str]:
    return [*arguments.for_pytest, *arguments.others]


def _with_checkout(arguments: argparse.Namespace) -> list[str]:
    chosen = [f"{options.flag('vllm')}={arguments.vllm}"] if arguments.vllm else []
    return [*_for_pytest(arguments), *chosen]


def _doctor(arguments: argparse.Namespace) -> int:
    from pytest_kvguard.tools import doctor as command

    states = command.report(
        arguments.suite, arguments.device, arguments.gsm8k_data, _with_checkout(arguments)
    )
    return int("lacking" in states or ("partial" in states and not arguments.allow_partial))


def _reach(arguments: argparse.Namespace) -> int:
    from pytest_kvguard.tools.reach import Reach

    if bool(arguments.suite) == bool(arguments.earlier) or (arguments.earlier and _for_pytest(arguments)):
        raise SetupError("Name either a suite to run, with any options for pytest, or --from earlier output.")
    reach = Reach(arguments.output, arguments.diff)
    if arguments.earlier:
        is_green = reach.merge(arguments.earlier)
    else:
        is_green = reach.run_suite(arguments.suite, _with_checkout(arguments))
    if (percent := reach.report()) < arguments.fail_under:
        print(f"{percent:.1f}% is under {arguments.fail_under:g}%.")
        return 1
    return int(not is_green)


def _faults(arguments: argparse.Namespace) -> int:
    from pytest_kvguard.tools import proof

    return int(not proof.print_table(arguments.names, arguments.device, arguments.runner, arguments.quick))


def _hunt(arguments: argparse.Namespace) -> int:
    from pytest_kvguard.tools import engines
    from pytest_kvguard.tools.hunt import Hunt

    settings = RunSettings(device=arguments.device, seed=arguments.seed)
    with engines.maker(arguments.device) as make_engine:
        hunt = Hunt(arguments.folder, make_engine, settings, arguments.model)
        try:
            hunt.run(60 * arguments.minutes)
        finally:
            print(hunt.summary())
    if any(not cause.is_known for cause in hunt.found):
        return 1
    if not hunt.schedules:
        raise SetupError("The ledger judged no schedule, so nothing was checked.")
    return 0


def _bisect(arguments: argparse.Namespace) -> int:
    from pytest_kvguard.tools import bisect

    repository = Path(arguments.vllm or ".").expanduser()
    return bisect.run(repository, arguments.good, arguments.bad, arguments.rule, _for_pytest(arguments))


def _reproduce(arguments: argparse.Namespace) -> int:
    from pytest_kvguard.tools import engines, reproduce

    find = reproduce.load(arguments.source, arguments.case)
    with engines.maker(arguments.device) as make_engine:
        return int(
            not reproduce.write(find, arguments.output, make_engine, RunSettings(device=arguments.device))
        )


def _run(arguments: argparse.Namespace) -> int:
    from pytest_kvguard.engine import scripts
    from pytest_kvguard.matrix.axes import gpu

    try:
        capability = gpu.capability(gpu.AXIS.parse(arguments.gpu))
    except ValueError as error:
        raise SetupError(f"--gpu: {error}.") from None
    if capability is None:
        raise SetupError("--gpu names the GPU to simulate. On a real one, run the script with python.")
    if not arguments.script.is_file():
        raise SetupError(f"There is no script {arguments.script}.")
    print(
        f"kvguard: this is a virtual {arguments.gpu}, with references in place of CUDA kernels.",
        file=sys.stderr,
    )
    status = scripts.on_virtual_gpu([str(arguments.script), *arguments.words], capability).returncode
    return status if status >= 0 else 128 - status


def _dispatch(arguments: argparse.Namespace) -> int:
    with choice.using(None if arguments.run is _bisect else arguments.vllm):
        if arguments.imports_from and installation.has_vllm():
            choice.require_one_vllm(arguments.vllm, arguments.imports_from(arguments))
        return int(arguments.run(arguments))


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments, others = parser.parse_known_args(argv)
    if others and arguments.run not in (_bisect, _doctor, _merge, _reach):
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    arguments.others = others
    if isinstance(sys.stdout, io.TextIOWrapper):  # a report may hold text that this locale lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return _dispatch(arguments)
    except NO_FAULT_OF_VLLM as error:
        print(f"kvguard: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("kvguard: interrupted.", file=sys.stderr)
        return 130
