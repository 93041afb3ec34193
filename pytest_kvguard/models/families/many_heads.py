"""Sparse latent attention with all of DeepSeek-V3.2's heads. vLLM has prefills that only so many get."""

from pytest_kvguard.models.families import sparse_mla
from pytest_kvguard.models.spec import ModelSpec

MODEL = ModelSpec.tiny(
    "tiny-many-heads", {**sparse_mla.MODEL.config, "num_attention_heads": 128, "num_key_value_heads": 128}
)
