"""A layer that attends within chunks, and a full one, as in Llama 4."""

from pytest_kvguard.models import tiny
from pytest_kvguard.models.spec import ModelSpec

MODEL = ModelSpec.twin(
    "tiny-chunked",
    {
        **tiny.GQA,
        "model_type": "llama4_text",
        "architectures": ["Llama4ForCausalLM"],
        "attention_chunk_size": 64,
        "no_rope_layers": [1, 0],
        "intermediate_size_mlp": 256,
        "num_local_experts": 1,
        "num_experts_per_tok": 1,
    },
    is_trusted=True,
)
