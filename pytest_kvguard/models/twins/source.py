"""The config that a twin is made from. Nothing else of the model is fetched, unless its code is trusted."""

import functools
import shutil
from pathlib import Path
from typing import Any

from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.support import files, hub

_CONFIG_LIMIT = 16 * files.MEBIBYTE
_QUANTISER_CONFIG = "hf_quant_config.json"  # where ModelOpt says what it did


@functools.cache
def config(source: str) -> dict[str, Any]:
    folder = _folder(source, ("config.json", _QUANTISER_CONFIG))
    if not (folder / "config.json").is_file():
        raise SetupError(f"{source!r} has no config.json, which is all that its twin needs.")
    found = files.read_object(folder / "config.json", _CONFIG_LIMIT)
    if not found:
        raise SetupError(f"The config.json of {source!r} is empty. Fetch or copy it again.")
    if (folder / _QUANTISER_CONFIG).is_file():
        found.setdefault("quantization_config", files.read_object(folder / _QUANTISER_CONFIG, _CONFIG_LIMIT))
    return found


def copy_code(source: str, twin: Path) -> None:
    """For a config class that only the repository has. Call it only if the user trusts that code."""
    for path in _folder(source, ("*.py",)).glob("*.py"):
        shutil.copyfile(path, twin / path.name)


def _folder(source: str, patterns: tuple[str, ...]) -> Path:
    path = files.expanded(source)
    if path.name == "config.json" and path.is_file():
        return path.parent
    if path.is_dir():
        return path
    if not hub.is_name(source):
        raise SetupError(
            f"There is no model {source!r} to twin. After twin:, give a hub name such as owner/model, "
            "or a folder that holds a config.json."
        )
    return hub.download(source, patterns)
