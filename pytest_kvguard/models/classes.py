"""Which of transformers' classes runs a model."""

from typing import Any

import transformers


def of(config: Any) -> Any:
    """A multimodal wrapper stays whole, so that its weights keep the names that vLLM expects."""
    is_wrapper = config.get_text_config() is not config
    if is_wrapper and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM
