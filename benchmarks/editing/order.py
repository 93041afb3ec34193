"""Which cases a mutant meets first."""

from collections.abc import Mapping, Sequence


def most_different_first(
    cases: Sequence[str], reaching: Mapping[int, set[str]], function: range
) -> list[str]:
    """Each runs the most statements that those before it have not: of the function, and then of its file.

    `reaching` has the cases that run each statement of the file.
    """
    runs = {case: {line for line, those in reaching.items() if case in those} for case in cases}
    ordered: list[str] = []
    seen: set[int] = set()

    def news(case: str) -> tuple[int, int]:
        lines = runs[case] - seen
        return sum(line in function for line in lines), len(lines)

    while runs:
        best = max(runs, key=news)
        seen |= runs.pop(best)
        ordered.append(best)
    return ordered
