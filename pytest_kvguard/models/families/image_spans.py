"""Images whose tokens all see each other, as in Gemma 4."""

import dataclasses

from pytest_kvguard.models import tiny
from pytest_kvguard.models.spec import ModelSpec

_CONFIG = {
    "model_type": "gemma4",
    "architectures": ["Gemma4ForConditionalGeneration"],
    "dtype": "bfloat16",
    "tie_word_embeddings": True,
    "audio_config": None,
    "vision_config": {"model_type": "gemma4_vision"},
    "text_config": {
        **tiny.GQA,
        "model_type": "gemma4_text",
        "dtype": "bfloat16",
        "tie_word_embeddings": True,
        "head_dim": 256,
        "global_head_dim": 512,
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 40,
        "hidden_size_per_layer_input": 0,
        "use_bidirectional_attention": "vision",
    },
}
MODEL = dataclasses.replace(
    ModelSpec.twin("tiny-image-spans", _CONFIG, is_trusted=True, oldest_release="0.35"), sends_images=True
)
