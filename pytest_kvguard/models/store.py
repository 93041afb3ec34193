"""Where a model's files are: generated and cached, in a folder, or on the hub."""

import fnmatch
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.domain.spec import PRODUCTION, EngineSpec
from pytest_kvguard.models import drafters, families, generated
from pytest_kvguard.models.spec import ModelSpec
from pytest_kvguard.models.twins import shrink
from pytest_kvguard.support import files, hub

_SMALL_FILES = ("*.json", "*.model", "*.txt", "*.py", "*.tiktoken", "*.jinja")
# vLLM loads the first of these that a model has.
_WEIGHT_FORMATS = ("*.safetensors", "*.bin", "*.pt")
# Past the longest query that a backend takes for a decode, as a real one is, and no power of two.
_PRODUCTION_TOP_K = 384
_ONLY_TOP_K_OF_12 = 2048  # the only top-k that vLLM takes on compute capability 12
_LEAST_SPLIT_TOP_K = 512  # that vLLM can merge from context-parallel ranks
_TOKENIZER_FILES = ("tokenizer.*", "vocab.*", "tekken.json", "*.model", "*.tiktoken")


@dataclass(frozen=True)
class Survey:
    """What a model would take, found without fetching its weights."""

    config: dict[str, Any]
    weight_bytes: int = 0
    bytes_to_fetch: int = 0
    has_tokenizer: bool = False


def weights_among(names: Iterable[str]) -> list[str]:
    listed = sorted(names)
    return next((found for pattern in _WEIGHT_FORMATS if (found := fnmatch.filter(listed, pattern))), [])


def weight_bytes(model_folder: Path) -> int:
    return _loaded_bytes(_sizes(model_folder))


def _sizes(model_folder: Path) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in model_folder.iterdir() if path.is_file()}


def _loaded_bytes(sizes: dict[str, int]) -> int:
    """Mistral's models hold their weights twice: in shards, and consolidated."""
    names = weights_among(sizes)
    shards = [name for name in names if not name.startswith("consolidated")]
    return sum(sizes[name] for name in shards or names)


def survey(model: str) -> Survey:
    """Quick: at most a config file is fetched."""
    if (spec := families.describe(model)).is_generated:
        return Survey(spec.config)
    path = files.expanded(model)
    if (path / "config.json").is_file():
        if lacking := _missing_shards(path):
            raise SetupError(f"The model folder {model!r} lacks {lacking[0]}. Copy the whole model again.")
        return _survey(path, _sizes(path))
    if path.exists():
        raise SetupError(
            f"The model folder {model!r} has no config.json. Point at a Hugging Face model folder."
        )
    if not hub.is_name(model):
        raise SetupError(
            f"Unknown model {model!r}. Use {', '.join(families.TINY)}, a folder, "
            "a hub name such as owner/model, or twin: before either."
        )
    return _survey_hub(model)


def _survey_hub(model: str) -> Survey:
    with hub.model_client(model) as client:
        cached = client.try_to_load_from_cache(model, "config.json")
    if isinstance(cached, str):
        snapshot = Path(cached).parent
        held = _survey(snapshot, _sizes(snapshot))
        is_final = held.has_tokenizer or client.constants.HF_HUB_OFFLINE
        if held.weight_bytes and is_final and not _missing_shards(snapshot):
            return held
    with hub.model_client(model) as client:
        client.model_info(model, timeout=hub.ANSWER_SECONDS)
        sizes = {entry.path: getattr(entry, "size", 0) for entry in client.list_repo_tree(model)}
    return _survey(hub.download(model, ("config.json",)), sizes)


def _survey(model_folder: Path, sizes: dict[str, int]) -> Survey:
    """`sizes` are of the model's files, whether the folder holds them yet or not."""
    absent = [name for name in weights_among(sizes) if not (model_folder / name).exists()]
    return Survey(
        config=_json(model_folder / "config.json"),
        weight_bytes=_loaded_bytes(sizes),
        bytes_to_fetch=sum(sizes[name] for name in absent),
        has_tokenizer=any(fnmatch.filter(sizes, pattern) for pattern in _TOKENIZER_FILES),
    )


def _missing_shards(model_folder: Path) -> list[str]:
    """Those that the index of the format in use names."""
    present = set(weights_among(_sizes(model_folder)))
    for index in model_folder.glob("*.index.json"):
        shards = set(_json(index).get("weight_map", {}).values())
        if shards & present:
            return sorted(shard for shard in shards if not (model_folder / shard).exists())
    return []


def _json(path: Path) -> dict[str, Any]:
    return files.read_object(path, 256 * files.MEBIBYTE)


def served_model(spec: EngineSpec) -> ModelSpec:
    """Where ranks share its KV heads, a twin has more query heads."""
    model = families.describe(spec.model)
    if model.is_twin and not model.has_latent_cache and _splits_context(spec):
        return replace(model, queries_per_kv_head=shrink.QUERIES_PER_SHARED_KV_HEAD)
    return model


def _splits_context(spec: EngineSpec) -> bool:
    return spec.engine.get("decode_context_parallel_size") not in (None, 1)


def own_folder(spec: EngineSpec) -> Path:
    """That of the case's model, as it was fetched or made."""
    model = served_model(spec)
    return generated.twin_folder(model) if model.is_twin else folder(spec.model)


def served_folder(spec: EngineSpec, capability: tuple[int, int] | None = None) -> Path:
    """The model's own, unless kvguard made it with a size that the case's GPU, ranks or scale rule out.

    `capability` is that of a real GPU, which a case need not name.
    """
    own = own_folder(spec)
    if not families.describe(spec.model).is_sparse:
        return own
    is_on_12 = capability[0] == 12 if capability else spec.gpu.startswith("12.")
    if is_on_12:
        return generated.with_config(own, {"index_topk": _ONLY_TOP_K_OF_12})
    if _splits_context(spec):
        return generated.with_config(own, {"index_topk": _LEAST_SPLIT_TOP_K})
    if spec.scale == PRODUCTION:
        return generated.with_config(own, {"index_topk": _PRODUCTION_TOP_K})
    return own


def drafter_folder(spec: EngineSpec) -> Path | None:
    """That of the drafter which kvguard generates for the case, if it does."""
    if not drafters.is_generated(spec, families.describe(spec.model)):
        return None
    target = _json(own_folder(spec) / "config.json")
    return generated.tiny_folder(drafters.describe(spec.speculative_config["method"], target))


def folder(model: str) -> Path:
    """A twin's is there only once it has been built, which takes transformers."""
    spec = families.describe(model)
    if spec.is_twin:
        return generated.twin_folder(spec)
    if spec.is_generated:
        return generated.tiny_folder(spec)
    if (path := files.expanded(model)).is_dir():
        return path.resolve()
    for pattern in _WEIGHT_FORMATS:
        snapshot = hub.download(model, (*_SMALL_FILES, pattern))
        if any(snapshot.glob(pattern)):
            break
    return snapshot
