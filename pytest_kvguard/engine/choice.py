"""The engine, or the engines, that a case calls for."""

from pytest_kvguard.domain.engine import Engine
from pytest_kvguard.engine.hand_over import HandOverTeam
from pytest_kvguard.engine.live import LiveEngine
from pytest_kvguard.engine.replicas import ReplicaTeam
from pytest_kvguard.engine.runtime import Runtime
from pytest_kvguard.matrix.case import Case


def engine_for(case: Case, runtime: Runtime) -> Engine:
    if case.spec.hands_over:
        return HandOverTeam(case, runtime)
    if case.spec.replicas > 1:
        return ReplicaTeam(case, runtime)
    return LiveEngine(case, runtime)
