"""Three groups of states, as in Qwen3.5. A kernel that serves them all at once pads that to four.

A row of its convolution is no whole number of 8-byte words, so a copy from a draft's place is not aligned.
"""

from pytest_kvguard.models.families import mamba2
from pytest_kvguard.models.spec import ModelSpec

MODEL = ModelSpec.twin(
    "tiny-odd-groups",
    {**mamba2.MODEL.twin_of, "hybrid_override_pattern": "MMM*", "ssm_state_size": 31},
    is_trusted=True,
)
