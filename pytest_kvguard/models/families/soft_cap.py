"""Attention whose scores are capped, as in Gemma 2."""

from pytest_kvguard.models import tiny
from pytest_kvguard.models.spec import ModelSpec

MODEL = ModelSpec.twin(
    "tiny-soft-cap",
    {
        **tiny.GQA,
        "model_type": "gemma2",
        "architectures": ["Gemma2ForCausalLM"],
        "dtype": "bfloat16",  # vLLM refuses it in fp16
        "hidden_act": "gelu_pytorch_tanh",
        "tie_word_embeddings": True,
        "sliding_window": 40,
        "query_pre_attn_scalar": 4,  # so that scores reach the cap
        "attn_logit_softcapping": 0.5,
    },
    is_trusted=True,
)
