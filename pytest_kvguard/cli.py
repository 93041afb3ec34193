"""The `kvguard` command."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from pytest_kvguard.errors import SetupError
from pytest_kvguard.report import combine, folder, record


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="kvguard", description="Tools beside `pytest -p kvguard`.")
    commands = parser.add_subparsers(required=True)

    merge = commands.add_parser("merge", help="merge shards' reports; fails if one is missing or red")
    merge.add_argument("reports", nargs="+", type=Path, help="report folders, or report.json files")
    merge.add_argument("--output", required=True, type=Path, metavar="DIR")
    merge.set_defaults(run=_merge)

    compare = commands.add_parser("compare", help="show what newly fails, and which geometry changed")
    compare.add_argument("before", type=Path)
    compare.add_argument("after", type=Path)
    compare.set_defaults(run=_compare)

    faults = commands.add_parser("faults", help="inject each fault, and show which check catches it")
    faults.add_argument("names", nargs="*", metavar="NAME", help="only these faults")
    faults.add_argument("--device", choices=("auto", "real", "virtual"), default="auto")
    faults.add_argument("--runner", choices=("auto", "v1", "v2"), default="auto")
    faults.set_defaults(run=_faults)
    return parser


def _merge(arguments: argparse.Namespace) -> int:
    merged = combine.merge([record.load(path) for path in arguments.reports])
    folder.write(arguments.output, merged)
    print(*merged.problems, f"{merged.totals}; {merged.setting}", sep="\n")
    return int(merged.is_red)


def _compare(arguments: argparse.Namespace) -> int:
    comparison = combine.compare(record.load(arguments.before), record.load(arguments.after))
    print(comparison.text)
    return int(comparison.is_worse)


def _faults(arguments: argparse.Namespace) -> int:
    from pytest_kvguard.faults import proof

    return int(not proof.print_table(arguments.names, arguments.device, arguments.runner))


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except SetupError as error:
        print(f"kvguard: {error}", file=sys.stderr)
        return 2
