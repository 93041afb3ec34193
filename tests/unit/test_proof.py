"""`kvguard faults` on fake engines, which show each fault as a real one does."""

import typing

import pytest

from pytest_kvguard import checks
from pytest_kvguard.domain.ask import DEFAULT_CHECKS
from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.domain.findings import Finding
from pytest_kvguard.engine.fake import FakeEngine
from pytest_kvguard.inside.faults import inject
from pytest_kvguard.inside.ledger.rules import Rule
from pytest_kvguard.matrix.faults import FAULTS
from pytest_kvguard.tools import proof

NAMES = ["stale-length", "dropped-write", "stray-write"]
DROPPED = Finding(check="ledger", rule="scheduled-token-written", facts=("no-slot",), message="slot -1")


class Faulty(FakeEngine):
    ledger_says = DROPPED

    def __init__(self, case, settings):
        super().__init__(case)
        self.fault = settings.fault

    def start(self):
        resolved = super().start()
        if self.fault == "stale-length":
            self.ranks[0][-1].lengths[0].value *= 4
        return resolved

    def run(self, workload, mode):
        trace = super().run(workload, mode)
        if self.fault == "dropped-write" and self.ledger_says:
            self.ledger_findings.append(self.ledger_says)
        if self.fault == "stray-write" and self.ledger_says:
            self.ledger_findings.append(Finding(check="ledger", rule="read-holds-bytes", message="changed"))
        if self.fault in ("dropped-write", "stray-write"):
            for done in trace.completions:
                done.logprobs = [{token: -9.0} for token in done.tokens]
        return trace

    def has_fault_fired(self):
        return self.fault is not None


def test_the_catalogue_has_an_injector_for_each_fault_and_a_fault_for_each_check_and_ledger_rule():
    assert sorted([*inject.IN_WORKER, *inject.IN_SCHEDULER]) == sorted(FAULTS)
    assert all(fault.caught_by for fault in FAULTS.values())
    catches = [catch for fault in FAULTS.values() for catch in fault.caught_by]
    assert {catch.check for catch in catches} == {*DEFAULT_CHECKS, "workload", "engine"}
    assert {catch.rule for catch in catches if catch.check == "ledger"} == set(typing.get_args(Rule))


def test_it_holds_when_each_rule_fires(capsys):
    assert proof.prove(NAMES, Faulty), capsys.readouterr().out
    assert "| `dropped-write` | single slot | - | scheduled-token-written, " in capsys.readouterr().out


@pytest.mark.parametrize("name", DEFAULT_CHECKS)
@pytest.mark.parametrize("still_looks", [True, False], ids=["finds nothing", "does nothing"])
def test_it_fails_with_any_one_check_disabled(monkeypatch, capsys, name, still_looks):
    check = checks.load(name)
    run = check.run

    def disabled(examination, ask, result):
        if still_looks:
            run(examination, ask, result)
            result.findings.clear()

    monkeypatch.setattr(check, "run", disabled)
    if name == "ledger":  # its findings are made in the workers
        monkeypatch.setattr(Faulty, "ledger_says", None)
    assert not proof.prove(NAMES, Faulty)
    missed = [line for line in capsys.readouterr().out.splitlines() if "was not caught" in line]
    assert missed
    assert all(f"was not caught by {name}: " in line for line in missed)


@pytest.mark.parametrize("change", [{"rule": "read-holds-chain"}, {"facts": ()}, {"severity": "warning"}])
def test_another_finding_of_the_same_check_is_no_catch(monkeypatch, change):
    monkeypatch.setattr(Faulty, "ledger_says", DROPPED.model_copy(update=change))
    assert not proof.prove(["dropped-write"], Faulty)


def test_a_crash_is_no_catch():
    class Crashing(Faulty):
        def run(self, workload, mode):
            return self.go_down() if self.fault else super().run(workload, mode)

    assert not proof.prove(["stray-write"], Crashing)


@pytest.mark.parametrize("flaw", ["broke ledger: scheduled-token-written", "has the gap group:0:ledger"])
def test_a_healthy_control_must_be_clean_and_fully_examined(capsys, flaw):
    class Flawed(Faulty):
        def run(self, workload, mode):
            trace = super().run(workload, mode)
            if not self.fault and "gap" in flaw:
                trace.activity.checked.clear()
            elif not self.fault:
                self.ledger_findings.append(DROPPED)
            return trace

    assert not proof.prove(["stray-write"], Flawed)
    assert flaw in capsys.readouterr().out


class NeverFires(Faulty):
    def has_fault_fired(self):
        return False


class DiesBeforeItFires(NeverFires):
    def start(self):
        resolved = super().start()
        return self.go_down() if self.fault else resolved


class InjectorRaises(Faulty):
    def run(self, workload, mode):
        if self.fault:
            raise SetupError("kvguard's injector failed")
        return super().run(workload, mode)


@pytest.mark.parametrize(
    ("engine", "reason"),
    [
        (NeverFires, "never changed anything"),
        (DiesBeforeItFires, "SIGSEGV"),
        (InjectorRaises, "injector failed"),
    ],
)
def test_a_fault_that_was_not_put_in_is_an_error_whatever_was_found(capsys, engine, reason):
    with pytest.raises(SetupError, match=f"(?s)prove nothing.*stale-length: .*{reason}"):
        proof.prove(["stale-length", "stray-write"], engine)
    assert "| `stray-write` | padding | error |" in capsys.readouterr().out  # the table goes on


@pytest.mark.parametrize("shows_eagerly", [False, True])
def test_a_fault_of_graphs_must_be_harmless_without_them(capsys, shows_eagerly):
    class Padding(Faulty):
        def run(self, workload, mode):
            if self.fault and (shows_eagerly or not self.spec.eager):
                found = Finding(
                    check="ledger", rule="write-is-exclusive", facts=("padding",), message="slot 9"
                )
                self.ledger_findings.append(found)
            return super().run(workload, mode)

    assert proof.prove(["graph-padding-writes"], Padding) != shows_eagerly
    said = "graph-padding-writes broke ledger" if shows_eagerly else "do no harm: graph-padding-writes."
    assert said in capsys.readouterr().out


def test_a_fault_is_not_called_harmless_where_nothing_looked(capsys):
    class UnseenEagerly(Faulty):
        def run(self, workload, mode):
            trace = super().run(workload, mode)
            if self.spec.eager:
                trace.activity.checked.clear()
            return trace

    with pytest.raises(SetupError, match=r"(?s)prove nothing.*with eager = true: .*group:0:ledger"):
        proof.prove(["graph-padding-writes"], UnseenEagerly)
    assert "do no harm" not in capsys.readouterr().out
