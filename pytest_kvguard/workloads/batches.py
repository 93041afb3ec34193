"""Workloads about where tokens fall: in a block, in a step and in a request's length."""

import dataclasses
import math

from pytest_kvguard.domain.schedule import Request, Sizes
from pytest_kvguard.workloads.builder import Lack, WorkloadBuilder

_LARGEST_BATCH, _DRAINING_STEPS, _SHORT_PROMPT = 64, 16, 4
_ACCEPTING = (0, 2, 4)  # only short requests, since rounding adds up in a state along a run of one token
_CHOICES = 32  # of tokens that are never drafted
_SHORTEST_SCORED, _LONGEST_SCORED = 100, 500
_LONGEST_DRAFTED = 1100


def block_boundaries(builder: WorkloadBuilder) -> None:
    sizes = builder.sizes
    edges = {sizes.kernel_block_size, sizes.block_size}
    if sizes.block_size <= 16 and 2 * sizes.block_size + 3 <= sizes.max_model_len:
        edges.add(2 * sizes.block_size)
    lengths = sorted({edge + offset for edge in edges for offset in (-1, 0, 1)} - {0})
    builder.needs_length(lengths[-1] + 2)
    for length in lengths:
        builder.add(f"prompt-{length}", builder.tokens(length))


def decode_across_boundary(builder: WorkloadBuilder) -> None:
    builder.add("just-short", builder.tokens(max(builder.sizes.block_size - 2, 1)), 6)
    builder.add("beside", builder.tokens(5), 6)
    builder.events += ["decode-across-boundary"]
    _resume_from_state(builder, "just-short")
    if builder.sizes.sliding_window and not builder.is_frugal:
        _slide_off_a_block(builder, builder.sizes.sliding_window)


def _resume_from_state(builder: WorkloadBuilder, name: str) -> None:
    """A state that is cached wrongly harms only a later request, which starts from it."""
    earlier = next(request for request in builder.requests if request.name == name)
    length = len(earlier.prompt) + earlier.max_tokens + 3
    if builder.sizes.state_block_size and length <= builder.sizes.max_model_len:
        builder.add(f"after-{name}", builder.tokens(1), wave=earlier.wave + 1, follows=name)


def _slide_off_a_block(builder: WorkloadBuilder, window: int) -> None:
    """A block that is freed while a window still reads it does harm only once another request takes it."""
    sizes, block, steps = builder.sizes, builder.sizes.block_size, 6
    length = window + max(block - steps - 1, 0)  # its first block leaves the window after that many steps
    longest = length + steps + 3
    first_wave = sum(
        builder.blocks_to_finish(len(each.prompt) + each.max_tokens) for each in builder.requests
    )
    pool = max(builder.blocks_to_finish(longest) + builder.blocks_to_finish(block), first_wave)
    if longest > sizes.max_model_len or pool > sizes.usable_blocks:
        return
    builder.limit_pool(pool)
    builder.add("sliding", builder.tokens(length), steps + 3, wave=1)
    prefill_steps = math.ceil(length / sizes.chunk_tokens)
    for number in range(steps):
        builder.add(f"taker-{number}", builder.tokens(block), 1, wave=1, step=prefill_steps + number)


def chunked_prefill(builder: WorkloadBuilder) -> None:
    """Three chunks beside two decodes, or where there is no room for that, two beside one."""
    sizes = builder.sizes
    builder.needs(sizes.chunked_prefill, Lack.CHUNKED_PREFILL, "chunked prefill")
    builder.needs_two_requests()
    builder.needs_length(sizes.step_tokens + 3)
    outputs = 5 + 2 * sizes.drafts
    decode_blocks = builder.blocks_to_finish(7 + outputs)
    length = min(2 * sizes.step_tokens + 9, sizes.max_model_len - 2)
    has_room = 2 * decode_blocks + builder.blocks_to_finish(length + 2) <= sizes.usable_blocks
    builder.add("decoding-a", builder.tokens(3), outputs - 1)
    if has_room and sizes.max_num_seqs >= 3:
        builder.add("decoding-b", builder.tokens(7), outputs)
    else:
        length = sizes.step_tokens + 1
        builder.needs_blocks(decode_blocks + builder.blocks_to_finish(length + 2))
    builder.add("chunked", builder.tokens(length))
    builder.events += ["chunk-beside-decode"]
    _resume_from_state(builder, "chunked")


def several_chunks(builder: WorkloadBuilder) -> None:
    """The end of one prompt leaves part of a step to the next."""
    sizes = builder.sizes
    builder.needs(sizes.chunked_prefill, Lack.CHUNKED_PREFILL, "chunked prefill")
    builder.needs_two_requests()
    if 2 * sizes.chunk_alignment > sizes.step_tokens:
        _several_chunks_of_one_block(builder, sizes.chunk_alignment)
        return
    length = sizes.step_tokens * 5 // 4 + 1
    builder.needs_length(sizes.step_tokens + 5)
    if length + 4 > sizes.max_model_len or 2 * builder.blocks_to_finish(length + 4) > sizes.usable_blocks:
        length = sizes.step_tokens + 1
    builder.needs_blocks(2 * builder.blocks_to_finish(length + 4))
    blocks = 3 * builder.blocks_to_finish(length + 4)
    has_third = length > sizes.step_tokens + 1 and sizes.max_num_seqs >= 3 and blocks <= sizes.usable_blocks
    builder.add("first", builder.tokens(length))
    builder.add("second", builder.tokens(sizes.step_tokens + 1 if has_third else length + 2))
    if has_third:  # beside a decode and a chunk, it is both the longest query and the shortest sequence
        builder.add("third", builder.tokens(sizes.step_tokens // 2))
    builder.events += ["several-chunks"]


def _several_chunks_of_one_block(builder: WorkloadBuilder, block: int) -> None:
    """A filler leaves the first prompt one block of a step. Its last tokens then leave one to the next."""
    sizes = builder.sizes
    builder.needs(sizes.step_tokens >= block + 4, Lack.ROOM, f"steps of {block + 4} tokens")
    lengths = {"filler": sizes.step_tokens - block - 1, "first": block + 3, "second": sizes.step_tokens + 1}
    builder.needs_blocks(sum(builder.blocks_to_finish(length + 2) for length in lengths.values()))
    for name, length in lengths.items():
        builder.add(name, builder.tokens(length), 1 if name == "filler" else 2)
    builder.events += ["several-chunks"]


def full_length(builder: WorkloadBuilder) -> None:
    builder.add("full", builder.tokens(builder.sizes.max_model_len - 3), 3)
    builder.events += ["last-position"]


def scored_prompt(builder: WorkloadBuilder) -> None:
    """Only a prompt's own logprobs show what the last layer's prefill gives before the last position."""
    sizes = builder.sizes
    # A backend may have another kernel for a long chunk after a context than for a short one.
    wanted = max(sizes.step_tokens + sizes.chunk_tokens + 9, _SHORTEST_SCORED)
    length = min(wanted, _LONGEST_SCORED, sizes.max_model_len - 1)
    builder.add("scored", builder.runs(length), 1, prompt_logprobs=True)


def one_token_prompts(builder: WorkloadBuilder) -> None:
    builder.add("alone", builder.tokens(1))
    builder.add("longer", builder.tokens(9), wave=1)
    builder.add("beside", builder.tokens(1), wave=1)
    outputs = 4 + builder.sizes.drafts
    if not builder.is_frugal and 2 + outputs <= builder.sizes.max_model_len:
        builder.add("decoding", builder.tokens(2), outputs, wave=2)
        builder.add("among-decodes", builder.tokens(1), 3, wave=2, step=2)


def padded_requests(sizes: Sizes) -> int:
    """No usual list of capture sizes has three. vLLM rounds them up to whole decodes, and so may get it."""
    return 4 if sizes.drafts else 3


def draining_batch(builder: WorkloadBuilder) -> None:
    """As many decodes as may run at once. They end one by one, so that each graph is replayed and padded."""
    sizes, step = builder.sizes, builder.sizes.drafts + 1
    builder.needs_two_requests()
    # So that ngram always drafts, each prompt ends in a run of the one token that may follow it.
    run = sizes.prompt_lookup + sizes.drafts if sizes.drafter == "ngram" else 0
    cost = step + 1 if sizes.drafter == "draft_model" else step  # which takes a token of each step
    count = min(sizes.max_num_seqs, sizes.step_tokens // cost, _LARGEST_BATCH)
    if builder.is_frugal:
        count = min(count, padded_requests(sizes))

    def outputs(count: int) -> list[int]:
        """The first outlasts the prefills of all the others."""
        rooms = [sizes.step_tokens - decoding * cost for decoding in range(count)]
        chunks = [max(min(sizes.chunk_tokens, room), 1) for room in rooms]
        prefill_steps = math.ceil(sum((_SHORT_PROMPT + run) / chunk for chunk in chunks))
        first_steps = prefill_steps * sizes.prefill_interval + 2
        return [_draining_outputs(sizes, index, first_steps) for index in range(count)]

    def fits(count: int) -> bool:
        lengths = [_SHORT_PROMPT + run + tokens for tokens in outputs(count)]
        blocks = sum(builder.blocks_to_finish(length) for length in lengths)
        return max(lengths) <= sizes.max_model_len and blocks <= sizes.usable_blocks

    while count > 2 and not fits(count):
        count -= 1
    for index, tokens in enumerate(outputs(count)):
        same = builder.tokens(1)
        prompt = builder.tokens(_SHORT_PROMPT - index % 3) + same * run
        allowed = same if run else None
        if sizes.drafted_token is not None:
            allowed = [sizes.drafted_token] if index in _ACCEPTING else builder.tokens(_CHOICES)
        builder.add(f"decoding-{index}", prompt, tokens, allowed_token_ids=allowed)
    builder.needs_blocks(
        sum(builder.blocks_to_finish(len(each.prompt) + each.max_tokens) for each in builder.requests)
    )
    builder.events += ["all-decoding"]


def _draining_outputs(sizes: Sizes, index: int, first_steps: int) -> int:
    """Where the drafts are known, a request takes all of them or none."""
    steps = first_steps + min(index, _DRAINING_STEPS)
    if sizes.drafted_token is None:
        return steps * (1 + sizes.drafts)
    # One that takes them may be given a step too many, and must not end with the next for that.
    steps += sum(earlier < index for earlier in _ACCEPTING)
    return 1 + (steps - 1) * (1 + sizes.drafts) if index in _ACCEPTING else steps


def speculation(builder: WorkloadBuilder) -> None:
    sizes = builder.sizes
    builder.needs(sizes.drafter, Lack.DRAFTER, "speculation")
    builder.needs(sizes.chunk_tokens > sizes.drafts, Lack.ROOM, f"chunks of {sizes.drafts + 1} tokens")
    length = max(sizes.block_size - 4, 12)
    if sizes.drafted_token is not None:
        drafted, other = [sizes.drafted_token], builder.tokens(1)
        for name, allowed in {"accepted": drafted, "rejected": other, "either": drafted + other}.items():
            builder.add(name, builder.tokens(length), 4 * sizes.drafts + 3, allowed_token_ids=allowed)
    elif sizes.drafter != "ngram":
        for index in range(3):
            builder.add(f"free-{index}", builder.tokens(length + index), 16)
    else:
        # Random prompts never make ngram draft. These can only go on with `same`, which follows a run
        # of it in the first prompt, and does not in the second.
        same, other, run = builder.tokens(1), builder.tokens(1), sizes.prompt_lookup
        endings = {
            "accepted": same * (run + sizes.drafts),
            "rejected": other + same * run + other + same * (run - 1),
        }
        for name, ending in endings.items():
            start = [token for token in builder.tokens(max(length - len(ending), 1)) if [token] != same]
            builder.add(name, start + ending, 2 * sizes.drafts + 3, allowed_token_ids=same)
    _keep_from_preempting(builder)
    for request in list(builder.requests):
        _resume_from_state(builder, request.name)
    _accept_up_to_the_end(builder, builder.requests[0])
    builder.events += ["draft-accepted", "draft-rejected"]


def _accept_up_to_the_end(builder: WorkloadBuilder, accepted: Request) -> None:
    """After a step of accepted drafts, the length leaves room for no draft, or for just one."""
    sizes, length = builder.sizes, builder.sizes.max_model_len
    fits = length <= _LONGEST_DRAFTED and builder.blocks_to_finish(length) <= sizes.usable_blocks
    if builder.is_frugal or not fits or not accepted.allowed_token_ids:
        return
    start = builder.tokens(length)
    ending = [accepted.allowed_token_ids[0]] * (sizes.prompt_lookup + sizes.drafts)
    for room in range(min(sizes.drafts, 2)):
        outputs = 1 + (1 + sizes.drafts) + (1 + room)
        prompt = start[: length - outputs - len(ending)] + ending
        wave = max(request.wave for request in builder.requests) + 1
        builder.add(f"room-for-{room}", prompt, outputs, allowed_token_ids=ending[:1], wave=wave)


def _keep_from_preempting(builder: WorkloadBuilder) -> None:
    """A preempted request loses its drafts. So where the pool is too small for all, they take turns."""
    requests = builder.requests
    blocks = sum(builder.blocks_to_finish(len(each.prompt) + each.max_tokens) for each in requests)
    if blocks > builder.sizes.usable_blocks:
        requests[:] = [dataclasses.replace(each, wave=2 * turn) for turn, each in enumerate(requests)]
