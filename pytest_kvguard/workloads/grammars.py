"""Requests under a grammar. A step of theirs cannot be sampled until the one before it is back."""

import dataclasses

from pytest_kvguard.workloads import batches
from pytest_kvguard.workloads.builder import WorkloadBuilder
from pytest_kvguard.workloads.reuse import keeps_every_block, spare_blocks


def structured_output(builder: WorkloadBuilder) -> None:
    """A grammar masks logprobs, so a plain request reads back a block that was filled under one."""
    sizes, block = builder.sizes, builder.sizes.block_size
    builder.needs_feature("structured-output", "structured_outputs_config.backend = xgrammar")
    builder.needs_two_requests()
    if sizes.drafter:
        _drafts_under_a_grammar(builder)
    wave = max((request.wave for request in builder.requests), default=-1) + 1
    # The block that it finishes must be a hit for the next, though a drafter gives up the last.
    outputs = 5 + sizes.drafts + spare_blocks(sizes) * block
    opening, grammar = max(block - 3, 1), builder.tokens(8)
    builder.add("unconstrained", builder.tokens(5), 8, wave=wave)
    builder.add("constrained-beside", builder.tokens(opening), 5 + sizes.drafts, wave=wave, grammar=grammar)
    builder.needs_blocks(builder.blocks_to_finish(13) + builder.blocks_to_finish(block + outputs))
    # Alone, since a request that outlived it might be given its blocks, and then no hit is due.
    builder.add("constrained", builder.tokens(opening), outputs, wave=wave + 1, grammar=grammar)
    due = block if keeps_every_block(sizes) else 0
    builder.add("after-constrained", builder.tokens(1), 1, follows="constrained", wave=wave + 2, min_hit=due)
    if sizes.chunked_prefill and sizes.step_tokens + 7 <= sizes.max_model_len:
        builder.add(
            "chunked", builder.tokens(sizes.step_tokens + 3), wave=wave + 2, step=1, grammar=builder.tokens(8)
        )
    builder.events += ["grammar"]


def _drafts_under_a_grammar(builder: WorkloadBuilder) -> None:
    """A draft that the grammar forbids may be dropped before it runs, so no rejection is owed."""
    batches.speculation(builder)
    builder.events.remove("draft-rejected")
    builder.requests[:] = [
        dataclasses.replace(each, grammar=each.allowed_token_ids, allowed_token_ids=None)
        for each in builder.requests
    ]
