"""Keeps what a connector stores within its case."""

import pkgutil
from pathlib import Path
from typing import Any

from pytest_kvguard.domain.spec import merge

_FOLDER = "shared_storage_path"
_STORES_FILES = "ExampleConnector"


def with_private_store(arguments: dict[str, Any], folder: Path) -> tuple[dict[str, Any], Path | None]:
    """Also gives the folder, if it is used. vLLM's example would use the system's, and cannot empty it."""
    config = arguments.get("kv_transfer_config")
    if not isinstance(config, dict) or _FOLDER in (config.get("kv_connector_extra_config") or {}):
        return arguments, None
    if _STORES_FILES not in _class_names(config):
        return arguments, None
    private = {"kv_transfer_config": {"kv_connector_extra_config": {_FOLDER: str(folder)}}}
    return merge(arguments, private), folder


def _class_names(config: dict[str, Any]) -> list[str]:
    name, module = config.get("kv_connector", ""), config.get("kv_connector_module_path")
    if not module:
        return [name]
    try:
        return [base.__name__ for base in pkgutil.resolve_name(f"{module}:{name}").__mro__]
    except (ImportError, AttributeError, ValueError):  # vLLM is about to say so
        return []
