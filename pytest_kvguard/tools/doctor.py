"""`kvguard doctor`."""

import contextlib
import io
import textwrap
from pathlib import Path

import pytest

from pytest_kvguard.conformance.trial import TrialCase
from pytest_kvguard.doctor.need import Need, State
from pytest_kvguard.domain.ask import RunSettings
from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.matrix.case import Case
from pytest_kvguard.matrix.suite import load
from pytest_kvguard.session import preflight, request
from pytest_kvguard.session.items import case_of, trial_of
from pytest_kvguard.support import installation

_WIDTH = 110
_SETTLE_SECONDS = 2
# At the root of a vLLM checkout, pytest would load its tests' conftest, which imports far too much.
_COLLECT = ("-p", "kvguard", "-p", "no:cacheprovider", "--noconftest", "--collect-only", "-q")


def report(suite: str, device: str, gsm8k_data: Path | None, pytest_options: list[str]) -> set[State]:
    """Prints each need, and gives their states."""
    needs = _needs(suite, RunSettings(device=device, gsm8k_data=gsm8k_data), pytest_options)
    _print_table(needs)
    states = {need.state for need in needs}
    subject = f"{suite} on the virtual GPU" if device == "virtual" else suite
    if "lacking" in states:
        print(f"\nThis machine cannot run {subject}.")
    elif "partial" in states:
        print(f"\nThis machine can run only part of {subject}.")
    else:
        print(f"\nThis machine can run {subject}.")
    return states


def _needs(suite: str, settings: RunSettings, pytest_options: list[str]) -> list[Need]:
    try:
        vllm = Need("vLLM", "ok", f"{installation.version('vllm')}, in {installation.vllm_source()}")
    except SetupError as error:
        if not request.has_trials(load(suite)):
            return [Need("vLLM", "lacking", str(error))]
        vllm = Need("vLLM", "partial", f"Only the trials of torch and Triton would run. {error}")
    collected = _collect(suite, pytest_options)
    return [vllm, *preflight.examine(collected.cases, settings, collected.trials, _SETTLE_SECONDS)]


def _print_table(needs: list[Need]) -> None:
    name_width = max(len(need.name) for need in needs)
    wrapper = textwrap.TextWrapper(_WIDTH, break_long_words=False, break_on_hyphens=False)
    for need in needs:
        wrapper.initial_indent = f"{need.state:7}  {need.name:{name_width}}  "
        wrapper.subsequent_indent = " " * len(wrapper.initial_indent)
        print(wrapper.fill(need.text))


class _CaseGatherer:
    """A pytest plugin that keeps the cases and trials that were selected."""

    def __init__(self) -> None:
        self.cases: list[Case] = []
        self.trials: list[TrialCase] = []

    @pytest.hookimpl(trylast=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        by_needs = {}  # a case's tests may differ in what they need of the machine
        for item in session.items:
            if case := case_of(item):
                by_needs[case.id, case.ask.needs_real_gpu, case.ask.checks] = case
            elif trial := trial_of(item):
                self.trials.append(trial)
        self.cases = list(by_needs.values())


def _collect(suite: str, pytest_options: list[str]) -> _CaseGatherer:
    """Through pytest, since a suite's tests may name cases of their own."""
    gatherer, output = _CaseGatherer(), io.StringIO()
    arguments = [*_COLLECT, f"--kvguard-suite={suite}", *pytest_options]
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        status = pytest.main(arguments, plugins=[gatherer])
    if status != pytest.ExitCode.OK:
        raise SetupError(output.getvalue().strip().removeprefix("ERROR: kvguard: "))
    return gatherer
