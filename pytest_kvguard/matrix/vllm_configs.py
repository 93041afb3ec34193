"""vLLM's own GSM8K configs, of either harness, and its lists of them."""

from pathlib import Path
from typing import Any

from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.matrix import gsm8k_eval_config, lm_eval_config, yaml_files
from pytest_kvguard.support import files

_YAML = (".yaml", ".yml")
_LIST_SECTIONS = ("common", "cuda")  # the others are for other makers' GPUs


def is_one(path: Path) -> bool:
    if path.suffix.lower() == ".txt":  # which may as well hold TOML
        return all(name.lower().endswith(_YAML) for name in _lines(path))
    return path.suffix.lower() in _YAML


def read(path: Path) -> dict[Path, dict[str, Any]]:
    """A [[matrix]] table for the config, or for each one that the list names."""
    names = _lines(path) if path.suffix.lower() == ".txt" else _sections(yaml_files.read_mapping(path))
    if names is None:
        return {path: _table(path)}
    if not names:
        raise SetupError(f"{path} lists no config for an NVIDIA GPU. Name a config's own file instead.")
    for name in names:
        if not (path.parent / name).is_file():
            raise SetupError(f"{path} lists {name}, which does not exist.")
    return {path.parent / name: _table(path.parent / name) for name in names}


def _lines(path: Path) -> list[str]:
    lines = [line.strip() for line in files.read_text(path).splitlines()]
    return [line for line in lines if line and not line.startswith("#")]


def _sections(data: dict[Any, Any]) -> list[str] | None:
    """The files that a YAML list names, or None if this is no list."""
    if "tasks" in data or not all(isinstance(names, list | None) for names in data.values()):
        return None
    return [str(name) for section in _LIST_SECTIONS for name in data.get(section) or ()]


def _table(path: Path) -> dict[str, Any]:
    keys = {str(key).lower() for key in yaml_files.read_mapping(path)}
    if "tasks" in keys:
        return lm_eval_config.as_block(path)
    if keys & {"accuracy_threshold", "server_args", "num_questions"}:
        return gsm8k_eval_config.as_block(path)
    raise SetupError(
        f"{path} is not one of vLLM's GSM8K configs: it needs model_name, and either tasks or "
        "accuracy_threshold. See docs/accuracy.md. A config of `vllm serve` goes to --kvguard-serve."
    )
