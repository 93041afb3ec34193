"""A layer of lightning attention and one of MLA, as in Ling 2.5."""

from pytest_kvguard.models import tiny
from pytest_kvguard.models.spec import ModelSpec

MODEL = ModelSpec.twin(
    "tiny-lightning",
    {
        **tiny.GQA,
        "model_type": "bailing_hybrid",
        "architectures": ["BailingMoeV2_5ForCausalLM"],
        "layer_group_size": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "head_dim": 64,
        "kv_lora_rank": 512,
        "q_lora_rank": None,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "first_k_dense_replace": 1,
        "num_experts": 4,
        "num_experts_per_tok": 4,
        "num_shared_experts": 1,
        "n_group": 1,
        "topk_group": 1,
        "moe_intermediate_size": 128,
        "use_bias": False,
        "use_qkv_bias": False,
        "linear_silu": False,
    },
    is_trusted=True,
    oldest_release="0.35",
)
