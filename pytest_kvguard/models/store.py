"""Where a model's files are: generated and cached, in a folder, or on the hub."""

import functools
import hashlib
import json
from pathlib import Path

from pytest_kvguard import installation
from pytest_kvguard.errors import SetupError
from pytest_kvguard.models import tiny

_HUB_FILES = ["*.json", "*.safetensors", "*.model", "*.txt", "*.py", "*.tiktoken", "*.jinja"]


def require_exists(model: str) -> None:
    """Quick: at most a config file is fetched."""
    if model in tiny.CONFIGS or Path(model, "config.json").is_file():
        return
    if Path(model).exists():
        raise SetupError(
            f"The model folder {model!r} has no config.json. Point at a Hugging Face model folder."
        )
    if model.count("/") != 1 or model.startswith((".", "/")):
        raise SetupError(
            f"Unknown model {model!r}. Use {', '.join(tiny.CONFIGS)}, a folder, "
            "or a hub name such as owner/model."
        )
    _download(model, ("config.json",))


def folder(model: str) -> Path:
    if model in tiny.CONFIGS:
        return _generated(model)
    return Path(model).resolve() if Path(model).is_dir() else _download(model, tuple(_HUB_FILES))


@functools.cache
def _download(model: str, patterns: tuple[str, ...]) -> Path:
    import huggingface_hub
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    try:
        return Path(
            str(
                huggingface_hub.snapshot_download(model, allow_patterns=list(patterns), ignore_patterns="*/*")
            )
        )
    except Exception as error:  # the hub's errors come from several libraries
        cause = str(error).strip().partition("\n")[0]
        raise SetupError(
            f"Cannot get the model {model!r} from the hub ({cause}). Check its name, or give a local folder."
        ) from None


@functools.cache
def _generated(model: str) -> Path:
    from filelock import FileLock
    from safetensors.numpy import save_file

    from pytest_kvguard.models import weights

    config = json.dumps(tiny.CONFIGS[model], indent=1)
    recipe = hashlib.sha256(config.encode() + Path(weights.__file__).read_bytes()).hexdigest()[:12]
    target = installation.cache_folder() / "models" / f"{model}-{recipe}"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.with_suffix(".lock")):
            if not target.exists():
                draft = target.with_suffix(".draft")
                draft.mkdir(exist_ok=True)
                (draft / "config.json").write_text(config)
                save_file(
                    weights.generate(tiny.CONFIGS[model]), draft / "model.safetensors", {"format": "pt"}
                )
                draft.rename(target)
    except OSError as error:
        raise SetupError(
            f"Cannot write {target}: {error.strerror}. Point KVGUARD_CACHE at a writable folder."
        ) from None
    return target
