"""Which case a mutant meets first."""

from collections.abc import Mapping, Sequence


def most_thorough_first(
    cases: Sequence[str], reaching: Mapping[int, set[str]], function: range, seconds: Mapping[str, float]
) -> list[str]:
    """By how much of the function each runs, and then by speed. `reaching` has each statement's cases."""

    def rank(case: str) -> tuple[int, float]:
        return -sum(case in reaching.get(line, ()) for line in function), seconds[case]

    return sorted(cases, key=rank)
