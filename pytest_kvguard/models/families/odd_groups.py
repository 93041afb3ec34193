"""Three groups of states, as in Qwen3.5. A kernel that serves them all at once pads that to four."""

from pytest_kvguard.models import tiny
from pytest_kvguard.models.spec import ModelSpec

MODEL = ModelSpec.twin(
    "tiny-odd-groups",
    {
        **tiny.GQA,
        "model_type": "nemotron_h",
        "architectures": ["NemotronHForCausalLM"],
        "head_dim": 128,
        "num_hidden_layers": 4,
        "hybrid_override_pattern": "MMM*",
        "mamba_num_heads": 2,
        "mamba_head_dim": 64,
        "ssm_state_size": 32,
        "n_groups": 1,
        "conv_kernel": 4,
        "chunk_size": 64,
    },
    is_trusted=True,
)
