"""Makes a twin's folder. It runs in the reference's process, and never runs a repository's own code."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.models import classes, salience, tiny
from pytest_kvguard.models.generated import WEIGHTS
from pytest_kvguard.models.twins import drafter, exceptions, manifest, processor, seeding, shrink, vision
from pytest_kvguard.models.twins.layers import Config

_MOST_PARAMETERS = 400_000_000


def build(real: Config, folder: Path, queries_per_kv_head: int = shrink.QUERIES_PER_KV_HEAD) -> None:
    """Raises SetupError with the reason if this config cannot be twinned."""
    is_other = any(name in exceptions.NOT_IN_TRANSFORMERS for name in real.get("architectures") or ())
    has_reference = real.get("model_type") in transformers.CONFIG_MAPPING and not is_other
    twin = shrink.shrink(real, _complete if has_reference else dict, queries_per_kv_head)
    dtype, image = shrink.dtype(real), None
    if has_reference and (family := vision.family_of(twin)):
        twin |= vision.changes(family, twin, _complete(twin))
        image = processor.save(family, _complete(twin)["vision_config"], folder)
    for part in (twin, shrink.text_part(twin)):
        part.pop("torch_dtype", None)
        part["dtype"] = dtype
        if has_reference:
            part.pop("auto_map", None)
    if has_reference:
        _save_weights(twin, folder, getattr(torch, dtype))
    (folder / "config.json").write_text(json.dumps(twin, indent=1))
    made = manifest.Manifest(
        shrunk=manifest.differences(real, twin), has_reference=has_reference, image=image
    )
    made.shrunk.pop("torch_dtype", None)
    (folder / manifest.FILE).write_text(made.model_dump_json(indent=1))


def _parse(config: Config) -> Any:
    fields = json.loads(json.dumps(config), object_hook=_untagged)  # a copy, since a class may change it
    return transformers.CONFIG_MAPPING[config["model_type"]].from_dict(fields)


def _untagged(fields: Config) -> Config | float:
    """transformers writes infinity as an object."""
    return float(fields["__float__"]) if fields.keys() == {"__float__"} else fields


def _complete(config: Config) -> Config:
    whole: Config = json.loads(_parse(config).to_json_string(use_diff=False))
    return whole


def _save_weights(twin: Config, folder: Path, dtype: torch.dtype) -> None:
    config = _parse(twin)
    with torch.device("meta"):
        size = _model(config).num_parameters()
    if size > _MOST_PARAMETERS:
        raise SetupError(f"its twin would have {size:,} parameters, and the limit is {_MOST_PARAMETERS:,}")
    torch.manual_seed(0)
    model, text = _model(config), config.get_text_config()
    is_tied = model.get_input_embeddings().weight is model.get_output_embeddings().weight
    seeding.fill(model, text.hidden_size, is_tied)
    _align_indexer(model, text)
    if vision.family_of(twin):
        _silence_placeholders(model, config)
    with torch.no_grad():
        logits = model.eval()(
            input_ids=torch.arange(3, 3 + 8)[None] % tiny.VOCABULARY, use_cache=False
        ).logits
    if not logits.isfinite().all():
        raise SetupError("its twin's logits are not finite")
    model.to(dtype).save_pretrained(folder)
    (folder / "generation_config.json").unlink(missing_ok=True)
    weights = load_file(folder / WEIGHTS)
    weights |= _unused_key_norms(weights, text) | drafter.weights(weights, shrink.text_part(twin))
    save_file(weights, folder / WEIGHTS, {"format": "pt"})


@torch.no_grad()
def _silence_placeholders(model: Any, config: Any) -> None:
    """So that none is ever the likeliest token: transformers would take it for a part of an image."""
    for key in ("image_token_id", "video_token_id", "audio_token_id"):
        if (token := getattr(config, key, None)) is not None:
            model.get_output_embeddings().weight[token] = 0


def _unused_key_norms(weights: dict[str, torch.Tensor], text: Any) -> dict[str, torch.Tensor]:
    """A layer that borrows its cache makes no keys. Checkpoints have its norm, and older releases want it."""
    if not getattr(text, "num_kv_shared_layers", 0):
        return {}
    norms = {name.replace(".q_norm.", ".k_norm."): each for name, each in weights.items()}
    return {name: each.clone() for name, each in norms.items() if name not in weights}


def _model(config: Any) -> Any:
    return classes.of(config).from_config(config, dtype=torch.float32, trust_remote_code=False)


def _align_indexer(model: Any, text: Any) -> None:
    weights = {name: weight.detach().numpy() for name, weight in model.named_parameters()}
    if "model.layers.0.self_attn.indexer.wk.weight" not in weights or salience.EMBEDDINGS not in weights:
        return
    for name, values in weights.items():
        if name.endswith("o_proj.weight"):
            values /= 4  # its attention is not flat, and so needs less gain
    salience.align_indexer(weights, text.to_dict(), np.random.RandomState(0))
