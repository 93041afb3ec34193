"""One KV head of 128, so that two ranks can share a context."""

from pytest_kvguard.models import tiny
from pytest_kvguard.models.spec import ModelSpec

MODEL = ModelSpec.twin(
    "tiny-mqa",
    {
        **tiny.GQA,
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "num_key_value_heads": 1,
        "head_dim": 128,
    },
    is_trusted=True,
)
