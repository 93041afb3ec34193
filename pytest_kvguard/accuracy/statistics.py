"""One-sided exact tests for a drop, and the drops that they can see."""

import bisect
import math
from collections.abc import Callable

import numpy as np
from scipy import stats

FALSE_ALARM_BUDGET = 0.01  # for a whole matrix
POWER = 0.8
HARMLESS_FLIPS = 0.015  # assumed each way, where only the detectable drop depends on it


def paired_p(losses: int, gains: int) -> float:
    """McNemar's exact test: with no drop, a flipped question is as likely to go either way."""
    return float(stats.binom.sf(losses - 1, losses + gains, 0.5))


def two_sample_p(hits: int, questions: int, reference_hits: int, reference_questions: int) -> float:
    """Fisher's exact test, as its hypergeometric tail."""
    return float(stats.hypergeom.cdf(hits, questions + reference_questions, hits + reference_hits, questions))


def paired_power(questions: int, drop: float, level: float, flips: float) -> float:
    discordant = min(2 * flips + drop, 1)
    if not discordant:
        return 0.0
    counts = np.arange(questions + 1)
    enough = stats.binom.isf(level, counts, 0.5)  # one more loss than this fails
    fails = stats.binom.sf(enough, counts, min((flips + drop) / discordant, 1))
    return float(stats.binom.pmf(counts, questions, discordant) @ fails)


def smallest_drop(power_at: Callable[[float], float], score: float) -> float:
    """The least drop that fails with probability POWER. A fall to zero is the most that can happen."""
    drops = [score * step / 1000 for step in range(1001)]
    return drops[min(bisect.bisect_left(drops, POWER, key=power_at), 1000)]


def smallest_paired_drop(questions: int, score: float, level: float, flips: float = HARMLESS_FLIPS) -> float:
    return smallest_drop(lambda drop: paired_power(questions, drop, level, min(flips, score - drop)), score)


def smallest_drop_below(passing_hits: int, questions: int, score: float) -> float:
    """For a rule that fails any count under `passing_hits`."""
    return smallest_drop(
        lambda drop: float(stats.binom.cdf(passing_hits - 1, questions, score - drop)), score
    )


def least_passing_hits(questions: int, reference_hits: int, reference_questions: int, level: float) -> int:
    return bisect.bisect_right(
        range(questions + 1),
        level,
        key=lambda hits: two_sample_p(hits, questions, reference_hits, reference_questions),
    )


def paired_questions_needed(score: float, level: float) -> int | None:
    """How many it takes for a fall to zero to fail."""
    return math.ceil(math.ceil(-math.log2(level)) / score) if score else None


def two_sample_questions_needed(reference_hits: int, reference_questions: int, level: float) -> int | None:
    counts = range(1, 100_000)
    index = bisect.bisect_left(
        counts, True, key=lambda n: two_sample_p(0, n, reference_hits, reference_questions) <= level
    )
    return counts[index] if index < len(counts) else None


def shortfall_p(hits: int, questions: int, floor: float) -> float:
    """How likely so few hits are from a model that just meets the floor."""
    return float(stats.binom.cdf(hits, questions, floor))
