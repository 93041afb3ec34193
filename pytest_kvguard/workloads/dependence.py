"""Workloads about what a block depends on besides its tokens. Some hits are due, and some forbidden."""

from pytest_kvguard.domain.schedule import Adapter
from pytest_kvguard.workloads.builder import Lack, WorkloadBuilder
from pytest_kvguard.workloads.reuse import cacheable_prompt, due_hit, spare_blocks

_LONGEST_STREAM = 512


def cache_salts(builder: WorkloadBuilder) -> None:
    prompt = cacheable_prompt(builder)
    due = due_hit(builder.sizes, prompt, prompt)
    for turn, salt in enumerate(("one", "two", None)):
        builder.add(f"salt-{salt}", prompt, salt=salt, wave=2 * turn)
        builder.add(f"salt-{salt}-again", prompt, 1, salt=salt, wave=2 * turn + 1, min_hit=due)
    builder.add("salt-three", prompt, 1, salt="three", wave=6)


def adapters(builder: WorkloadBuilder) -> None:
    """One prompt under two adapters and none, one after another and then side by side."""
    builder.needs_feature("lora", "enable_lora")
    sizes, prompt = builder.sizes, cacheable_prompt(builder)
    first, second = (Adapter(name, seed, sizes.adapter_rank) for seed, name in enumerate(("first", "second")))
    for turn, adapter in enumerate((None, first, second)):
        name = adapter.name if adapter else "base"
        builder.add(name, prompt, adapter=adapter, wave=2 * turn)
        due = due_hit(sizes, prompt, prompt)
        builder.add(f"{name}-again", prompt, 1, adapter=adapter, wave=2 * turn + 1, min_hit=due)
    # They end at different steps, so that the batch's rows move.
    for index, adapter in enumerate((first, None, second, first)):
        builder.add(f"mixed-{index}", builder.tokens(5 + index), 3 + index, adapter=adapter, wave=6)
    builder.events += ["adapter"]


def many_adapters(builder: WorkloadBuilder) -> None:
    """Three adapters come at once, and again a step later. With room for two, one must wait its turn."""
    builder.needs_feature("lora", "enable_lora")
    for index in range(6):
        adapter = Adapter(f"one-of-three-{index % 3}", 4 + index % 3, builder.sizes.adapter_rank)
        builder.add(f"request-{index}", builder.tokens(3), 3 + index % 3, adapter=adapter, step=index // 3)
    builder.events += ["adapter"]


def adapter_reload(builder: WorkloadBuilder) -> None:
    builder.needs_feature("lora", "enable_lora")
    prompt = cacheable_prompt(builder)
    old, new = (Adapter("reloaded", seed, builder.sizes.adapter_rank) for seed in (2, 3))
    builder.add("before", prompt, adapter=old)
    builder.add("after", prompt, adapter=new, wave=1)
    builder.add("fresh", builder.tokens(5), adapter=new, wave=2)  # with no hit, it shows whose weights are in
    builder.events += ["adapter"]


def embeddings(builder: WorkloadBuilder) -> None:
    """Such prompts have no token ids to tell them apart."""
    builder.needs_feature("embeddings", "enable_prompt_embeds")
    sizes, prompt = builder.sizes, cacheable_prompt(builder)
    builder.add("first", prompt, embedded=True)
    builder.add("again", prompt, embedded=True, wave=1, min_hit=due_hit(sizes, prompt, prompt))
    # Only the last position of a block differs.
    edge = (len(prompt) - 1) // sizes.block_size * sizes.block_size - spare_blocks(sizes) * sizes.block_size
    changed = [*prompt[: edge - 1], builder.other_than(prompt[edge - 1]), *prompt[edge:]]
    builder.add("one-changed", changed, embedded=True, wave=2)
    builder.add("beside", builder.tokens(5), 5, wave=3)
    builder.add("unrelated", builder.tokens(len(prompt)), embedded=True, wave=3)
    if sizes.chunked_prefill and sizes.step_tokens + 5 <= sizes.max_model_len:
        builder.add("chunked", builder.tokens(sizes.step_tokens + 3), embedded=True, wave=4)
    builder.events += ["embeddings"]


def samples(builder: WorkloadBuilder) -> None:
    """Samples share their prompt's blocks and then part. Cached tokens are owed logprobs too."""
    sizes, prompt = builder.sizes, cacheable_prompt(builder)
    builder.add("sampled", prompt, 5, n=3)
    builder.add("after-a-sample", builder.tokens(1), follows="sampled[1]", wave=1)
    builder.add("scored", prompt, prompt_logprobs=sizes.can_score_prompts, wave=2)
    builder.add("after-scored", prompt, 1, wave=3, min_hit=due_hit(sizes, prompt, prompt))


def streaming_input(builder: WorkloadBuilder) -> None:
    """An input replaces the last token that was sampled, which here had just filled a block."""
    sizes = builder.sizes
    length = (1 + spare_blocks(sizes)) * sizes.block_size
    builder.needs(length > 3, Lack.ROOM, "blocks of 4 tokens")
    streamed = length + 2 * sizes.block_size + 12
    builder.needs_length(streamed)

    def fits_beside_longest(tokens: int) -> bool:
        blocks = builder.blocks_to_finish(tokens) + builder.blocks_to_finish(sizes.max_model_len)
        return tokens <= sizes.max_model_len <= _LONGEST_STREAM and blocks <= sizes.usable_blocks

    # Where there is room, the last input takes two steps, and meets what the turn before it left behind.
    ending = 3
    if fits_beside_longest(streamed + sizes.chunk_tokens) and not builder.is_frugal:
        streamed, ending = streamed + sizes.chunk_tokens, ending + sizes.chunk_tokens
    (sampled,) = builder.tokens(1)
    builder.add("opening", builder.tokens(length - 3), 3, allowed_token_ids=[sampled])
    more = [builder.other_than(sampled), *builder.tokens(sizes.block_size + 1)]
    builder.add("middle", more, 2, continues="opening", wave=1)
    builder.add("ending", builder.tokens(ending), 2, continues="middle", wave=2)
    builder.needs_blocks(2 * builder.blocks_to_finish(streamed))
    builder.needs_two_requests()  # an open stream keeps its seat
    builder.add("as-sampled", builder.tokens(sizes.block_size + 1), follows="opening", wave=3)
    builder.add("as-streamed", builder.tokens(1), follows="ending", wave=4)
    if fits_beside_longest(streamed):  # the first stream stays open, and keeps its blocks
        builder.add("short-opening", builder.tokens(3), 1, wave=5)
        rest = builder.tokens(sizes.max_model_len - 4)
        builder.add("to-the-last-position", rest, 1, continues="short-opening", wave=6)


def stream_stops(builder: WorkloadBuilder) -> None:
    """Each turn ends unforeseen, with a step in flight or inside accepted drafts."""
    sizes = builder.sizes
    builder.needs_two_requests()
    first, second, third = ([each] for each in builder.random.sample(builder.tokens(9), 3))
    if sizes.drafted_token is not None:
        second = [sizes.drafted_token]
    room = sizes.drafts + 6
    builder.needs_length(length := 2 * sizes.block_size + 3 * room + 12)
    builder.needs_blocks(2 * builder.blocks_to_finish(length))
    builder.add("opening", builder.tokens(sizes.block_size - 1), room, allowed_token_ids=first, stop_after=1)
    middle = builder.tokens(sizes.block_size - 1)
    builder.add("middle", middle, room, allowed_token_ids=second, stop_after=3, continues="opening", wave=1)
    builder.add("ending", builder.tokens(3), 3, allowed_token_ids=third, continues="middle", wave=2)
    builder.add("as-streamed", builder.tokens(1), follows="ending", wave=3)


def stream_past_length(builder: WorkloadBuilder) -> None:
    """Each input fits alone, and the stream does not. Its last must end with no output, and harm no other."""
    length = builder.sizes.max_model_len
    builder.needs_two_requests()
    builder.needs_length(12)
    builder.needs_blocks(builder.blocks_to_finish(9) + builder.blocks_to_finish(length))
    builder.add("opening", builder.tokens(8), 2)
    builder.add("beside", builder.tokens(5), 4, wave=1)
    # With the 9 that the stream keeps, it is the shortest that leaves no position for an output.
    builder.add("too-long", builder.tokens(length - 9), 1, continues="opening", wave=1)
    builder.add("afterwards", builder.tokens(5), wave=2)


def sleep(builder: WorkloadBuilder) -> None:
    """After each level the engine must serve as before, and from none of the blocks that it had."""
    builder.needs_feature("sleep", "enable_sleep_mode")
    sizes, prompt = builder.sizes, cacheable_prompt(builder)
    builder.add("awake", prompt)
    for level in (1, 2):
        wave = 2 * level - 1
        builder.sleep_before[wave] = level
        builder.add(f"woken-{level}", prompt, 4, wave=wave)
        builder.add(f"again-{level}", prompt, 3, wave=wave + 1, min_hit=due_hit(sizes, prompt, prompt))
        builder.add(f"beside-{level}", builder.tokens(3), 4, wave=wave + 1, step=1)
    builder.events += ["sleep"]


def weight_reload(builder: WorkloadBuilder) -> None:
    """Whatever is derived from the weights, such as a graph's or MLA's own copies, must follow them."""
    sizes, prompt = builder.sizes, cacheable_prompt(builder)
    builder.add("before", prompt)
    builder.reload_before |= {1: 1, 3: 0}
    builder.add("reloaded", prompt, 4, wave=1)
    builder.add("again", prompt, wave=2, min_hit=due_hit(sizes, prompt, prompt))
    builder.add("restored", prompt, wave=3)
    builder.events += ["reload"]
