"""The workload about the edges of a sliding window, or of a chunk of local attention."""

from pytest_kvguard.workloads.builder import Lack, WorkloadBuilder
from pytest_kvguard.workloads.reuse import due_hit


def window_edges(builder: WorkloadBuilder) -> None:
    sizes, block = builder.sizes, builder.sizes.block_size
    window = sizes.sliding_window or sizes.max_model_len
    builder.needs(window + 3 <= sizes.max_model_len, Lack.WINDOW, "a window that is shorter than its length")
    edges = [window + 1] if builder.is_frugal else [window - 1, window, window + 1, window + block - 1]
    for length in edges:
        if 0 < length <= sizes.max_model_len - 2:
            builder.add(f"prompt-{length}", builder.tokens(length))
    _hit_a_whole_window(builder, (window + block - 2) // block + 2)


def _hit_a_whole_window(builder: WorkloadBuilder, blocks: int) -> None:
    """The first hit reads every block of a window. The next would need one that may not have been kept."""
    sizes, block = builder.sizes, builder.sizes.block_size
    if blocks * block + 6 > sizes.max_model_len:
        return
    first = builder.tokens(blocks * block + 1)
    builder.add("first", first, 1, wave=1)
    from_the_end = first + builder.tokens(2)
    builder.add("from-the-end", from_the_end, wave=2, min_hit=due_hit(sizes, from_the_end, first))
    builder.add("a-block-earlier", first[: -block - 1] + builder.tokens(2), wave=3)
