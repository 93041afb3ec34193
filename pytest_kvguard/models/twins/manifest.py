"""What a twin's folder says of how it was made."""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from pytest_kvguard.domain.images import ImageLayout
from pytest_kvguard.models.twins.layers import Config

FILE = "twin.json"
_LONGEST_VALUE = 40


class Manifest(BaseModel):
    shrunk: dict[str, str]  # each key that changed, with its old value and its new one
    has_reference: bool  # false if transformers has no such model, so that the engine seeds its own weights
    image: ImageLayout | None = None  # if it can be sent images


def read(folder: Path) -> Manifest:
    return Manifest.model_validate_json((folder / FILE).read_bytes())


def image_layout(folder: Path) -> ImageLayout | None:
    """Of any model's folder."""
    return read(folder).image if (folder / FILE).exists() else None


def differences(real: Config, twin: Config, prefix: str = "") -> dict[str, str]:
    found: dict[str, str] = {}
    for key, old in real.items():
        if key not in twin:
            found[prefix + key] = "dropped"
        elif isinstance(old, dict) and isinstance(twin[key], dict):
            found |= differences(old, twin[key], f"{prefix}{key}.")
        elif old != twin[key]:
            found[prefix + key] = f"{_brief(old)} to {_brief(twin[key])}"
    return found


def _brief(value: Any) -> str:
    text = json.dumps(value)
    return f"{len(value)} entries" if len(text) > _LONGEST_VALUE and isinstance(value, list | str) else text
