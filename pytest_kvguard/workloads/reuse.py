"""Workloads about the prefix cache. With caching off they are the same, and no hit is due."""

from pytest_kvguard.domain.schedule import Sizes
from pytest_kvguard.workloads.builder import Lack, WorkloadBuilder


def spare_blocks(sizes: Sizes) -> int:
    """A model drafter may give up the last block of each hit."""
    return 1 if sizes.has_model_drafter else 0


def keeps_every_block(sizes: Sizes) -> bool:
    return sizes.prefix_caching and not (sizes.sliding_window or sizes.state_groups)


def due_hit(sizes: Sizes, prompt: list[int], earlier: list[int]) -> int:
    """The least that `prompt` must get from the cache, straight after a request for `earlier`."""
    if not sizes.prefix_caching:
        return 0
    shared = 0
    # The last token is always computed, for its logits.
    while shared < min(len(prompt) - 1, len(earlier)) and prompt[shared] == earlier[shared]:
        shared += 1
    blocks = shared // sizes.block_size
    if sizes.state_groups and blocks != (len(earlier) - 1) // sizes.block_size:
        return 0  # a state need be kept only where `earlier` itself would resume
    if sizes.state_groups and sizes.has_model_drafter and prompt != earlier:
        return 0  # the drafter's last block differs, and no state is kept at the one before
    if sizes.sliding_window and len(earlier) > sizes.sliding_window and prompt != earlier:
        # A windowed group need keep only what a request takes to go on from the end of `earlier`.
        is_from_the_end = blocks == len(earlier) // sizes.block_size
        if not is_from_the_end or sizes.has_model_drafter:
            return 0
    return max(blocks - spare_blocks(sizes), 0) * sizes.block_size


def cacheable_prompt(builder: WorkloadBuilder) -> list[int]:
    """The shortest that is due a hit when it comes again."""
    return builder.tokens((1 + spare_blocks(builder.sizes)) * builder.sizes.block_size + 3)


def prefix_hits(builder: WorkloadBuilder) -> None:
    """Each request of the second wave holds the first block, so no eviction order can take it away."""
    sizes, block = builder.sizes, builder.sizes.block_size
    least = (1 + spare_blocks(sizes)) * block
    has_room = least + block + 5 <= sizes.max_model_len and not builder.is_frugal
    first = builder.tokens(least + block + 3 if has_room else least + 3)
    builder.add("first", first)
    prompts = {"whole": first, "new-ending": first[:-3] + builder.tokens(3)}
    if has_room:
        prompts["to-the-boundary"] = first[:-3]
        prompts["partial"] = first[: -block - 1] + builder.tokens(block)
    for turn, (name, prompt) in enumerate(prompts.items()):
        # Each may evict the block that a drafter gives up, so the next waits until that is computed again.
        wave = 1 + turn if sizes.has_model_drafter else 1
        builder.add(name, prompt, wave=wave, min_hit=due_hit(sizes, prompt, first))
    last = builder.requests[-1].wave + 1
    builder.reset_before.append(last)
    builder.add("after-reset", first if sizes.sliding_window else first[: least + 3], 1, wave=last)


def shared_blocks(builder: WorkloadBuilder) -> None:
    """The same block after different parents must not be taken for the same content."""
    sizes, block = builder.sizes, builder.sizes.block_size
    head_a, head_b = (builder.tokens((1 + spare_blocks(sizes)) * block) for _ in range(2))
    body_a, body_b = builder.tokens(block), builder.tokens(block)
    # Whether these two share their head in one step is the scheduler's choice.
    builder.add("a-a", head_a + body_a + builder.tokens(2))
    builder.add("a-b", head_a + body_b + builder.tokens(2))
    b_b, b_a = head_b + body_b + builder.tokens(2), head_b + body_a + builder.tokens(2)
    builder.add("b-b", b_b, wave=1)
    builder.add("b-a", b_a, wave=2, min_hit=due_hit(sizes, b_a, b_b))
    if sizes.sliding_window or sizes.state_groups:
        again = b_a[:-2] + builder.tokens(2)
        builder.add("b-a-again", again, wave=3, min_hit=due_hit(sizes, again, b_a))


def hits_inside_blocks(builder: WorkloadBuilder) -> None:
    """Requests that go on from one part of a block must each write to a copy of it."""
    sizes, block, unit = builder.sizes, builder.sizes.block_size, builder.sizes.match_unit
    builder.needs(0 < unit < block, Lack.MATCH_UNIT, "a prefix_match_unit that is less than a block")
    builder.needs(sizes.prefix_caching, Lack.PREFIX_CACHING, "prefix caching")
    shared = builder.tokens((1 + spare_blocks(sizes)) * block + unit)
    first = shared + builder.tokens(min(unit, 3))
    builder.add("first", first, 3)
    builder.add("again", first, unit + 2, wave=1)
    for index in range(2):
        builder.add(f"other-ending-{index}", shared + builder.tokens(2 + index), 4, wave=1, step=index)
    builder.add("once-more", first, wave=2)
    builder.add("next-turn", builder.tokens(2), follows="again", wave=3)
    _hit_what_one_step_computed(builder)
    builder.events += ["hit-inside-block"]


def _hit_what_one_step_computed(builder: WorkloadBuilder) -> None:
    """From inside the first block, a long request then crosses several, and another resumes at the first."""
    sizes, block, unit = builder.sizes, builder.sizes.block_size, builder.sizes.match_unit
    if sizes.has_model_drafter or sizes.sliding_window or 3 * block + 6 > sizes.max_model_len:
        return
    short = builder.tokens(unit + 1)
    long = short[:unit] + builder.tokens(3 * block - unit + 2)
    builder.add("short", short, 1, wave=4)
    builder.add("short-again", short, 1, wave=5, min_hit=unit)
    builder.add("across-blocks", long, 1, wave=6)
    builder.add("from-first-boundary", long[:block] + builder.tokens(2), 1, wave=7)


def conversation(builder: WorkloadBuilder) -> None:
    """Each turn adds a block to the last. Then one goes on from an earlier turn, which may be gone."""
    block, turns = builder.sizes.block_size, 4
    builder.needs_length((turns + 1) * (block + 2))
    for turn in range(turns):
        earlier = f"turn-{turn - 1}" if turn else None
        builder.add(
            f"turn-{turn}", builder.tokens(block if turn else block + 1), 1, follows=earlier, wave=turn
        )
    builder.add("fork", builder.tokens(3), follows="turn-1", wave=turns)
    builder.add("cold", builder.tokens(block + 3), wave=turns + 1)
    builder.add("last-turn", builder.tokens(2), follows=f"turn-{turns - 1}", wave=turns + 1)
    _go_on_from_an_answer(builder, wave=turns + 2)


def _go_on_from_an_answer(builder: WorkloadBuilder, wave: int) -> None:
    """The very last step of an answer fills a block, so no later step of that request can cache it."""
    sizes, block = builder.sizes, builder.sizes.block_size
    due = 2 * block if keeps_every_block(sizes) and not sizes.drafts else 0
    builder.add("answered", builder.tokens(2 * block - 1), 2, wave=wave)
    builder.add("after-the-answer", builder.tokens(2), follows="answered", wave=wave + 1, min_hit=due)
