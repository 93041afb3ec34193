"""Turns cases into tests, chooses this run's cases, and puts each case's tests side by side."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from pytest_kvguard import options
from pytest_kvguard.checkout import choice
from pytest_kvguard.conformance import site
from pytest_kvguard.domain.ask import Ask
from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.matrix.case import Case
from pytest_kvguard.matrix.expand import MAX_CASES
from pytest_kvguard.session import markers, preflight, suite_tests
from pytest_kvguard.session.inventory import Inventory
from pytest_kvguard.session.items import case_of, parameters_of, trial_of
from pytest_kvguard.session.plan import Plan, digest
from pytest_kvguard.session.request import RunRequest
from pytest_kvguard.support import installation

__all__ = ["Collection", "Plan", "case_of"]  # an earlier release had the last two here

TestsByCase = dict[str, list[pytest.Item]]


@dataclass
class SharedCase:
    """One engine, and the tests that share it."""

    case: Case  # the one that the engine is built from
    asks: list[Ask]
    left_out: dict[str, str]  # the checks that were asked for and that no selected test stands for, and why


class Collection:
    """kvguard's part in pytest's collection. `arrange` ends it, and fills in `plan` and `cases`."""

    def __init__(self, config: pytest.Config, request: RunRequest) -> None:
        self._config, self.request = config, request
        self.plan = Plan()
        self.cases: dict[str, SharedCase] = {}
        self._inventory = Inventory()
        self._is_suite = False
        # With this, --lf would not even open the files that had no failure. It still deselects their tests.
        config.pluginmanager.set_blocked("lfplugin-collskip")

    def suite_items(self, session: pytest.Session) -> list[pytest.Item]:
        self._is_suite = True
        return suite_tests.collect(session, self.request)

    def fall_back_to_smoke(self, session: pytest.Session) -> list[pytest.Item]:
        if not self.request.given.keys() & options.CHOOSE_CASES:
            self.request = self.request.with_named_suite("smoke")
        return self.suite_items(session)

    def parametrize(self, metafunc: pytest.Metafunc) -> None:
        name = metafunc.definition.name
        try:
            cases, check, names_checks = markers.read(metafunc.definition, self.request)
        except SetupError as error:
            raise pytest.fail.Exception(f"{name}: {error}", pytrace=False) from None
        for case in cases:
            self._inventory.add(case, name, check, names_checks)
        if cases:
            metafunc.parametrize("kv_case", cases, ids=[case.id for case in cases], indirect=True)
        else:  # pytest would skip a test with no case; this placeholder is dropped instead
            metafunc.parametrize("kv_case", [None], ids=["no-case"], indirect=True)

    def parametrize_trials(self, metafunc: pytest.Metafunc) -> None:
        gpus, device = self.request.overrides.get("gpu", ["local"]), self.request.settings.device
        trials = [trial for gpu in gpus for trial in site.cases(gpu, device)]
        for trial in trials:
            self._inventory.add_trial(trial.id)
        metafunc.parametrize("kv_trial", trials, ids=[trial.id for trial in trials], indirect=True)

    @staticmethod
    def without_placeholders(items: list[Any]) -> list[Any]:
        return [item for item in items if parameters_of(item).get("kv_case", True) is not None]

    def arrange(self, session: pytest.Session) -> None:
        """Call it once every other plugin has chosen and ordered the tests."""
        self.request = self.request.with_gsm8k_cases(self._inventory.count_with_check("gsm8k"))
        by_case, plain_tests = self._group(session.items)
        try:
            if not session.testsfailed:  # the test that one names may be in the file that failed to load
                self._inventory.require_known_failures_to_name_tests()
            chosen = self._choose(by_case, plain_tests)
            self._prepare(chosen)
        except SetupError as error:
            self.plan.problem, self.cases, chosen, plain_tests = str(error), {}, {}, []
        left_out = [item for case_id, items in by_case.items() if case_id not in chosen for item in items]
        if left_out:
            self._config.hook.pytest_deselected(items=left_out)
        session.items[:] = plain_tests + [item for items in chosen.values() for item in items]
        for case_id, items in chosen.items():
            self.plan.tests |= {item.nodeid: case_id for item in items}
            self.plan.reruns[case_id] = self.request.rerun(case_id, self._paths_to_rerun(items))

    def _group(self, items: list[pytest.Item]) -> tuple[TestsByCase, list[pytest.Item]]:
        """Trials come first, then the suite's cases in its order, then the markers' cases."""
        trials: TestsByCase = {}
        cases: TestsByCase = {case.id: [] for case in self.request.cases}
        plain_tests = []
        for item in items:
            if case := case_of(item):
                cases.setdefault(case.id, []).append(item)
            elif trial := trial_of(item):
                trials.setdefault(trial.id, []).append(item)
            else:
                plain_tests.append(item)
        return {case_id: tests for case_id, tests in (trials | cases).items() if tests}, plain_tests

    def _choose(self, by_case: TestsByCase, plain_tests: list[pytest.Item]) -> TestsByCase:
        if len(by_case) > MAX_CASES:
            raise SetupError(
                f"The tests have {len(by_case):,} cases, over the limit of {MAX_CASES:,}. Run fewer at once."
            )
        if wanted := self.request.given.get("case"):
            for case_id in wanted:
                self._inventory.require_case(case_id)
            by_case = {case_id: items for case_id, items in by_case.items() if case_id in wanted}
        self.plan.collected, self.plan.matrix = len(self._inventory.cases), digest(by_case)
        dealt = set(self._inventory.cases)
        if self.request.shard:
            dealt = self.request.shard.select(dealt)
            self.plan.asks = self._digest_of_asks(by_case, plain_tests)
        self.plan.deselected = len(dealt - by_case.keys())
        return {case_id: items for case_id, items in by_case.items() if case_id in dealt}

    def _digest_of_asks(self, by_case: TestsByCase, plain_tests: list[pytest.Item]) -> str:
        """It leaves out paths, which differ from one machine to the next."""
        lines = [*self._inventory.cases, *(item.name for item in plain_tests)]
        for items in by_case.values():
            for item in items:
                case = case_of(item)
                lines.append(f"{item.name} {case.ask!r}" if case else item.name)
        return digest(lines)

    def _prepare(self, chosen: TestsByCase) -> None:
        """Works out each case's engine, and whether this machine can run them all."""
        trials = []
        for case_id, items in chosen.items():
            if trial := trial_of(items[0]):
                trials.append(trial)
            else:
                self.cases[case_id] = self._shared(items)
        if not options.is_listing(self._config.option):
            if self.cases and installation.has_vllm():
                places = [Path.cwd(), *{items[0].path for items in chosen.values() if not self._is_suite}]
                choice.require_one_vllm(self.request.given.get("vllm", [None])[0], places)
            preflight.check([shared.case for shared in self.cases.values()], self.request.settings, trials)
            self.plan.is_rehearsal = bool(trials and site.stand_in())

    def _shared(self, items: list[pytest.Item]) -> SharedCase:
        cases = [case for item in items if (case := case_of(item))]
        first = cases[0]
        for other in cases:
            if other.spec.model != first.spec.model:
                raise SetupError(
                    f"{first.spec.model} and {other.spec.model} both give the case {first.id}. "
                    "Rename a folder, or run them apart."
                )
        selected = {marker.kwargs.get("check") for item in items for marker in item.iter_markers("kvguard")}
        return SharedCase(
            # Tests that need a real GPU must not keep the others from a virtual one.
            case=next((case for case in cases if not case.ask.needs_real_gpu), first),
            asks=[case.ask for case in cases],
            left_out=self._inventory.cases[first.id].left_out(selected),
        )

    def _paths_to_rerun(self, items: list[pytest.Item]) -> list[str]:
        if self._is_suite:
            return []
        paths: set[Path] = {item.path for item in items}
        return sorted(os.path.relpath(path) for path in paths)
