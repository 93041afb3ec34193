"""How each named check is carried out on a case's engine."""

import importlib

from pytest_kvguard.engine.live import EngineDownError
from pytest_kvguard.errors import SetupError
from pytest_kvguard.examiner import Examiner
from pytest_kvguard.findings import Finding
from pytest_kvguard.matrix.case import CHECKS, DEFAULT_CHECKS


def carry_out(check: str, examiner: Examiner) -> list[Finding]:
    if check not in CHECKS:
        raise SetupError(f"Unknown check {check!r}. Use {', '.join(CHECKS)}.")
    # Imported on demand, since scipy alone takes a second.
    module = importlib.import_module(f"{__name__}.{'default' if check in DEFAULT_CHECKS else check}")
    with examiner.timed(check):
        try:
            findings: list[Finding] = getattr(module, check)(examiner)
        except EngineDownError as error:
            findings = [*examiner.ledger_findings(check), error.finding]
    return examiner.note(findings)
