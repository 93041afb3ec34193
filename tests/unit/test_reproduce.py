"""Which workload `kvguard reproduce` runs and keeps, on fake engines."""

import dataclasses
import subprocess
from pathlib import Path

import pytest
from fakes import WrongSlot, started

from pytest_kvguard.domain.ask import RunSettings
from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.domain.findings import Finding
from pytest_kvguard.domain.schedule import Request, Workload
from pytest_kvguard.domain.settings import KnownFailure
from pytest_kvguard.engine import scripts
from pytest_kvguard.engine.fake import FakeEngine
from pytest_kvguard.fuzz import finds
from pytest_kvguard.matrix.case import Case
from pytest_kvguard.tools import bench, reproduce
from pytest_kvguard.workloads import general

CASE = {"backend": "FLASH_ATTN", "length": "reduced:200"}
SHORT = Request(name="short", prompt=[3, 4], max_tokens=2)
KNOWN = Finding(check="workload", rule="no-hit-across-weights", message="An old bug, of a later check.")


@pytest.fixture
def reproduced(tmp_path, monkeypatch):
    """Gives the find that is written. The script is killed before it prints anything."""
    monkeypatch.setattr(scripts, "on_virtual_gpu", lambda *_, **__: subprocess.CompletedProcess([], -9, ""))
    monkeypatch.setattr("shutil.copytree", lambda *_, **__: None)

    def run(engine, workload, rule="read-holds-chain"):
        find = finds.of(Case(**CASE).spec, workload, Finding(check="any", rule=rule, message="Wrong."))
        reproduce.write(find, tmp_path, lambda case, _: engine(case), RunSettings())
        return finds.load(tmp_path / reproduce.FIND)

    return run


def on_healthy_engine(find):
    return started(**CASE).examination.run(find.workload("found")).findings


def test_a_script_that_is_killed_in_silence_shows_nothing(reproduced, capsys):
    reproduced(WrongSlot, Workload("mine", [SHORT]))
    assert "it failed in another way: status -9, and no output" in capsys.readouterr().out


def test_an_event_that_did_not_happen_is_reproduced(reproduced):
    find = reproduced(FakeEngine, Workload("mine", [SHORT], ["preemption"]), "event-happened")
    assert (find.events, "event-happened" in find.finding) == (["preemption"], True)


def test_a_missed_hit_is_reproduced_and_owes_no_event_of_a_wave_that_was_cut(reproduced):
    class NeverHits(FakeEngine):
        def run(self, workload, mode):
            resets = Workload(workload.name, workload.requests, reset_before=workload.waves)
            return super().run(resets, mode)

    prompt = list(range(3, 43))
    requests = [
        Request(name="first", prompt=prompt),
        Request(name="again", prompt=prompt, wave=1, min_hit=32),
        Request(name="aborted", prompt=[3, 4], wave=2, abort_after=1),
    ]
    find = reproduced(NeverHits, Workload("mine", requests, ["abort"]), "cached-prefix-hits")
    assert ("cached-prefix-hits" in find.finding, len(find.requests)) == (True, 2)
    assert on_healthy_engine(find) == []


def test_a_stream_that_vllm_must_refuse_is_reproduced(reproduced):
    workload = general.build("stream-past-length", started(**CASE).examination.sizes, 0)
    assert "read-holds-chain" in reproduced(WrongSlot, workload).finding


def test_a_find_that_cannot_be_run_is_not_said_to_be_mended(reproduced):
    with pytest.raises(SetupError, match="Unknown event nap"):
        reproduced(FakeEngine, Workload("mine", [SHORT], ["nap"]), "event-happened")


@pytest.mark.parametrize("crashes", [False, True])
def test_a_shrunk_interruption_still_meets_a_request(reproduced, crashes):
    class WrongIfInterrupted(WrongSlot):
        def run(self, workload, mode):
            if not workload.interruptions:
                return FakeEngine.run(self, workload, mode)
            return self.go_down() if crashes else super().run(workload, mode)

    requests = [Request(name="long", prompt=[5, 6], max_tokens=9), SHORT]
    find = reproduced(WrongIfInterrupted, Workload("mine", requests, interruptions={0: ("reset", 3)}))
    # After a crash no trace shows what the interruption met.
    assert [each.name for each in find.requests] == (["long", "short"] if crashes else ["long"])
    assert on_healthy_engine(find) == []


class BesideAKnownBug(WrongSlot):
    spoilt = ()  # the requests that show the known one too

    def run(self, workload, mode):
        if any(request.name in self.spoilt for request in workload.requests):
            self.ledger_findings.append(KNOWN)
        return super().run(workload, mode)


@pytest.mark.parametrize(
    ("spoilt", "said"),
    [
        ((), "WRONG: differs\n\nWrote"),
        (("known",), "No script shows it"),
        (("known", "short"), "may be the cause"),
    ],
)
def test_a_known_bugs_wrong_output_is_no_proof_of_a_new_one(reproduced, monkeypatch, capsys, spoilt, said):
    def script(command, *_, **__):
        source = Path(command[0]).read_text()
        is_wrong = "short" in spoilt or ("add('known'" in source and "add('short'" in source)
        return subprocess.CompletedProcess([], 0, "WRONG: differs" * is_wrong)

    monkeypatch.setattr(scripts, "on_virtual_gpu", script)
    monkeypatch.setattr(bench, "known_bugs", lambda: [KnownFailure(rule=KNOWN.rule, vllm=">0", link="here")])
    monkeypatch.setattr(BesideAKnownBug, "spoilt", spoilt)
    reproduced(BesideAKnownBug, Workload("mine", [SHORT, dataclasses.replace(SHORT, name="known")]))
    assert said in capsys.readouterr().out
