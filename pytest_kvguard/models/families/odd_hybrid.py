"""Heads of 80 in a hybrid. Unlike a dense model of two layers, it can have a packed cache."""

from pytest_kvguard.models.families import short_conv
from pytest_kvguard.models.spec import ModelSpec

MODEL = ModelSpec.twin(
    "tiny-odd-hybrid",
    {
        **short_conv.MODEL.twin_of,
        "hidden_size": 320,
        "conv_dim": 320,
        "block_dim": 320,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 80,
    },
    is_trusted=True,
)
