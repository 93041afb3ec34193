"""A short convolution and attention, as in LFM2."""

from pytest_kvguard.models import tiny
from pytest_kvguard.models.spec import ModelSpec

MODEL = ModelSpec.twin(
    "tiny-short-conv",
    {
        **tiny.GQA,
        "model_type": "lfm2",
        "architectures": ["Lfm2ForCausalLM"],
        "layer_types": ["conv", "full_attention"],
        "conv_L_cache": 3,
        "conv_dim": 256,
        "block_dim": 256,
        "tie_word_embeddings": True,
    },
    is_trusted=True,
)
