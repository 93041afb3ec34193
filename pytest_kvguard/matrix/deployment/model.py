"""The model that stands for the one which a line names."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.domain.spec import TWIN, model_label
from pytest_kvguard.matrix.deployment.sheet import Sheet
from pytest_kvguard.models import families, store, twins
from pytest_kvguard.models.twins import shrink, source
from pytest_kvguard.support import files, installation


@dataclass(frozen=True)
class Served:
    named: str  # by the line
    source: str  # of the config: a hub name, a folder or a tiny model
    config: dict[str, Any]
    overridden: dict[str, Any]  # `config`, with the line's --hf-overrides
    is_twin: bool  # false if it is run as written

    @property
    def length(self) -> int | None:
        length = shrink.text_part(self.overridden).get("max_position_embeddings")
        return length if isinstance(length, int) else None


def find(named: str | None, engine: dict[str, Any], supplied: str | None, is_twin: bool) -> Served:
    """`supplied` is the value of --kvguard-model."""
    name = supplied or (is_twin and engine.get("hf_config_path")) or named
    if not name:
        raise SetupError("The line names no model. Put one first, or pass --kvguard-model.")
    if not is_twin and twins.source_of(name) is not None:
        raise SetupError(f"{name} cannot be run as written. Name the model itself.")
    name = twins.source_of(name) or name
    if name in families.TINY:
        config = families.TINY[name].twin_of or families.TINY[name].config
    else:
        config = _config(name) if is_twin else store.survey(name).config
    overrides = engine.get("hf_overrides")
    overridden = _overridden(config, overrides) if isinstance(overrides, dict) else config
    return Served(named or name, name, config, overridden, is_twin)


def _config(name: str) -> dict[str, Any]:
    try:
        return source.config(name)
    except SetupError as error:
        raise SetupError(f"{error} --kvguard-model can name a folder with the line's config.json.") from None


def set_axis(sheet: Sheet, served: Served, needs_own_code: bool) -> None:
    if sheet.get("revision") and not Path(served.source).exists():
        sheet.gap("revision", "kvguard fetches the main revision; pass that one's folder as --kvguard-model")
    sheet.ignore("revision", "a folder has only one revision")
    sheet.axes["model"] = served.source
    if not served.is_twin:
        return
    # The line gives leave to run one model's code, and none for a model that is put in its place.
    if served.source != served.named or not needs_own_code:
        sheet.ignore("trust_remote_code", "the twin is built without the repository's code")
    sheet.leave_to_kvguard("hf_config_path", "the twin's config")
    if sheet.table("hf_overrides"):  # they are of the real sizes, and the reference must see them too
        sheet.axes["model"] = TWIN + str(_folder_of(served.overridden, served.source))
        sheet.leave_to_kvguard("hf_overrides", "changes to the config that is twinned")
    elif served.source not in families.TINY:
        sheet.axes["model"] = TWIN + served.source


def _overridden(config: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """As in vLLM, a table adds to an inner config, and replaces anything else."""
    changed = dict(config)
    for key, value in overrides.items():
        is_inner = key.endswith("_config") and key != "quantization_config"
        if is_inner and isinstance(value, dict) and isinstance(config.get(key), dict):
            changed[key] = _overridden(config[key], value)
        else:
            changed[key] = value
    return changed


def _folder_of(config: dict[str, Any], name: str) -> Path:
    text = json.dumps(config, indent=1, sort_keys=True)
    label = f"{model_label(name)}-{hashlib.sha256(text.encode()).hexdigest()[:6]}"
    folder = installation.cache_folder().absolute() / "configs" / label
    files.write_atomically(folder / "config.json", text)
    return folder
