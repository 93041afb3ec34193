"""Workloads that put a step's end, or a request's, at each place where a comparison may be off by one."""

from pytest_kvguard.domain.schedule import Request
from pytest_kvguard.workloads.builder import Lack, WorkloadBuilder

_LONGEST_STEM = 300
_EXTENSIONS = (5, 6, 7, 8)  # a step of 32 tokens holds them beside a decode with its drafts


def short_extensions(builder: WorkloadBuilder) -> None:
    """Beside a decode, short queries of unequal lengths go on from two long contexts."""
    sizes, block = builder.sizes, builder.sizes.block_size
    builder.needs(sizes.prefix_caching, Lack.PREFIX_CACHING, "prefix caching")
    builder.needs(sizes.max_num_seqs > len(_EXTENSIONS), Lack.ROOM, "five requests at once")
    builder.needs_length(block + 16)
    length = max(min(sizes.max_model_len - 16, _LONGEST_STEM) // block, 1) * block
    builder.needs_blocks(2 * sizes.blocks_for(length) + 5 * builder.blocks_to_finish(16))
    stems = [builder.runs(length + 1) for _ in range(2)]
    for wave, stem in enumerate(stems):
        builder.add(f"stem-{wave}", stem, 1, wave=wave)
    builder.add("decoding", builder.tokens(3), 4 + sizes.drafts, wave=2)
    for index, extension in enumerate(_EXTENSIONS):
        prompt = stems[index % 2] + builder.tokens(extension - 1)
        builder.add(f"extension-{extension}", prompt, 3 + index % 2, wave=2, step=1)
    builder.events += ["partial-hit"]


def drafts_at_boundary(builder: WorkloadBuilder) -> None:
    """Accepted drafts cross a block's end at each of their places. A later request reads what each left."""
    sizes, step = builder.sizes, builder.sizes.drafts + 1
    builder.needs(sizes.drafter == "ngram" or sizes.drafted_token is not None, Lack.DRAFTER, "known drafts")
    same = builder.tokens(1) if sizes.drafted_token is None else [sizes.drafted_token]
    run = same * (sizes.prompt_lookup + sizes.drafts)
    builder.needs(sizes.block_size > len(run) + step + 1, Lack.ROOM, "fewer drafts than a block")
    builder.needs_blocks((step + 1) * builder.blocks_to_finish(sizes.block_size + 3 * step))
    for short in range(1, step + 2):
        name, start = f"{short}-short", builder.tokens(sizes.block_size - short - len(run))
        builder.add(name, start + run, 2 * step + 2, allowed_token_ids=same)
        builder.add(f"after-{name}", builder.tokens(1), 1, follows=name, wave=1)
    builder.events += ["draft-accepted"]


def tails_inside_blocks(builder: WorkloadBuilder) -> None:
    """Prompts end at several places in a block. Each comes again, goes on twice, and is cut at each edge."""
    sizes, block, unit = builder.sizes, builder.sizes.block_size, builder.sizes.match_unit
    builder.needs(0 < unit <= block, Lack.MATCH_UNIT, "a prefix_match_unit of a block or less")
    builder.needs(sizes.prefix_caching, Lack.PREFIX_CACHING, "prefix caching")
    builder.needs_blocks_to_keep_all(7 * builder.blocks_to_finish(4 * block + unit))

    def due(prompt: list[int]) -> int:
        """Releases differ in where they keep the state of a prompt that ends at a unit."""
        is_due = len(prompt) % unit and not (sizes.has_model_drafter or sizes.sliding_window)
        return len(prompt) // unit * unit if is_due else 0

    for turn, (length, further) in enumerate(
        [(2 * block - unit + 1, 0), (block + unit, 1), (block - 1, unit + 1)]
    ):
        wave, prompt = 5 * turn, builder.tokens(length)
        builder.reset_before += [wave] if wave else []
        builder.add(f"first-{length}", prompt, 1, wave=wave)
        builder.add(f"again-{length}", prompt, 1, wave=wave + 1, min_hit=due(prompt))
        longer = prompt + builder.tokens(3 * block + further - length)
        builder.add(f"longer-{length}", longer, 1, wave=wave + 2, min_hit=due(prompt))
        builder.add(f"longer-again-{length}", longer, 1, wave=wave + 3, min_hit=due(longer))
        for end in range(block, len(longer) + 1, block):
            builder.add(f"cut-{length}-{end}", longer[:end] + builder.tokens(2), 1, wave=wave + 4)
    builder.events += ["hit-inside-block" if unit < block else "whole-hit"]


def length_limit(builder: WorkloadBuilder) -> None:
    """It asks for more outputs than the length has room for, so only the length can end it."""
    builder.needs_length(4)
    prompt = builder.tokens(builder.sizes.max_model_len - 3)
    builder.requests.append(
        Request(name="past-the-length", prompt=prompt, max_tokens=9, may_outrun_length=True)
    )
    builder.events += ["last-position"]


def chunks_at_boundary(builder: WorkloadBuilder) -> None:
    """A prefill is aborted a token short of a block's end, or at it. Its prompt then comes again."""
    sizes, block, step = builder.sizes, builder.sizes.block_size, builder.sizes.step_tokens
    builder.needs(sizes.chunked_prefill, Lack.CHUNKED_PREFILL, "chunked prefill")
    builder.needs_two_requests()
    builder.needs(sizes.chunk_tokens == step > block, Lack.ROOM, "chunks of over a block")
    for turn, chunk in enumerate((block - 1, block)):
        prompt = builder.tokens(block + 3)
        builder.add(f"filler-{chunk}", builder.tokens(step - chunk), 1, wave=2 * turn)
        builder.add(f"cut-at-{chunk}", prompt, abort_after=0, wave=2 * turn)
        builder.add(f"again-{chunk}", prompt, wave=2 * turn + 1)
    builder.events += ["abort"]
