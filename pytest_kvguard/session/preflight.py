"""Whatever is wrong with the input or the machine is said once, before any engine starts."""

import difflib
from collections.abc import Iterable, Sequence

from pytest_kvguard.conformance.trial import TrialCase
from pytest_kvguard.doctor import examination
from pytest_kvguard.doctor.need import Need
from pytest_kvguard.domain.ask import RunSettings
from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.engine import leases
from pytest_kvguard.matrix.case import Case
from pytest_kvguard.models import families
from pytest_kvguard.support import installation


def check_names(cases: Iterable[Case]) -> None:
    known = None if installation.may_have_other_backends() else installation.backends()
    for backend in {case.spec.backend for case in cases} - {"auto", *installation.NEWER_BACKENDS}:
        if known and backend not in known:
            close = difflib.get_close_matches(backend, known, n=3) or sorted(known)
            raise SetupError(
                f"vLLM {installation.version('vllm')} has no backend {backend!r}. Use auto, "
                f"or one such as {', '.join(close)}."
            )


def examine(
    cases: list[Case], settings: RunSettings, trials: Sequence[TrialCase], patience: float
) -> list[Need]:
    """Raises on bad input, and answers with what the machine lacks. A busy GPU gets `patience` seconds."""
    if installation.has_vllm():
        _check_input(cases)
    else:  # only trials can run
        cases = []
    return examination.examine(cases, settings, trials, patience)


def check(cases: list[Case], settings: RunSettings, trials: Sequence[TrialCase] = ()) -> None:
    needs = examine(cases, settings, trials, leases.MEMORY_SECONDS)
    if lacks := [need for need in needs if need.state == "lacking"]:
        lines = [f"  {need.name}: {need.text}" for need in lacks]
        raise SetupError("\n".join(["This machine cannot run these cases.", *lines]))


def _check_input(cases: list[Case]) -> None:
    check_names(cases)
    for case in cases:
        if "gsm8k" in case.ask.checks and not families.describe(case.spec.model).is_trained:
            raise SetupError(
                f"{case.spec.model} has random weights and no tokenizer, so GSM8K means nothing on it. "
                "Use a trained model."
            )
