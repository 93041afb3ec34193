"""Keeps from the engine every address, port and path that nothing else has decided on."""

import re
from typing import Any

from pytest_kvguard.matrix.deployment import line
from pytest_kvguard.matrix.deployment.sheet import Sheet

UNKNOWN_PLACE = "it may name a peer, a port or a store, and kvguard does not know what it does to the cache"
_NAME = re.compile(
    r"(^|_)(host(name)?|addr(ess(es)?)?|ip|port|endpoint|url|uri|socket|server|peer"
    r"|store|path|dir|file|folder)s?$"
)
_VALUE = re.compile(
    r"://|^(/|~|\.\.?/)"  # a URL or a path
    r"|\b[0-9]{1,3}(\.[0-9]{1,3}){3}\b|^\[.*:.*\]|^localhost$"  # an address
    r"|(^|,)[A-Za-z0-9.*-]+:[0-9]{2,5}([,/]|$)"  # a host with its port
)
# Parts of the model, which a folder or a hub name may supply.
_OF_THE_MODEL = (("tokenizer",), ("hf_config_path",), ("spec_model",), ("speculative_config", "model"))


def is_place(name: str, value: Any) -> bool:
    if isinstance(value, dict):
        return any(is_place(key, each) for key, each in value.items())
    if isinstance(value, list):
        return any(is_place(name, each) for each in value)
    if value is None or isinstance(value, bool):
        return False
    name = name.lower().replace("-", "_")
    is_credential = isinstance(value, str) and line.is_secret(name)
    return is_credential or bool(_NAME.search(name) or _VALUE.search(str(value)))


def take_out(sheet: Sheet) -> None:
    for keys, value in sheet.leaves():
        if keys[0] == "hf_overrides" or (keys in _OF_THE_MODEL and "://" not in str(value)):
            continue
        if is_place(keys[-1], value):
            sheet.gap(keys, UNKNOWN_PLACE)
