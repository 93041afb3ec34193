"""Three groups of states, as in Qwen3.5. A kernel that serves them all at once pads that to four."""

from pytest_kvguard.models.families import mamba2
from pytest_kvguard.models.spec import ModelSpec

MODEL = ModelSpec.twin(
    "tiny-odd-groups",
    {**mamba2.MODEL.twin_of, "hybrid_override_pattern": "MMM*", "ssm_state_size": 32},
    is_trusted=True,
)
