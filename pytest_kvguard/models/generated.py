"""The folders of the models that kvguard makes itself, kept in its cache."""

import functools
import hashlib
import inspect
import json
import pkgutil
import shutil
from collections.abc import Callable
from pathlib import Path

from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.domain.spec import model_label
from pytest_kvguard.models import id_tokenizer
from pytest_kvguard.models.spec import ModelSpec
from pytest_kvguard.models.twins import manifest, shrink
from pytest_kvguard.support import installation

WEIGHTS = "model.safetensors"


def tiny_folder(model: ModelSpec) -> Path:
    from safetensors.numpy import save

    config, generate = json.dumps(model.config, indent=1), pkgutil.resolve_name(model.weights)
    target = _place(model.name, config.encode() + Path(inspect.getfile(generate)).read_bytes() + _recipe())

    def write(partial: Path) -> None:
        (partial / "config.json").write_text(config)
        (partial / WEIGHTS).write_bytes(save(generate(model.config), {"format": "pt"}))

    _make(target, write, lambda: _has_weights(target) and (target / "config.json").read_text() == config)
    return target


def tokenizer_folder() -> Path:
    target = _place("tokenizer", Path(id_tokenizer.__file__).read_bytes() + _recipe())

    def is_whole() -> bool:
        return all(json.loads((target / name).read_bytes()) for name in id_tokenizer.FILES)

    _make(target, id_tokenizer.save, is_whole)
    return target


def twin_folder(model: ModelSpec) -> Path:
    made_from = [model.twin_of, model.queries_per_kv_head, installation.version("transformers")]
    return _place(model.name, json.dumps(made_from).encode() + _recipe())


def make_twin(model: ModelSpec, build: Callable[[Path], None]) -> None:
    target = twin_folder(model)

    def is_whole() -> bool:
        json.loads((target / "config.json").read_bytes())
        return not manifest.read(target).has_reference or _has_weights(target)

    _make(target, build, is_whole)


def with_config(original: Path, changes: dict[str, int]) -> Path:
    """A folder with the same weights, and those changes to the config of the model's text part."""
    config = json.loads((original / "config.json").read_bytes())
    shrink.text_part(config).update(changes)
    text = json.dumps(config, indent=1)
    target = original.with_name(f"{original.name}-{hashlib.sha256(text.encode()).hexdigest()[:6]}")
    shared = [path for path in original.iterdir() if path.name != "config.json"]

    def write(partial: Path) -> None:
        (partial / "config.json").write_text(text)
        for path in shared:
            (partial / path.name).unlink(missing_ok=True)
            (partial / path.name).symlink_to(Path("..", original.name, path.name))

    def is_whole() -> bool:
        has_files = all((target / path.name).exists() for path in shared)
        return has_files and (target / "config.json").read_text() == text

    _make(target, write, is_whole)
    return target


@functools.cache
def _recipe() -> bytes:
    """The code that makes models, so that a change to it makes them anew."""
    package = Path(__file__).parent
    makers = [package / f"{name}.py" for name in ("classes", "salience", "tiny", "weights")]
    return b"".join(path.read_bytes() for path in [*makers, *sorted(package.glob("twins/*.py"))])


def _place(model: str, recipe: bytes) -> Path:
    name = f"{model_label(model)}-{hashlib.sha256(recipe).hexdigest()[:12]}"
    return installation.cache_folder() / "models" / name


def _make(target: Path, write: Callable[[Path], None], is_whole: Callable[[], bool]) -> None:
    """Made again if the cached copy is damaged, which vLLM would otherwise be blamed for."""
    from filelock import FileLock

    if _holds(is_whole):
        return
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{target}.lock"):
            if not _holds(is_whole):  # whoever held the lock may have made it
                partial = Path(f"{target}.draft")
                partial.mkdir(exist_ok=True)
                write(partial)
                shutil.rmtree(target, ignore_errors=True)
                partial.rename(target)
    except OSError as error:
        raise SetupError(
            f"Cannot write {target}: {error.strerror}. Point KVGUARD_CACHE at a writable folder."
        ) from None


def _holds(is_whole: Callable[[], bool]) -> bool:
    from safetensors import SafetensorError

    try:
        return is_whole()
    except (OSError, SafetensorError, ValueError):
        return False


def _has_weights(folder: Path) -> bool:
    from safetensors import safe_open

    with safe_open(folder / WEIGHTS, "numpy"):  # checks the header against the length
        return True
