"""The workload about the windows and states that vLLM says it keeps, beyond the end of a prompt."""

import math
from typing import Any

from pytest_kvguard.domain.schedule import Sizes
from pytest_kvguard.workloads.builder import Lack, WorkloadBuilder


def retention(builder: WorkloadBuilder) -> None:
    sizes = builder.sizes
    builder.needs(sizes.prefix_caching, Lack.PREFIX_CACHING, "prefix caching")
    builder.needs(not sizes.drafts, Lack.FEATURE, "an engine with no drafter")
    _meet_at_a_junction(builder)
    if sizes.retention_interval:
        _go_on_from_each_interval(builder, math.lcm(sizes.retention_interval, _between_states(sizes)))
    if sizes.state_groups and sizes.keeps_answer_states:
        _go_on_from_answers(builder)
    builder.needs_blocks_to_keep_all(
        sum(builder.blocks_to_finish(len(each.prompt) - each.min_hit + 8) for each in builder.requests)
    )


def _between_states(sizes: Sizes) -> int:
    """A state is left only where a step ends. Some releases let a lone request pass the limit on chunks."""
    if not (block := sizes.state_block_size):
        return 1
    return block * math.lcm(*(max(tokens // block, 1) for tokens in (sizes.step_tokens, sizes.chunk_tokens)))


def _add_alone(
    builder: WorkloadBuilder, name: str, prompt: list[int], outputs: int = 1, **fields: Any
) -> None:
    builder.add(name, prompt, outputs, wave=len(builder.requests), **fields)


def _meet_at_a_junction(builder: WorkloadBuilder) -> None:
    """The second to share a prefix shows where requests part, and the third is due all of it."""
    sizes, block = builder.sizes, builder.sizes.block_size
    window_blocks = math.ceil((sizes.sliding_window or 1) / block)
    shared = builder.tokens((window_blocks + 1) * block)
    for turn in range(3):
        prompt = shared + builder.tokens(window_blocks * block + 2)
        _add_alone(builder, f"parting-{turn}", prompt, min_hit=len(shared) if turn == 2 else 0)


def _go_on_from_each_interval(builder: WorkloadBuilder, interval: int) -> None:
    long = builder.tokens(3 * interval + 2)
    _add_alone(builder, "long", long)
    for end in (2 * interval, interval):
        prompt = [*long[:end], builder.other_than(long[end]), *builder.tokens(1)]
        _add_alone(builder, f"from-{end}", prompt, min_hit=end)


def _go_on_from_answers(builder: WorkloadBuilder) -> None:
    """The state at the last boundary that an answer crossed is kept, whether it ends there or goes on."""
    block = builder.sizes.block_size
    for past in (1, 4):
        name = f"answer-{past}-past"
        _add_alone(builder, name, builder.tokens(2 * block - 2), 2 + past)
        _add_alone(builder, f"after-{name}", builder.tokens(2), follows=name, min_hit=2 * block)
