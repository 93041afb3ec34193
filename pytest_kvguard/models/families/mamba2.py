"""Two Mamba2 layers to each of attention, as in Nemotron-H."""

from pytest_kvguard.models import tiny
from pytest_kvguard.models.spec import ModelSpec

MODEL = ModelSpec.twin(
    "tiny-mamba2",
    {
        **tiny.GQA,
        "model_type": "nemotron_h",
        "architectures": ["NemotronHForCausalLM"],
        "head_dim": 128,
        "num_hidden_layers": 4,
        "hybrid_override_pattern": "M-M*",
        "mamba_num_heads": 2,
        "mamba_head_dim": 64,
        "ssm_state_size": 64,
        "n_groups": 1,
        "conv_kernel": 4,
        "chunk_size": 64,
    },
    is_trusted=True,
)
