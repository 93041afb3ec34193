"""Workloads in which a prefiller computes the prompts, and the decoder loads them from it."""

from typing import Any

from pytest_kvguard.workloads.builder import Lack, WorkloadBuilder
from pytest_kvguard.workloads.lifetimes import rival_and_slack, rival_outputs
from pytest_kvguard.workloads.reuse import spare_blocks
from pytest_kvguard.workloads.transfers import load_reserve

_OUTPUTS = 3


def _needs_prefiller(builder: WorkloadBuilder) -> None:
    builder.needs("hand-over" in builder.sizes.features, Lack.FEATURE, "a prefiller")


def _long_prompt(builder: WorkloadBuilder) -> list[int]:
    """With several blocks, two can be swapped, and some can fail to load while others do not."""
    sizes = builder.sizes
    blocks = 3 + spare_blocks(sizes)
    while blocks > 1 and blocks * sizes.block_size + 3 * _OUTPUTS > sizes.max_model_len:
        blocks -= 1
    return builder.tokens(blocks * sizes.block_size + 3)


def _whole_blocks(builder: WorkloadBuilder, length: int) -> int:
    """The tokens that any connector hands over. The decoder computes the last, and a drafter's, itself."""
    block = builder.sizes.block_size
    return max(length - 1 - builder.sizes.drafts, 0) // block * block


def _hand_over(
    builder: WorkloadBuilder, name: str, prompt: list[int], outputs: int = _OUTPUTS, **fields: Any
) -> None:
    """Of a prompt that the decoder has not seen."""
    due = _whole_blocks(builder, len(prompt))
    builder.add(name, prompt, outputs, handed_over=True, min_load=due, **fields)


def _lengths(builder: WorkloadBuilder) -> list[int]:
    """Around block edges, past a window, and past a step, so that the prefiller works in chunks."""
    sizes, block = builder.sizes, builder.sizes.block_size
    longest = sizes.max_model_len - _OUTPUTS
    builder.needs_length(block + 1 + _OUTPUTS)
    lengths = {2, block - 1, block, block + 1}
    if not builder.is_frugal:
        lengths |= {2 * block, 2 * block + 1, 2 * block + block // 2, sizes.chunk_tokens + block + 1}
        if sizes.sliding_window:
            lengths |= {sizes.sliding_window + block, sizes.sliding_window + 2 * block + 1}
    return sorted(length for length in lengths if 1 < length <= longest)


def hand_over(builder: WorkloadBuilder) -> None:
    _needs_prefiller(builder)
    sizes, wave, held = builder.sizes, 0, 0
    for length in _lengths(builder):
        # The prefiller holds all the prompts of a wave at once.
        blocks = builder.blocks_to_finish(length + _OUTPUTS)
        if held and held + blocks > sizes.usable_blocks // 2:
            wave, held = wave + 1, 0
        held += blocks
        _hand_over(builder, f"length-{length}", builder.tokens(length), wave=wave)

    prompt = _long_prompt(builder)
    _hand_over(builder, "several-blocks", prompt, wave=wave + 1)
    builder.add("again", prompt, _OUTPUTS, wave=wave + 2, handed_over=True)
    builder.add("next-turn", builder.tokens(1), 1, wave=wave + 3, follows="several-blocks")
    _hand_over(builder, "salted", prompt, wave=wave + 4, salt="other")
    if sizes.prefix_caching:
        _partial_hit(builder, wave + 5)
    builder.events += ["hand-over"]


def _partial_hit(builder: WorkloadBuilder, wave: int) -> None:
    """The decoder has the first block, and loads only the rest."""
    sizes, block = builder.sizes, builder.sizes.block_size
    prompt = _long_prompt(builder)
    shared = min((1 + spare_blocks(sizes)) * block, len(prompt) - 3)
    builder.add("local", [*prompt[:shared], builder.other_than(prompt[shared])], 1, wave=wave)
    builder.add(
        "rest-loaded",
        prompt,
        _OUTPUTS,
        wave=wave + 1,
        handed_over=True,
        min_hit=max(shared - spare_blocks(sizes) * block, 0),
        min_load=max(_whole_blocks(builder, len(prompt)) - shared, 0),
    )


def _in_tight_pool(builder: WorkloadBuilder) -> list[int]:
    """A prompt that takes all the decoder's blocks. The prefiller then reuses its free ones too."""
    _needs_prefiller(builder)
    prompt = _long_prompt(builder)
    builder.limit_pool(builder.blocks_to_finish(len(prompt) + _OUTPUTS) + load_reserve(builder.sizes))
    _hand_over(builder, "first", builder.tokens(len(prompt)))  # the engines have then shaken hands
    return prompt


def failed_hand_over(builder: WorkloadBuilder) -> None:
    """By the engine's policy the request fails, or is computed after all. No junk may stay in the cache."""
    prompt = _in_tight_pool(builder)
    builder.add("failing", prompt, _OUTPUTS, wave=1, handed_over=True, fails_to_load=True)
    builder.add("local", prompt, wave=2)
    builder.add("once-more", prompt, wave=3, handed_over=True)
    builder.events += ["hand-over", "failed-load"]


def abort_in_hand_over(builder: WorkloadBuilder) -> None:
    """One request is aborted as it loads, and one before. Another waits for the blocks being written to."""
    prompt = _in_tight_pool(builder)
    builder.needs_blocks(builder.sizes.blocks_for(len(prompt)) + builder.sizes.blocks_for(2))
    builder.add("aborted", prompt, _OUTPUTS, wave=1, handed_over=True, abort_after=0)
    builder.add("never-loaded", builder.tokens(2), _OUTPUTS, wave=1, handed_over=True, abort_after=0)
    builder.add("taker", builder.tokens(len(prompt)), _OUTPUTS, wave=1, step=1)
    builder.add("afterwards", prompt, wave=2, handed_over=True)
    builder.events += ["hand-over", "abort-while-loading"]


def preempt_after_hand_over(builder: WorkloadBuilder) -> None:
    """By then the prefiller has let the victim's blocks go, so the decoder must compute them itself."""
    _needs_prefiller(builder)
    builder.needs_two_requests()
    sizes, block = builder.sizes, builder.sizes.block_size
    rival, slack = rival_and_slack(sizes)
    victim = rival + (1 + spare_blocks(sizes)) * block
    more = block if load_reserve(sizes) else 0  # outputs, with which both outgrow the reserve too
    outputs = rival_outputs(builder, victim, slack) + more
    pool = sizes.blocks_for(rival + slack) + sizes.blocks_for(victim + slack) + load_reserve(sizes)
    builder.limit_pool(pool)
    longest = max(rival + outputs, victim + slack + more + 6)
    builder.needs(builder.blocks_to_finish(longest) <= pool, Lack.ROOM, "larger chunks, or fewer drafts")
    _hand_over(builder, "rival", builder.tokens(rival), outputs)
    _hand_over(builder, "victim", builder.tokens(victim), slack + more + 3)
    builder.add("after-victim", builder.tokens(1), follows="victim", wave=1)
    builder.events += ["hand-over", "preemption"]
