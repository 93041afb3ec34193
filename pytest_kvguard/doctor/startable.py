"""Cases whose settings kvguard cannot start here."""

from collections.abc import Iterator

from pytest_kvguard.doctor.gpus import Placed
from pytest_kvguard.doctor.need import Need
from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.engine import limits
from pytest_kvguard.support import installation


def parallelism(placed: Placed) -> Iterator[Need]:
    for case, _ in placed:
        try:
            limits.require_startable(case.spec)
        except SetupError as error:
            yield Need("settings", "partial", f"{case.spec.model} would be an error: {error}")


def connectors(placed: Placed) -> Iterator[Need]:
    count = sum(case.spec.uses_nixl for case, _ in placed)
    if count and limits.has_nixl():
        yield Need("NIXL", "ok", f"{installation.version('nixl')}, for {count} of the cases.")
    elif count:
        yield Need("NIXL", "partial", f"{count} of the cases would be errors: {limits.LACKS_NIXL}")
