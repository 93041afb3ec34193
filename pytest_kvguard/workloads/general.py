"""The table of the workloads that every default case runs, and of those that it runs only on demand."""

from collections.abc import Callable

from pytest_kvguard.domain.schedule import Sizes, Workload
from pytest_kvguard.workloads import (
    batches,
    cascade,
    dependence,
    edges,
    grammars,
    hand_overs,
    images,
    interruptions,
    lifetimes,
    production,
    retention,
    reuse,
    transfers,
    windows,
)
from pytest_kvguard.workloads.builder import WorkloadBuilder

GENERAL: dict[str, Callable[[WorkloadBuilder], None]] = {
    "block-boundaries": batches.block_boundaries,
    "decode-across-boundary": batches.decode_across_boundary,
    "chunked-prefill": batches.chunked_prefill,
    "several-chunks": batches.several_chunks,
    "full-length": batches.full_length,
    "scored-prompt": batches.scored_prompt,
    "one-token-prompts": batches.one_token_prompts,
    "draining-batch": batches.draining_batch,
    "prefix-hits": reuse.prefix_hits,
    "shared-blocks": reuse.shared_blocks,
    "window-edges": windows.window_edges,
    "aborts": lifetimes.aborts,
    "stops": lifetimes.stops,
    "eviction": lifetimes.eviction,
    "preemption": lifetimes.preemption,
    "speculation": batches.speculation,
}
# A case runs these if it names them, or if one of its features calls for them.
ON_DEMAND: dict[str, Callable[[WorkloadBuilder], None]] = {
    "cache-salts": dependence.cache_salts,
    "samples": dependence.samples,
    "streaming-input": dependence.streaming_input,
    "stream-past-length": dependence.stream_past_length,
    "structured-output": grammars.structured_output,
    "adapters": dependence.adapters,
    "adapter-reload": dependence.adapter_reload,
    "embeddings": dependence.embeddings,
    "images": images.images,
    "sleep": dependence.sleep,
    "weight-reload": dependence.weight_reload,
    "interruptions": interruptions.interruptions,
    "store-and-load": transfers.store_and_load,
    "failed-load": transfers.failed_load,
    "abort-while-loading": transfers.abort_while_loading,
    "preempt-while-storing": transfers.preempt_while_storing,
    "hand-over": hand_overs.hand_over,
    "failed-hand-over": hand_overs.failed_hand_over,
    "abort-in-hand-over": hand_overs.abort_in_hand_over,
    "preempt-after-hand-over": hand_overs.preempt_after_hand_over,
    "cascade": cascade.cascade,
    "hits-inside-blocks": reuse.hits_inside_blocks,
    "conversation": reuse.conversation,
    "retention": retention.retention,
    "short-extensions": edges.short_extensions,
    "drafts-at-boundary": edges.drafts_at_boundary,
    "chunks-at-boundary": edges.chunks_at_boundary,
    "tails-inside-blocks": edges.tails_inside_blocks,
    "length-limit": edges.length_limit,
    "crowded-images": images.crowded_images,
    "stream-stops": dependence.stream_stops,
    "many-adapters": dependence.many_adapters,
    "priorities": lifetimes.priorities,
    "competing-loads": transfers.competing_loads,
    "large-step": production.large_step,
    "many-requests": production.many_requests,
    "long-context": production.long_context,
    "unequal-contexts": production.unequal_contexts,
    "context-chunks": production.context_chunks,
}
# At production's scale these take the general ones' place.
AT_SCALE = ("large-step", "many-requests", "unequal-contexts", "long-context", "speculation")
ALL = GENERAL | ON_DEMAND
FOR_GRAPHS = "draining-batch"
OF_PROMPT_LOGPROBS = "scored-prompt"
OF_LIFETIMES = ("aborts", "stops", "eviction", "preemption")
OF_SIZE = ("large-step", "many-requests")
OF_CHUNKS = ("chunked-prefill", "several-chunks")
OF_HITS = ("prefix-hits", "shared-blocks", "eviction", "unequal-contexts", "hits-inside-blocks")


def build(name: str, sizes: Sizes, seed: int, is_frugal: bool = False) -> Workload:
    """Raises MisfitError where these sizes leave no room for the workload."""
    builder = WorkloadBuilder(name, sizes, seed, is_frugal)
    ALL[name](builder)
    return builder.finish()
