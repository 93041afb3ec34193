"""An engine that is reset, paused or put to sleep with requests in flight, as between steps of training."""

import math

from pytest_kvguard.domain.schedule import Interruption
from pytest_kvguard.workloads.builder import Lack, WorkloadBuilder
from pytest_kvguard.workloads.reuse import cacheable_prompt

NEEDS = "a shared core, one replica and no connector"
_DECODES = 2  # at most, before the interruption


def interruptions(builder: WorkloadBuilder) -> None:
    sizes = builder.sizes
    builder.needs(sizes.can_be_interrupted, Lack.INTERRUPTION, NEEDS)
    kinds: list[Interruption] = ["pause", "reset"]
    if "sleep" in sizes.features:
        kinds.append("sleep")
    for turn, kind in enumerate(kinds):
        _interrupt(builder, kind, wave=2 * turn + 1)
    idle = cacheable_prompt(builder)  # it is cached before each reset or sleep, and comes again after
    for wave in range(2, 2 * len(kinds) + 1, 2):
        builder.add(f"idle-{wave}", idle, 1, wave=wave)


def _interrupt(builder: WorkloadBuilder, kind: Interruption, wave: int) -> None:
    """One request has cached a block and decodes. Where there is room, another is in its prefill."""
    sizes, prompt = builder.sizes, cacheable_prompt(builder)
    step = math.ceil(len(prompt) / sizes.chunk_tokens) + _DECODES
    outputs = (_DECODES + 1) * (1 + sizes.drafts) + 2
    builder.needs_length(len(prompt) + outputs + 2)
    builder.add(f"{kind}-decoding", prompt, outputs, wave=wave)
    builder.interruptions[wave] = kind, step
    long = builder.tokens(sizes.chunk_tokens + 3)
    blocks = builder.blocks_to_finish(len(prompt) + outputs) + builder.blocks_to_finish(len(long) + 2)
    if len(long) + 2 <= sizes.max_model_len and blocks <= sizes.usable_blocks and not builder.is_frugal:
        builder.add(f"{kind}-prefilling", long, wave=wave, step=step - 1)
    builder.add(f"after-{kind}", builder.tokens(1), 1, follows=f"{kind}-decoding", wave=wave + 1)
