"""The mutation score of a suite, on the virtual GPU. See docs/reach.md.

kvguard reach pull-request -n 2 --kvguard-device virtual --output reached
python benchmarks/mutation.py reached --seed 10 --count 100 -n 2
python benchmarks/mutation.py reached --harmless -n 2

A run that is stopped goes on where it was, until `kvguard reach` writes the folder again.
"""

import argparse
import functools
import queue
import random
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from editing import harmless, mutants, order, score
from editing.campaign import Campaign
from editing.copies import SURVIVED, Copy, Ending, require_whole_and_green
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
    measured = Measured(reached / DATA_FILE)
    seconds = {case.id: case.seconds for case in record.load(reached).cases}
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
        own = [case for case in seconds if case in contexts or ON_IMPORT in contexts]
        drawn[mutant] = order.most_thorough_first(own, reaching, mutant.function_lines, seconds)
        if sum(map(bool, drawn.values())) == count:
            break
    return drawn


def needing_an_import(reached: Path, drawn: Sequence[Mutant]) -> set[Mutant]:
    """The others can be swapped into a process that has imported vLLM."""
    contexts_in = functools.cache(Measured(reached / DATA_FILE).contexts_by_statement)
    return {
        mutant
        for mutant in drawn
        if ON_IMPORT in contexts_in(VLLM / mutant.file)[mutant.statement]
        or mutants.changes_a_closure(mutant, (VLLM / mutant.file).read_bytes())
    }


def require_edits_to_count(copy: Copy, case: str, is_warm: bool) -> None:
    """An unedited copy must be green and a broken one red, or every mutant would seem caught, or none."""
    source = (VLLM / _SCHEDULER).read_bytes()
    if (ending := copy.run({_SCHEDULER: source}, [case], is_warm=is_warm)).outcome != SURVIVED:
        raise SystemExit(f"An unedited copy is red: {ending.why}")
    broken = source.replace(b"return scheduler_output", b"return None")
    if copy.run({_SCHEDULER: broken}, [case], is_warm=is_warm).outcome == SURVIVED:
        raise SystemExit("The engines do not run the copy.")


def mutate(arguments: argparse.Namespace) -> None:
    reached: Path = arguments.reached
    drawn, cases = draw(reached, arguments.seed, arguments.count), record.load(reached).planned
    cold = needing_an_import(reached, [mutant for mutant, reaching in drawn.items() if reaching])
    copies: queue.SimpleQueue[Copy] = queue.SimpleQueue()
    for number in range(arguments.n):
        copy = Copy(arguments.copies / str(number), arguments.suite, reached)
        if number == 0:
            require_edits_to_count(copy, cases[0], is_warm=True)
        copies.put(copy)

    def run(edited: Sequence[Mutant], named: Sequence[str]) -> Ending:
        copy = copies.get()
        try:
            ending = copy.run(mutants.applied(edited, VLLM), named, is_warm=cold.isdisjoint(edited))
        finally:
            copies.put(copy)
        subject = f"{edited[0].id} {edited[0]}" if len(edited) == 1 else f"{len(edited)} mutants"
        print(f"{subject}\n  {ending.outcome}, after {len(ending.green)} green. {ending.why}", flush=True)
        return ending

    # Results count only for the run of the suite that chose their cases.
    campaign = Campaign(drawn, run, reached / f"runs-{(reached / DATA_FILE).stat().st_mtime_ns}.jsonl")
    threads = ThreadPoolExecutor(arguments.n)
    try:
        list(threads.map(campaign.try_alone, drawn))
        list(threads.map(campaign.try_together, [cases[part :: arguments.n] for part in range(arguments.n)]))
    finally:
        threads.shutdown(cancel_futures=True)
    print(score.table(campaign.endings()))


def rewrite_harmlessly(arguments: argparse.Namespace) -> None:
    edits = {name: harmless.rewritten((VLLM / name).read_bytes()) for name in sources()}
    copy = Copy(arguments.copies / "harmless", arguments.suite)
    require_edits_to_count(copy, record.load(arguments.reached).planned[0], is_warm=False)
    ending = copy.run(edits, [], ["-n", str(arguments.n)])
    if ending.outcome != SURVIVED:
        raise SystemExit(f"A false alarm in {ending.case}: {ending.why}")
    print(f"With {len(edits)} files rewritten, none of {len(ending.green)} cases is red.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("reached", type=Path, help="the output of `kvguard reach` for the suite")
    parser.add_argument("--suite", default="pull-request")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=100, help="of mutants that some case reaches")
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
