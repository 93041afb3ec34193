"""A multimodal twin's processor: transformers' own class, around a tokenizer of nothing but ids."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from PIL import Image

from pytest_kvguard.domain.images import ImageLayout
from pytest_kvguard.models import pictures, tiny
from pytest_kvguard.models.twins import manifest, vision
from pytest_kvguard.models.twins.layers import Config


def save(family: vision.Family, tower: Config, folder: Path) -> ImageLayout:
    parts = {
        name: getattr(transformers, class_name)(**settings(tower))
        for name, (class_name, settings) in family.parts.items()
    }
    tokenizer = _tokenizer(family)
    processor = getattr(transformers, family.processor)(
        tokenizer=tokenizer, **parts, **family.settings(tower)
    )
    processor.save_pretrained(folder)
    width, height = family.size(tower)
    (expanded,) = processor(images=[Image.new("RGB", (width, height))], text=[family.prompt])["input_ids"]
    return ImageLayout(
        width=width,
        height=height,
        sent=tuple(tokenizer.encode(family.prompt)),
        expanded=tuple(map(int, expanded)),
        token=vision.token_ids(family)[family.replaced],
    )


def _tokenizer(family: vision.Family) -> Any:
    words = [f"t{token}" for token in range(tiny.VOCABULARY)]
    for key, token in vision.token_ids(family).items():
        words[token] = family.tokens[key]
    vocabulary = {word: token for token, word in enumerate(words)}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token=words[0]))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    inner.add_special_tokens(list(family.tokens.values()))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token=words[0], extra_special_tokens=family.tokenizer_names
    )


def model_inputs(model: Any, folder: str, sequence: Sequence[int]) -> dict[str, Any]:
    """For transformers, of a sequence that holds images."""
    processor, layout = _load(folder)
    images, tokens = pictures.of_prompt(layout, sequence), torch.tensor([layout.as_run(sequence)])
    text = processor.tokenizer.decode(layout.sent).replace(" ", "") * len(images)
    inputs = dict(processor(images=images, text=[text], return_tensors="pt").to(model.dtype))
    inputs.pop("attention_mask", None)
    types = {name: (tokens == layout.token).long() for name in inputs if name.endswith("token_type_ids")}
    if "mrope_section" not in model.config.get_text_config().rope_parameters:
        # vLLM then counts an image's positions as a text's, where transformers may assume some sections.
        inputs["position_ids"] = torch.arange(len(sequence))[None]
    return inputs | types | {"input_ids": tokens}


@functools.lru_cache(maxsize=4)
def _load(folder: str) -> tuple[Any, ImageLayout]:
    layout = manifest.image_layout(Path(folder))
    assert layout, "only a twin that takes images is sent any"
    return transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=False), layout
