"""Engines that vLLM can serve but kvguard cannot run. That is kvguard's lack, so vLLM is not blamed."""

import importlib.util
from typing import Any

from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.domain.spec import EngineSpec

LACKS_NIXL = "NixlConnector needs the NIXL library. Install it: pip install 'pytest-kvguard[nixl]'."


def require_startable(arguments: dict[str, Any]) -> None:
    if arguments.get("data_parallel_size", 1) != 1:
        raise SetupError(
            f"data_parallel_size is {arguments['data_parallel_size']}, which needs a server: kvguard steps "
            "one engine. Leave it out, and spread the model with --kvguard-tensor-parallel."
        )


def has_nixl() -> bool:
    return importlib.util.find_spec("nixl") is not None


def require_libraries(spec: EngineSpec) -> None:
    if spec.uses_nixl and not has_nixl():
        raise SetupError(LACKS_NIXL)
