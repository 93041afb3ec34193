"""The table of a seed's results."""

import tomllib
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from editing.copies import CRASHED, FOUND, OUTCOMES, SURVIVED, UNREACHED, Ending
from editing.mutants import KINDS, Mutant

LABELS = Path(__file__).with_name("harmless.toml")


def labels() -> dict[str, str]:
    """Why each harmless survivor is so, by its id."""
    return tomllib.loads(LABELS.read_text(encoding="utf-8"))


def table(endings: Mapping[Mutant, Ending]) -> str:
    """A survivor with no label counts as a miss."""
    reasons = labels()
    survivors = [mutant for mutant, ending in endings.items() if ending.outcome == SURVIVED]
    missed = [mutant for mutant in survivors if mutant.id not in reasons]
    counts = Counter((ending.outcome, mutant.kind) for mutant, ending in endings.items())
    totals = Counter(ending.outcome for ending in endings.values())
    lines = [f"| | {' | '.join(KINDS)} | All |", "|---" * (len(KINDS) + 2) + "|"]
    for outcome in OUTCOMES:
        cells = " | ".join(str(counts[outcome, kind]) for kind in KINDS)
        lines.append(f"| {outcome} | {cells} | {totals[outcome]} |")
    caught = totals[FOUND] + totals[CRASHED]
    lines += [
        "",
        f"{len(survivors) - len(missed)} of the {len(survivors)} survivors are labelled harmless.",
        f"Of the others that are reached, {_share(caught, len(missed))} are caught.",
        f"Leaving out those that only crash, {_share(totals[FOUND], len(missed))}.",
        f"Counting the unreached as misses, {_share(caught, len(missed) + totals[UNREACHED])}.",
    ]
    if missed:
        lines += ["", "Survivors with no label:", *(f"  {mutant.id} {mutant}" for mutant in missed)]
    return "\n".join(lines)


def _share(caught: int, missed: int) -> str:
    return f"{caught} of {caught + missed} ({caught / max(caught + missed, 1):.1%})"
