"""Sliding and full layers whose heads have sinks, with experts, as in gpt-oss."""

from pytest_kvguard.models import tiny
from pytest_kvguard.models.spec import ModelSpec

MODEL = ModelSpec.twin(
    "tiny-sinks",
    {
        **tiny.GQA,
        "model_type": "gpt_oss",
        "architectures": ["GptOssForCausalLM"],
        "dtype": "bfloat16",
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 40,
        "num_local_experts": 4,
        "num_experts_per_tok": 4,
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 2.0,
            "original_max_position_embeddings": tiny.LENGTH // 2,
            "beta_fast": 32.0,
            "beta_slow": 1.0,
        },
    },
    is_trusted=True,
    oldest_release="0.26",
)
