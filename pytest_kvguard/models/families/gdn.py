"""Two gated delta-rule layers to each of attention, and an MTP layer, as in Qwen3.5."""

from pytest_kvguard.models import tiny
from pytest_kvguard.models.spec import ModelSpec

MODEL = ModelSpec.twin(
    "tiny-gdn",
    {
        **tiny.GQA,
        "model_type": "qwen3_5_text",
        "architectures": ["Qwen3_5ForCausalLM"],
        "dtype": "bfloat16",  # as it is served; vLLM takes other kernels in fp16
        "head_dim": 256,
        "num_attention_heads": 8,
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "linear_attention", "full_attention"],
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "mtp_num_hidden_layers": 1,
    },
    is_trusted=True,
    oldest_release="0.29",
)
