"""Images, with positions in three dimensions and features for more than one layer, as in Qwen3-VL."""

import dataclasses

from pytest_kvguard.models import tiny
from pytest_kvguard.models.spec import ModelSpec

_CONFIG = {
    "model_type": "qwen3_vl",
    "architectures": ["Qwen3VLForConditionalGeneration"],
    "tie_word_embeddings": False,
    "text_config": {
        **tiny.GQA,
        "model_type": "qwen3_vl_text",
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10000.0,
            "mrope_interleaved": True,
            "mrope_section": [12, 10, 10],
        },
    },
    "vision_config": {"patch_size": 4, "num_position_embeddings": 64, "deepstack_visual_indexes": [0]},
}
MODEL = dataclasses.replace(ModelSpec.twin("tiny-vision", _CONFIG, is_trusted=True), sends_images=True)
