"""Workloads in which a connector stores blocks, and loads them once the pool has lost them."""

import dataclasses

from pytest_kvguard.domain.schedule import Sizes
from pytest_kvguard.workloads.builder import Lack, MisfitError, WorkloadBuilder
from pytest_kvguard.workloads.lifetimes import rival_and_slack, rival_outputs
from pytest_kvguard.workloads.reuse import due_hit, spare_blocks

_BYSTANDER_OUTPUTS = 8


def load_reserve(sizes: Sizes) -> int:
    """The blocks that vLLM wants free, for a step of drafts, before it starts a load between steps."""
    without_states = dataclasses.replace(sizes, state_groups=0)
    return without_states.blocks_for(1 + sizes.drafts) if sizes.drafts else 0


def _stored_prompt(builder: WorkloadBuilder, more_blocks: int = 0) -> tuple[list[int], int]:
    """The first two waves compute it, and then overwrite the whole pool. Also gives the load that is due."""
    sizes, block, outputs = builder.sizes, builder.sizes.block_size, 3
    builder.needs(sizes.has_connector, Lack.FEATURE, "a connector")
    spare = spare_blocks(sizes)
    # With several blocks, two can be swapped, and some can fail to load while others do not.
    blocks = 3 if (4 + spare) * block <= sizes.max_model_len and block <= 64 else 1
    prompt = builder.tokens((blocks + spare) * block + min(3, block))
    builder.needs_length(len(prompt) + outputs + 2)
    builder.limit_pool(
        builder.blocks_to_finish(len(prompt) + outputs + 2) + load_reserve(sizes) + more_blocks
    )
    builder.add("stored", prompt, outputs)
    _overwrite_pool(builder, len(prompt), wave=1)
    return prompt, blocks * block


def _overwrite_pool(builder: WorkloadBuilder, length: int, wave: int) -> None:
    """A window gives blocks back as it goes, so that one request may not pass through them all."""
    sizes, pool = builder.sizes, builder.pool_blocks or 0
    while sizes.blocks_for(length) < pool:
        length += 1
    builder.needs(builder.blocks_to_finish(length + 1) <= pool, Lack.ROOM, "fewer drafts than a block")
    for turn in range(2 if sizes.sliding_window or sizes.state_groups else 1):
        builder.add(f"filler-{wave + turn}", builder.tokens(length), 1, wave=wave + turn)


def store_and_load(builder: WorkloadBuilder) -> None:
    sizes = builder.sizes
    prompt, due = _stored_prompt(builder)
    builder.add("loaded", prompt, 3, wave=3, min_load=due)
    builder.add("after-loaded", builder.tokens(1), 1, follows="loaded", wave=4)
    if due > sizes.block_size and sizes.prefix_caching:
        # The pool has the first block again, and the store has the rest.
        _overwrite_pool(builder, len(prompt), wave=5)
        start = prompt[: (1 + spare_blocks(sizes)) * sizes.block_size] + builder.tokens(2)
        builder.add("first-block", start, 1, wave=7)
        builder.add(
            "rest-loaded", prompt, wave=8, min_hit=due_hit(sizes, prompt, start), min_load=sizes.block_size
        )
    _overwrite_pool(builder, len(prompt), wave=9)
    builder.add("salted", prompt, 1, salt="other", wave=11)
    builder.reset_before.append(12)
    builder.add("after-reset", prompt, 1, wave=12)
    if 0 < sizes.match_unit < sizes.block_size and sizes.prefix_caching:
        # The pool has a part of the first block, which the load must not write into.
        _overwrite_pool(builder, len(prompt), wave=13)
        builder.add("first-part", prompt[: sizes.match_unit] + builder.tokens(1), 1, wave=15)
        builder.add("loaded-over-a-part", prompt, wave=16, min_load=due)
    builder.events += ["load"]


def competing_loads(builder: WorkloadBuilder) -> None:
    """The pool holds what both load, and then no more. To start both would stall them."""
    sizes, block = builder.sizes, builder.sizes.block_size
    builder.needs(sizes.has_connector, Lack.FEATURE, "a connector")
    builder.needs_two_requests()
    stems = [builder.tokens((2 + spare_blocks(sizes)) * block + 1) for _ in range(2)]
    length = len(stems[0]) + block
    builder.limit_pool(builder.blocks_to_finish(length + 2) + load_reserve(sizes))
    for wave, stem in enumerate(stems):
        builder.add(f"stored-{wave}", stem, 1, wave=wave)
    _overwrite_pool(builder, length, wave=2)
    for index, stem in enumerate(stems):
        builder.add(f"loading-{index}", stem + builder.tokens(block), wave=4, min_load=2 * block)
    builder.events += ["load"]


def failed_load(builder: WorkloadBuilder) -> None:
    """By the engine's policy the request fails, or is computed after all. No junk may stay in the cache."""
    step = 0
    if _has_room_for_bystander(builder):
        prompt, due = _stored_prompt(builder, builder.blocks_to_finish(2 + _BYSTANDER_OUTPUTS))
        builder.add("bystander", builder.tokens(2), _BYSTANDER_OUTPUTS, wave=3)
        step = 1
    else:
        prompt, due = _stored_prompt(builder)
    builder.add("failing", prompt, 3, wave=3, step=step, fails_to_load=True)
    builder.add("afterwards", prompt, wave=4)
    builder.add("once-more", prompt, wave=5)
    if due > builder.sizes.block_size and not builder.is_frugal:
        _fail_from_the_start(builder, len(prompt), due, wave=6)
    builder.events += ["failed-load"]


def _fail_from_the_start(builder: WorkloadBuilder, length: int, due: int, wave: int) -> None:
    """A load of several blocks keeps its first. This one has only that, and the prompt goes on past it."""
    prompt = builder.tokens(length - due + builder.sizes.block_size)
    builder.add("short-stored", prompt, 1, wave=wave)
    _overwrite_pool(builder, length, wave + 1)
    builder.add("short-failing", prompt, 3, wave=wave + 3, fails_to_load=True)
    builder.add("after-short", prompt, wave=wave + 4)
    builder.events += ["each-load-fails"]


def _has_room_for_bystander(builder: WorkloadBuilder) -> bool:
    """It decodes while the load fails. Its blocks are in the pool that a filler must overwrite."""
    if builder.is_frugal or builder.sizes.state_groups:  # a filler takes only a few blocks of states
        return False
    trial = WorkloadBuilder(builder.name, builder.sizes, seed=0)
    try:
        trial.needs_two_requests()
        _stored_prompt(trial, trial.blocks_to_finish(2 + _BYSTANDER_OUTPUTS))
    except MisfitError:
        return False
    return True


def abort_while_loading(builder: WorkloadBuilder) -> None:
    """Another request waits for just the blocks that the load is still writing to."""
    prompt, _ = _stored_prompt(builder)
    builder.add("aborted", prompt, 3, wave=3, abort_after=0)
    builder.add("taker", builder.tokens(len(prompt)), 3, wave=3, step=1)
    builder.add("afterwards", prompt, wave=4)
    builder.events += ["abort-while-loading"]


def preempt_while_storing(builder: WorkloadBuilder) -> None:
    """The victim is preempted as soon as it has run, and its rival writes over the blocks being stored."""
    sizes, block = builder.sizes, builder.sizes.block_size
    builder.needs(sizes.has_connector, Lack.FEATURE, "a connector")
    builder.needs_two_requests()
    rival, slack = rival_and_slack(sizes)
    victim = rival + (1 + spare_blocks(sizes)) * block
    outputs = rival_outputs(builder, victim, slack)
    pool = sizes.blocks_for(rival + slack) + sizes.blocks_for(victim + slack)
    builder.limit_pool(pool)
    longest = max(rival + outputs, victim + slack + 6)
    builder.needs(builder.blocks_to_finish(longest) <= pool, Lack.ROOM, "larger chunks, or fewer drafts")
    builder.add("rival", builder.tokens(rival), outputs)
    prompt = builder.tokens(victim)
    builder.add("victim", prompt, slack + 3)
    _overwrite_pool(builder, victim, wave=1)
    builder.add("victim-again", prompt, 1, wave=3)
    if not 0 < sizes.match_unit < block:  # its hit would take a copy in each group, and the pool has no room
        builder.add("after-victim", builder.tokens(1), follows="victim", wave=4)
    builder.events += ["preemption", "load"]
