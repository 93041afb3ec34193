"""Workloads of the sizes that servers run, past the tiles of kernels and the thresholds of builders."""

from pytest_kvguard.domain.schedule import LARGE_STEP, MANY_REQUESTS
from pytest_kvguard.workloads.builder import Lack, WorkloadBuilder
from pytest_kvguard.workloads.reuse import due_hit, spare_blocks

_ATTENTION_TILES = (64, 128, 256)  # of queries or keys, in one kernel or another
_RUNNER_TILE = 1024  # the runner's kernels loop over a request's tokens, and its row, in these
_FILLER = 300
_LATECOMERS = 8


def large_step(builder: WorkloadBuilder) -> None:
    """One full step, of prompts that end on either side of a tile's edge."""
    sizes = builder.sizes
    builder.needs(sizes.step_tokens >= LARGE_STEP, Lack.ROOM, f"steps of {LARGE_STEP} tokens")
    builder.needs(sizes.chunk_tokens > _RUNNER_TILE, Lack.ROOM, f"chunks of over {_RUNNER_TILE} tokens")
    lengths = [_RUNNER_TILE + 1, *(tile + offset for tile in _ATTENTION_TILES for offset in (-1, 1))]

    def in_first_step(length: int) -> int:
        return length // sizes.chunk_alignment * sizes.chunk_alignment or length

    while len(lengths) < sizes.max_num_seqs:
        room, filler = sizes.step_tokens - sum(map(in_first_step, lengths)), _FILLER + len(lengths)
        if room <= 0:
            break
        # Without chunks, a prompt that does not fit whole waits for the next step.
        lengths.append(filler if sizes.chunked_prefill else min(filler, room))
    builder.needs(len(lengths) <= sizes.max_num_seqs, Lack.ROOM, f"{len(lengths)} requests at once")
    builder.needs(sum(map(in_first_step, lengths)) >= LARGE_STEP, Lack.ROOM, "more requests at once")
    builder.needs_blocks(sum(builder.blocks_to_finish(length + 2) for length in lengths))
    for length in lengths:
        is_scored = sizes.can_score_prompts and length - 1 in _ATTENTION_TILES
        builder.add(f"prompt-{length}", builder.runs(length), prompt_logprobs=is_scored)
    # A step of nothing but a short prefill takes paths of its own, such as dense attention in a sparse model.
    builder.add("alone", builder.runs(max(sizes.decode_threshold, _ATTENTION_TILES[0]) + 9), wave=1)
    builder.events += ["large-step"]


def many_requests(builder: WorkloadBuilder) -> None:
    """Every row of the batch is taken. As they end, latecomers take theirs, and the batch shrinks to one."""
    sizes = builder.sizes
    seats = min(sizes.max_num_seqs, sizes.step_tokens // (sizes.drafts + 10))
    builder.needs(seats > MANY_REQUESTS, Lack.ROOM, f"over {MANY_REQUESTS} requests at once")
    seats = min(seats, 2 * MANY_REQUESTS)
    builder.needs_blocks(seats * builder.blocks_to_finish(16))
    for index in range(seats + _LATECOMERS):
        builder.add(f"one-of-many-{index}", builder.tokens(1 + index % 7), 3 + index % 5)
    builder.events += ["many-requests"]


def long_context(builder: WorkloadBuilder) -> None:
    """A request of the whole length, beside a short one, which a kernel splits into as many parts."""
    sizes = builder.sizes
    builder.add("long", builder.runs(sizes.max_model_len - 4), 4)
    blocks = builder.blocks_to_finish(sizes.max_model_len) + builder.blocks_to_finish(32)
    if blocks <= sizes.usable_blocks:
        builder.add("short", builder.tokens(7), min(sizes.max_model_len // sizes.chunk_tokens + 6, 25))
    builder.events += ["last-position"]


def unequal_contexts(builder: WorkloadBuilder) -> None:
    """One step prefills a cold prompt, and others that go on from cached contexts of three lengths."""
    sizes, block = builder.sizes, builder.sizes.block_size
    builder.needs(sizes.prefix_caching, Lack.PREFIX_CACHING, "prefix caching")
    query = max(sizes.decode_threshold, sizes.drafts, sizes.chunk_alignment, _ATTENTION_TILES[0]) + 2
    builder.needs(sizes.max_num_seqs >= 4, Lack.ROOM, "four requests at once")
    builder.needs(sizes.step_tokens >= 4 * query + 6, Lack.ROOM, f"steps of {4 * query + 6} tokens")
    blocks = [1, 2, max(_ATTENTION_TILES[-1] // block + 1, 3)]
    contexts = [builder.runs((count + spare_blocks(sizes)) * block + 1) for count in blocks]
    contexts = [each for each in contexts if len(each) + query + 5 <= sizes.max_model_len]
    builder.needs_length((2 + spare_blocks(sizes)) * block + query + 6)
    builder.needs_blocks(sum(builder.blocks_to_finish(len(each) + query + 5) + 1 for each in [[], *contexts]))
    # Any allocation may evict a context. So a hit is due only to the first, and on the blocks that it holds.
    *shorter, longest = contexts
    if not (sizes.sliding_window or sizes.state_groups):
        shorter[0] = [*longest[: len(shorter[0]) - 1], builder.other_than(longest[len(shorter[0]) - 1])]
    for index, context in enumerate([longest, *shorter]):
        prompt = context + builder.runs(query + index)
        if not (min_hit := due_hit(sizes, prompt, longest)) or context is longest:
            builder.add(f"context-{index}", context, 1)
        builder.add(f"going-on-{index}", prompt, wave=1, min_hit=min_hit)
    builder.add("cold", builder.runs(query), wave=1)
    # The longest query is then also the longest sequence, as it is in a step with no context at all.
    prompt = contexts[0] + builder.runs(query)
    if len(prompt) + 5 <= sizes.max_model_len and 2 * len(prompt) + 3 <= sizes.step_tokens:
        builder.add("going-on-briefly", prompt, wave=2)
        builder.add("long-and-cold", builder.runs(len(prompt) + 3), wave=2)
    if sum(bool(request.min_hit) for request in builder.requests) > 1:
        builder.events += ["unequal-contexts"]


def context_chunks(builder: WorkloadBuilder) -> None:
    """MLA's prefill gathers contexts into a workspace. These overflow it, and two of them are short."""
    sizes, block = builder.sizes, builder.sizes.block_size
    builder.needs(sizes.context_workspace, Lack.FEATURE, "latent attention")
    builder.needs(sizes.prefix_caching, Lack.PREFIX_CACHING, "prefix caching")
    query = max(sizes.decode_threshold, sizes.drafts) + 2
    longest = (sizes.max_model_len - query - 2) // block
    builder.needs_length((3 + spare_blocks(sizes)) * block + query + 2)
    stem = builder.runs(longest * block + 1)
    builder.add("stem", stem, 1)
    counts, cached = [longest, 1 + spare_blocks(sizes), longest // 2 + spare_blocks(sizes)], 0
    computed = query + spare_blocks(sizes) * block
    seats = min(sizes.max_num_seqs, sizes.step_tokens // computed)

    def go_on_from(blocks: int) -> int:
        shared = stem[: blocks * block]
        prompt = [*shared, builder.other_than(stem[len(shared)]), *builder.tokens(query - 1)]
        number, hit = len(builder.requests), due_hit(sizes, prompt, stem)
        # The first may evict the block that a drafter gives up.
        is_due = number == 1 or not sizes.has_model_drafter
        builder.add(f"going-on-{number}", prompt, wave=1, min_hit=hit if is_due else 0)
        return hit

    count, middling = 0, counts[-1]
    while cached <= sizes.context_workspace:
        cached += go_on_from(counts.pop(0) if counts else longest)
        count += 1
        needed = f"room in a step for {count} prefills or more, to overflow {sizes.context_workspace} tokens"
        builder.needs(count <= seats, Lack.ROOM, needed)
    if count < seats:  # or the last chunk holds one request, and is laid out as the first begins
        go_on_from(middling)
        count += 1
    builder.needs_blocks(sizes.blocks_for(len(stem)) + count * builder.blocks_to_finish(computed + 2))
    builder.events += ["context-chunks"]
