"""Values that are narrower than their keys, as in MiMo-V2."""

from pytest_kvguard.models import tiny
from pytest_kvguard.models.spec import ModelSpec

MODEL = ModelSpec.twin(
    "tiny-narrow-values",
    {
        **tiny.GQA,
        "model_type": "mimo_v2_flash",
        "architectures": ["MiMoV2FlashForCausalLM"],
        "head_dim": 192,
        "v_head_dim": 128,
        "attention_value_scale": 0.707,
        # transformers and vLLM each read their own of these pairs.
        "layer_types": ["full_attention"] * 2,
        "hybrid_layer_pattern": [0, 0],
        "mlp_layer_types": ["dense"] * 2,
        "moe_layer_freq": [0, 0],
        "layernorm_epsilon": tiny.COMMON["rms_norm_eps"],
        "partial_rotary_factor": 1.0,
        "rope_parameters": {
            "full_attention": {"rope_type": "default", "rope_theta": 10000.0, "partial_rotary_factor": 1.0}
        },
    },
    is_trusted=True,
    oldest_release="0.35",
)
