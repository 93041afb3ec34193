"""Three queries for one KV head, of 80. A kernel pads both to powers of two, and must mask the rest."""

from pytest_kvguard.models import tiny
from pytest_kvguard.models.spec import ModelSpec

MODEL = ModelSpec.twin(
    "tiny-odd-heads",
    {
        **tiny.GQA,
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "hidden_size": 240,
        "num_attention_heads": 3,
        "num_key_value_heads": 1,  # two would be given two queries each by the shrinking
        "head_dim": 80,
    },
    is_trusted=True,
)
