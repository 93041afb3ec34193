"""Layers that read an earlier layer's cache, and two head sizes, so two block sizes, as in Gemma 4."""

from pytest_kvguard.models import tiny
from pytest_kvguard.models.spec import ModelSpec

MODEL = ModelSpec.twin(
    "tiny-kv-sharing",
    {
        **tiny.GQA,
        "model_type": "gemma4_text",
        "architectures": ["Gemma4ForCausalLM"],
        "tie_word_embeddings": True,
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": 40,
        "global_head_dim": 128,
        "hidden_size_per_layer_input": 0,
    },
    is_trusted=True,
    oldest_release="0.29",
)
