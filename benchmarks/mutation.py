"""The mutation score of a suite, on the virtual GPU. See docs/reach.md.

kvguard reach pull-request -n 2 --kvguard-device virtual --output reached
python benchmarks/mutation.py reached --seed 1 --count 100 -n 2
python benchmarks/mutation.py reached --harmless -n 2

A run that is stopped goes on where it was, until `kvguard reach` writes the folder again.
"""

import argparse
import dataclasses
import functools
import json
import queue
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from editing import harmless, mutants, order, score
from editing.copies import CRASHED, SURVIVED, UNREACHED, Copy, Ending, require_whole_and_green
from editing.mutants import Mutant

from pytest_kvguard.reach import areas
from pytest_kvguard.reach.measured import DATA_FILE, Measured
from pytest_kvguard.report import record
from pytest_kvguard.support import installation
from pytest_kvguard.support.tracing import ON_IMPORT

VLLM = installation.vllm_folder().resolve()
_SCHEDULER = "v1/core/sched/scheduler.py"


def sources() -> dict[str, bool]:
    """Each file, and whether only its Triton kernels are edited."""
    return {
        str(file.relative_to(VLLM)): not area.is_counted
        for area, files in areas.files_by_area(VLLM).items()
        if area.name != areas.OTHER_MAKERS
        for file in files
    }


def draw(reached: Path, seed: int, count: int) -> dict[Mutant, list[str]]:
    """Evenly from all mutants, until `count` of them are reached. Each comes with the cases that reach it."""
    measured, cases = Measured(reached / DATA_FILE), record.load(reached).planned
    population = [
        mutant
        for name, only_kernels in sources().items()
        for mutant in mutants.of_file(name, (VLLM / name).read_bytes(), only_kernels)
    ]
    random.Random(seed).shuffle(population)
    drawn: dict[Mutant, list[str]] = {}
    contexts_in = functools.cache(measured.contexts_by_statement)
    for mutant in population:
        reaching = contexts_in(VLLM / mutant.file)
        contexts = reaching.get(mutant.statement, set())
        own = [case for case in cases if case in contexts or ON_IMPORT in contexts]
        drawn[mutant] = order.most_different_first(own, reaching, mutant.function_lines)
        if sum(map(bool, drawn.values())) == count:
            break
    return drawn


def require_edits_to_count(copy: Copy, case: str) -> None:
    """Or every mutant would seem caught, or none."""
    source = (VLLM / _SCHEDULER).read_bytes()
    if (ending := copy.run({_SCHEDULER: source}, [case])).outcome != SURVIVED:
        raise SystemExit(f"An unedited copy is red: {ending.why}")
    if copy.run({_SCHEDULER: source + b"\nScheduler.schedule = None\n"}, [case]).outcome != CRASHED:
        raise SystemExit("The engines do not import the copy.")


def mutate(arguments: argparse.Namespace) -> None:
    reached: Path = arguments.reached
    drawn = draw(reached, arguments.seed, arguments.count)
    # Results count only for the run of the suite that chose their cases.
    log = reached / f"mutants-{(reached / DATA_FILE).stat().st_mtime_ns}.jsonl"
    log.touch()
    done = {entry["id"]: Ending(**entry["ending"]) for entry in map(json.loads, log.read_text().splitlines())}
    done |= {mutant.id: Ending(UNREACHED) for mutant, cases in drawn.items() if not cases}
    labels = score.labels()

    def cases_left(mutant: Mutant) -> list[str]:
        earlier = done.get(mutant.id, Ending(SURVIVED))
        is_settled = earlier.outcome != SURVIVED or (mutant.id in labels and mutant.id in done)
        return [] if is_settled else drawn[mutant][earlier.cases_run : arguments.most_cases]

    waiting = list(filter(cases_left, drawn))
    copies: queue.SimpleQueue[Copy] = queue.SimpleQueue()
    for number in range(arguments.n if waiting else 0):
        copy = Copy(arguments.copies / str(number), arguments.suite)
        if number == 0:
            require_edits_to_count(copy, record.load(reached).planned[0])
        copies.put(copy)

    def try_one(mutant: Mutant) -> None:
        copy = copies.get()
        try:
            edited = mutant.applied_to((VLLM / mutant.file).read_bytes())
            ending = copy.run({mutant.file: edited}, cases_left(mutant))
        finally:
            copies.put(copy)
        ending = done[mutant.id] = ending.after(done.get(mutant.id))
        with log.open("a") as file:
            print(json.dumps({"id": mutant.id, "ending": dataclasses.asdict(ending)}), file=file)
        print(f"{mutant.id} {mutant}\n  {ending.outcome}, {ending.cases_run} cases. {ending.why}", flush=True)

    pool = ThreadPoolExecutor(arguments.n)
    try:
        list(pool.map(try_one, waiting))
    finally:
        pool.shutdown(cancel_futures=True)
    print(score.table({mutant: done[mutant.id] for mutant in drawn}))
    if arguments.most_cases:
        print(f"A mutant met about {arguments.most_cases} cases at most, so the suite's score may be higher.")


def rewrite_harmlessly(arguments: argparse.Namespace) -> None:
    edits = {name: harmless.rewritten((VLLM / name).read_bytes()) for name in sources()}
    copy = Copy(arguments.copies / "harmless", arguments.suite)
    require_edits_to_count(copy, record.load(arguments.reached).planned[0])
    ending = copy.run(edits, [], ["-n", str(arguments.n)])
    if ending.outcome != SURVIVED:
        raise SystemExit(f"A false alarm in {ending.case}: {ending.why}")
    print(f"With {len(edits)} files rewritten, none of {ending.cases_run} cases is red.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("reached", type=Path, help="the output of `kvguard reach` for the suite")
    parser.add_argument("--suite", default="pull-request")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=100, help="of mutants that some case reaches")
    parser.add_argument(
        "--most-cases", type=int, metavar="N", help="for each mutant; a later run goes on from there"
    )
    parser.add_argument("--harmless", action="store_true", help="make harmless edits instead")
    parser.add_argument(
        "--copies", type=Path, default=installation.cache_folder() / "mutation", metavar="DIR"
    )
    parser.add_argument("-n", type=int, default=1, help="runs at once")
    arguments = parser.parse_args()
    require_whole_and_green(arguments.reached)
    if arguments.harmless:
        rewrite_harmlessly(arguments)
    else:
        mutate(arguments)


if __name__ == "__main__":
    main()
