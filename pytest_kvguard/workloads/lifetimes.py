"""Workloads in which blocks change hands: by an abort, a stop, an eviction or a preemption."""

import math

from pytest_kvguard.domain.schedule import Sizes
from pytest_kvguard.workloads.builder import Lack, WorkloadBuilder
from pytest_kvguard.workloads.reuse import due_hit, spare_blocks


def aborts(builder: WorkloadBuilder) -> None:
    sizes = builder.sizes
    builder.add("survivor", builder.tokens(6), 6)
    builder.add("while-decoding", builder.tokens(9), 22, abort_after=2)
    long_prompt = builder.tokens(min(sizes.step_tokens * 3 // 2, sizes.max_model_len // 2))
    # It is aborted after one step, so it must not have to wait for the others.
    blocks = 2 * builder.blocks_to_finish(9) + builder.blocks_to_finish(len(long_prompt))
    wave = 0 if sizes.max_num_seqs >= 3 and blocks <= sizes.usable_blocks else 1
    builder.add("while-prefilling", long_prompt, 16, abort_after=0, wave=wave)
    builder.add("while-waiting", builder.tokens(4), 16, abort_after=0, wave=wave)  # the step is full
    builder.add("successor", long_prompt, wave=wave + 1)
    builder.events += ["abort"]


def stops(builder: WorkloadBuilder) -> None:
    """Each ends unforeseen at a block's edge: with its next step in flight, or inside its accepted drafts."""
    sizes = builder.sizes
    same = [sizes.drafted_token] if sizes.drafted_token is not None else builder.tokens(1)
    run = same * (sizes.prompt_lookup + sizes.drafts)  # for an ngram drafter to find
    for name, outputs in {"at-once": 1, "later": 3}.items():
        start = builder.tokens(max(sizes.block_size - outputs - len(run), 1))
        builder.add(name, start + run, outputs + sizes.drafts + 2, allowed_token_ids=same, stop_after=outputs)
        builder.add(f"after-{name}", builder.tokens(2), 1, follows=name, wave=1)
    builder.add("newcomer", builder.tokens(5), 3, step=2)  # it takes a row or a block that has just been left


def eviction(builder: WorkloadBuilder) -> None:
    """The pool holds one request. A filler takes every block of it, so the order of eviction is no matter."""
    sizes, block = builder.sizes, builder.sizes.block_size
    builder.needs(sizes.prefix_caching, Lack.PREFIX_CACHING, "prefix caching")
    least = (1 + spare_blocks(sizes)) * block + 2
    # Small blocks make it cheap to have one more, and to evict a part of the prompt first.
    has_room = builder.blocks_to_finish(least + block + 2) <= sizes.usable_blocks
    has_room = has_room and least + 2 * block <= sizes.max_model_len
    evicts_part = block <= 16 and has_room and not builder.is_frugal
    prompt = builder.tokens(least + block if evicts_part else least)
    builder.add("evicted", prompt)
    pool = builder.blocks_to_finish(len(prompt) + 2)
    builder.limit_pool(pool)
    builder.add("still-cached", prompt, 1, wave=1, min_hit=due_hit(sizes, prompt, prompt))
    if evicts_part:
        builder.add("small-filler", builder.tokens(block + 1), 1, wave=2)
        builder.add("partly-evicted", prompt, 1, wave=3)
    length = len(prompt)
    while sizes.blocks_for(length) < pool:
        length += 1
    builder.needs(sizes.blocks_for(length + sizes.drafts + 1) == pool, Lack.ROOM, "fewer drafts than a block")
    builder.add("filler", builder.tokens(length), 1, wave=4)
    if sizes.sliding_window and length >= block + sizes.sliding_window:  # it reused blocks of its own
        builder.add("second-filler", builder.tokens(length), 1, wave=5)
    builder.add("again", prompt, wave=6)
    builder.events += ["eviction"]


def preemption(builder: WorkloadBuilder) -> None:
    """The pool holds just two prompts, each of which ends a few tokens short of a new block."""
    sizes, block = builder.sizes, builder.sizes.block_size
    builder.needs_two_requests()
    rival, slack = rival_and_slack(sizes)
    victim = rival
    if not builder.is_frugal and _has_room_for_longer_victim(builder, rival, slack):
        victim += block
    builder.add("rival", builder.tokens(rival), rival_outputs(builder, victim, slack))
    builder.add("victim", builder.tokens(victim), slack + 3)
    pool = sizes.blocks_for(rival + slack) + sizes.blocks_for(victim + slack)
    builder.limit_pool(pool)
    longest = max(len(request.prompt) + request.max_tokens for request in builder.requests)
    builder.needs(builder.blocks_to_finish(longest + 3) <= pool, Lack.ROOM, "larger chunks, or fewer drafts")
    # A victim's blocks may be cached wrongly without harming the victim itself.
    builder.add("after-victim", builder.tokens(1), wave=1, follows="victim")
    builder.events += ["preemption"]


def priorities(builder: WorkloadBuilder) -> None:
    """The victim comes first, so it already has its part of the step in which it is preempted."""
    sizes = builder.sizes
    builder.needs(sizes.priorities, Lack.FEATURE, "scheduling_policy = priority")
    builder.needs_two_requests()
    length, slack = rival_and_slack(sizes)
    builder.limit_pool(2 * sizes.blocks_for(length + slack))
    builder.needs(length > 3, Lack.ROOM, "fewer drafts than a block")
    builder.add("victim", builder.tokens(length - 3), slack + 6, priority=1)
    builder.add("rival", builder.tokens(length), slack + 3, step=1)
    builder.add("after-victim", builder.tokens(1), wave=1, follows="victim")
    builder.events += ["preemption"]


def rival_and_slack(sizes: Sizes) -> tuple[int, int]:
    """A prompt's length, and the room left in its last block. Two are let in before either needs another."""
    slack = 3 + 2 * sizes.drafts
    return (slack // sizes.block_size + 1) * sizes.block_size - slack, slack


def rival_outputs(builder: WorkloadBuilder, victim: int, slack: int) -> int:
    """The rival crosses into a new block, and decodes on until the victim has taken all of its own."""
    sizes = builder.sizes
    if sizes.blocks_for(victim) == sizes.groups:  # it takes them all as it is let in
        return slack + 3
    chunk = min(sizes.chunk_tokens, sizes.step_tokens - 1 - sizes.drafts)
    return slack + 3 + math.ceil(victim / chunk) * (1 + sizes.drafts)


def _has_room_for_longer_victim(builder: WorkloadBuilder, rival: int, slack: int) -> bool:
    """With a block more, the victim has a full one to find in the prefix cache when it resumes."""
    sizes = builder.sizes
    victim = rival + sizes.block_size
    longest = max(rival + rival_outputs(builder, victim, slack), victim + slack + 3)
    pool = sizes.blocks_for(rival + slack) + sizes.blocks_for(victim + slack)
    frees_blocks = sizes.sliding_window is not None and sizes.sliding_window < victim + slack
    return (
        not frees_blocks
        and longest <= sizes.max_model_len
        and builder.blocks_to_finish(longest + 3) <= pool <= sizes.usable_blocks
    )
