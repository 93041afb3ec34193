"""Workloads of images, which all have the same token ids. Some hits are due, and some forbidden."""

import math

from pytest_kvguard.domain.images import ImageLayout
from pytest_kvguard.workloads.builder import Lack, MisfitError, WorkloadBuilder
from pytest_kvguard.workloads.reuse import due_hit, spare_blocks


def images(builder: WorkloadBuilder) -> None:
    sizes, layout = builder.sizes, _layout(builder)
    first, second, third = map(layout.tokens, builder.random.sample(range(1000), 3))

    head = builder.tokens(3)
    ending = _ending(builder, len(head) + len(first))
    prompt = head + first + ending
    builder.add("first", prompt, 4)
    builder.add("again", prompt, 4, wave=1, min_hit=due_hit(sizes, prompt, prompt))
    builder.add("other-image", head + second + ending, wave=2)
    builder.add("next-turn", builder.tokens(2), follows="first", wave=3)

    # Just one position of a block is the image's.
    to_edge = builder.tokens((-layout.lead - 1) % sizes.block_size or sizes.block_size)
    ending = _ending(builder, len(to_edge) + len(first))
    prompt, short = to_edge + first + ending, to_edge + first + builder.tokens(1)
    builder.add("at-edge", prompt, wave=4)
    builder.add("hit-inside-image", short, wave=5, min_hit=due_hit(sizes, short, prompt))
    builder.add("other-at-edge", to_edge + second + ending, wave=6)

    # One image ends in the block where the next begins.
    ending = _ending(builder, len(head) + 2 * len(first))
    builder.add("two", head + third + first + ending, wave=7)
    builder.add("other-second", head + third + second + ending, wave=8)

    builder.add("beside", builder.tokens(5), 5, wave=9)
    step = sizes.chunk_tokens // sizes.chunk_alignment * sizes.chunk_alignment
    before_step_ends = step - len(first) // 2
    if sizes.chunked_prefill and 0 < before_step_ends <= sizes.max_model_len - len(first) - 6:
        builder.add("across-steps", builder.tokens(before_step_ends) + third + head, 3, wave=9, step=1)
    if sizes.can_score_prompts:  # which alone shows what a last layer attends to inside an image
        builder.add("scored", head + second + head, 1, wave=10, prompt_logprobs=True)
    builder.events += ["image"]


def crowded_images(builder: WorkloadBuilder) -> None:
    """Images that share a step, a prompt or a small encoder cache, or that meet the end of a step."""
    sizes, layout = builder.sizes, _layout(builder)
    fresh = map(layout.tokens, builder.random.sample(range(1000), 9))
    head, step = builder.tokens(3), sizes.chunk_tokens // sizes.chunk_alignment * sizes.chunk_alignment
    builder.needs_two_requests()

    twice, scored = next(fresh), sizes.can_score_prompts
    builder.add("beside", builder.tokens(5), 5)
    builder.add("one", builder.tokens(7) + next(fresh) + head, step=1, prompt_logprobs=scored)
    builder.add("same-twice", builder.tokens(2) + twice + head + twice + head, step=1, prompt_logprobs=scored)
    builder.add("two-new", builder.tokens(4) + next(fresh) + next(fresh) + head, wave=1)
    builder.reset_before.append(2)
    builder.add("after-reset", builder.tokens(5) + twice + head, wave=2, prompt_logprobs=scored)

    size = len(twice)
    if sizes.chunked_prefill and step > size:
        starts = {"to-the-step": step - size, "past-the-step": step - size + 1, "in-next-step": step + 1}
        for wave, (name, start) in enumerate(starts.items(), start=3):
            builder.add(name, builder.tokens(start) + next(fresh) + head, wave=wave)
        aborted = builder.tokens(step - size // 2) + next(fresh) + head
        builder.add("aborted-inside", aborted, abort_after=0, wave=6)
        builder.add("after-the-abort", aborted, wave=7)
    builder.events += ["image"]


def _layout(builder: WorkloadBuilder) -> ImageLayout:
    if builder.sizes.image is None:
        raise MisfitError(Lack.FEATURE, "a multimodal twin, with language_model_only = false")
    return builder.sizes.image


def _ending(builder: WorkloadBuilder, length: int) -> list[int]:
    """Text that makes all the positions before it due a hit."""
    block = builder.sizes.block_size
    blocks = math.ceil(length / block) + spare_blocks(builder.sizes)
    return builder.tokens(blocks * block - length + 3)
