"""A workload in which attention reads a prefix once, for all the requests that share it."""

import math

from pytest_kvguard.workloads.builder import Lack, WorkloadBuilder

_PREFIX, _SHARERS = 256, 8  # the least for which vLLM takes that path
_LEAVERS, _STEPS = 2, 9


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
    builder.needs_blocks(2 * sizes.blocks_for(len(prefix)) + (_SHARERS + 4) * builder.blocks_to_finish(24))
    builder.events += ["cascade"]
    if sizes.max_num_seqs >= _SHARERS + 4 and sizes.step_tokens >= 2 * sizes.max_num_seqs:
        _leave_beside_an_outsider(builder, prefix)


def _leave_beside_an_outsider(builder: WorkloadBuilder, prefix: list[int]) -> None:
    # vLLM looks for the prefix in the first request, and takes no more of it than every request has computed.
    arrival = math.ceil((len(prefix) + 2) / (builder.sizes.chunk_tokens - 1)) + 1
    builder.add("leader", prefix + builder.tokens(1), arrival + _STEPS, wave=2)
    builder.add("outsider", builder.tokens(len(prefix) + 2), _STEPS + 2, wave=2)
    for index in range(_SHARERS - 1):
        leaves = {"abort_after": 2 + 3 * index} if index < _LEAVERS else {}
        builder.add(f"joiner-{index}", prefix + builder.tokens(1), _STEPS, wave=2, step=arrival, **leaves)
    # A step of nothing but decodes is quicker without a cascade.
    for step in range(1, _STEPS):
        builder.add(f"passer-{step}", prefix + builder.tokens(2), 1, wave=2, step=arrival + step)
