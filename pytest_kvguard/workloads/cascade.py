"""A workload in which attention reads a prefix once, for all the requests that share it."""

import math

from pytest_kvguard.workloads.builder import Lack, WorkloadBuilder

_PREFIX, _SHARERS = 256, 8  # the least for which vLLM takes that path
_LEAVERS = 3


def cascade(builder: WorkloadBuilder) -> None:
    """Then some of them leave while an outsider runs, for whom the prefix must not be taken as common."""
    sizes, block = builder.sizes, builder.sizes.block_size
    builder.needs(sizes.prefix_caching, Lack.PREFIX_CACHING, "prefix caching")
    builder.needs(sizes.max_num_seqs >= _SHARERS, Lack.ROOM, f"{_SHARERS} requests at once")
    prefix = builder.tokens(math.ceil(_PREFIX / block) * block)
    builder.add("first", prefix + builder.tokens(2), 1)
    tail = min(sizes.step_tokens // _SHARERS, 3)
    for index in range(_SHARERS):
        builder.add(f"sharer-{index}", prefix + builder.tokens(tail), 3, wave=1, min_hit=len(prefix))
    builder.needs_blocks(
        2 * sizes.blocks_for(len(prefix)) + (_SHARERS + _LEAVERS + 1) * builder.blocks_to_finish(24)
    )
    builder.events += ["cascade"]
    if sizes.max_num_seqs <= _SHARERS + _LEAVERS:
        return
    # It is as long as the prefix, and is there before the others, so that it does not cut the prefix short.
    builder.add("outsider", builder.tokens(len(prefix) + 2), 16, wave=2)
    arrival = math.ceil((len(prefix) + 2) / sizes.chunk_tokens)
    for index in range(_SHARERS + _LEAVERS):
        leaves = {"abort_after": 2 + 2 * index} if index < _LEAVERS else {}
        builder.add(f"staying-{index}", prefix + builder.tokens(1), 12, wave=2, step=arrival, **leaves)
