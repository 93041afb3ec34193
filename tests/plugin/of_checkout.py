"""A pytest plugin whose fake engines do as the file vllm/health in the checkout says."""

import os
import signal

from fakes import StaleLength, Unseen, WrongSlot

from pytest_kvguard.domain.findings import Finding
from pytest_kvguard.engine.fake import FakeEngine
from pytest_kvguard.session.engines import ENGINE_MAKER
from pytest_kvguard.support import installation


class Unimportable(FakeEngine):
    def start(self):
        self.go_down("The engine raised ImportError: no module named 'gone'")


class Interrupted(FakeEngine):
    def start(self):
        os.kill(os.getppid(), signal.SIGTERM)
        return super().start()


class WrongInOneWorkload(WrongSlot):
    workloads = ("prefix-hits",)


class WrongAfterOthers(WrongSlot):
    @property
    def workloads(self):
        return ("prefix-hits",) if self.served else ()


class HitsOnlyByTheBug(FakeEngine):
    """Its eviction workload gets hits, and so exercises the prefix cache, only where it is broken."""

    is_broken = False

    def run(self, workload, mode):
        trace = super().run(workload, mode)
        if workload.name == "eviction" and self.is_broken:
            self.ledger_findings.append(Finding(check="ledger", rule="read-holds-chain", message="Wrong."))
        elif workload.name == "eviction":
            trace.activity.cached_tokens = 0
        return trace


class WrongHits(HitsOnlyByTheBug):
    is_broken = True


class Unfollowed(Unseen, StaleLength):
    """It fails, and its ledger sees nothing."""


def pytest_configure(config):
    health = (installation.vllm_folder() / "health").read_text()
    config.stash[ENGINE_MAKER] = globals()[health]
