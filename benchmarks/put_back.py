"""Puts public bugs back into a copy of vLLM 0.35.0, for the table in docs/measurements.md.

python benchmarks/put_back.py [--reached DIR] [BUG...]

Each must turn its own regression test red. With the output of `kvguard reach pull-request`, that suite's
cases that reach the edit are run too.
"""

import argparse
import tomllib
from pathlib import Path

from editing.copies import SURVIVED, Copy, Ending, require_whole_and_green

from pytest_kvguard.reach.measured import DATA_FILE, Measured
from pytest_kvguard.reach.statements import first_lines
from pytest_kvguard.report import record
from pytest_kvguard.support import installation

BUGS = tomllib.loads(Path(__file__).with_name("put-back.toml").read_text(encoding="utf-8"))


def cases_reaching(reached: Path, file: Path, old: bytes) -> list[str]:
    """All of them, if the file was not traced."""
    source, cases = file.read_bytes(), record.load(reached).planned
    statement = first_lines(source)[source.partition(old)[0].count(b"\n") + 1]
    contexts = Measured(reached / DATA_FILE).contexts_by_statement(file)
    return [case for case in cases if not contexts or case in contexts.get(statement, ())]


def cell(ending: Ending) -> str:
    return "**missed**" if ending.outcome == SURVIVED else ending.why


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bugs", nargs="*", metavar="BUG", help=", ".join(BUGS))
    parser.add_argument("--reached", type=Path, metavar="DIR")
    parser.add_argument("--copy", type=Path, default=installation.cache_folder() / "put-back", metavar="DIR")
    arguments = parser.parse_args()
    copy, is_any_missed = Copy(arguments.copy / "own", "regressions"), False
    if arguments.reached:
        require_whole_and_green(arguments.reached)
        general_copy = Copy(arguments.copy / "general", "pull-request", arguments.reached)
    if (unedited := copy.run({}, [], ["-k", " or ".join(arguments.bugs or BUGS)])).outcome != SURVIVED:
        raise SystemExit(f"{unedited.case} is red with no edit.")
    print("| Bug | Its own test | `pull-request` |", "|---|---|---|", sep="\n")
    for name in arguments.bugs or BUGS:
        file, old = installation.vllm_folder() / BUGS[name]["file"], BUGS[name]["old"].encode()
        if file.read_bytes().count(old) != 1:
            raise SystemExit(f"{file} does not hold the text of {name} exactly once.")
        edits = {BUGS[name]["file"]: file.read_bytes().replace(old, BUGS[name]["new"].encode())}
        own, general = copy.run(edits, [], ["-k", name]), ""
        if arguments.reached:
            cases = cases_reaching(arguments.reached, file, old)
            general = cell(general_copy.run(edits, cases)) if cases else "**not reached**"
        print(f"| {name} | {cell(own)} | {general} |", flush=True)
        is_any_missed |= own.outcome == SURVIVED
    raise SystemExit(is_any_missed)


if __name__ == "__main__":
    main()
