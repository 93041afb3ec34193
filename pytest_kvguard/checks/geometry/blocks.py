"""Rules on block sizes: `block-size-agrees` and `kernel-block-supported`."""

from pytest_kvguard.checks.geometry.audit import Audit, Part
from pytest_kvguard.checks.geometry.history import Evidence
from pytest_kvguard.domain.snapshot import BlockSizeCopy, Builder, Group

_AGREES = "block-size-agrees"


def check(audit: Audit) -> None:
    # Whatever a group's kind keeps in a block, its table and its kernels must take it at the same size.
    for group in audit.state.groups:
        _copies_agree(audit, group)
        for builder in group.builders:
            _kernel_supports(audit, group, builder)
    for group in audit.known_groups:
        _caches_agree(audit, group)


def _block_size(group: Group) -> Evidence:
    """A tensor shows it best, if one is in whole blocks."""
    for cache in group.caches:
        if cache.tokens_per_block == group.block_size:
            return Evidence.of_cache(cache, group.block_size)
    return Evidence("KV group", group.block_size, f"groups[{group.index}].block_size")


def _copies_agree(audit: Audit, group: Group) -> None:
    block = kernel_block = _block_size(group)
    where = f"groups[{group.index}].kernel_block_size"
    if group.kernel_block_size != group.block_size:
        kernel_block = Evidence("kernel block", group.kernel_block_size, where)
    audit.compares(_AGREES, where, group)
    if group.block_size % group.kernel_block_size:
        why = "A block cannot be split into kernel blocks of that size."
        audit.report(_AGREES, [kernel_block, block], why, group)

    expected = {"block": block, "kernel-block": kernel_block}
    wrong = []
    for copy in group.copies:
        audit.compares(_AGREES, copy.where, group, Part.TABLE_BLOCK_SIZE)
        if copy.value != expected[copy.unit].value:
            wrong.append(copy)
    if copy_in_scheduler := _copy_in_scheduler(audit, group):
        audit.compares(_AGREES, copy_in_scheduler.where, group, Part.SCHEDULER_BLOCK_SIZE)
        if not _scheduler_agrees(copy_in_scheduler.value, group):
            wrong.append(copy_in_scheduler)

    for unit, right in expected.items():
        if copies := [copy for copy in wrong if copy.unit == unit]:
            why = (
                f"Slots are computed for {copies[0].value}-token blocks and stored in "
                f"{right.value}-token blocks."
            )
            audit.report(_AGREES, [*map(Evidence.of, copies), right], why, group)


def _copy_in_scheduler(audit: Audit, group: Group) -> BlockSizeCopy | None:
    """The manager of an unknown kind may count in a unit of its own."""
    if audit.core is None or not audit.knows(group) or group.index >= len(audit.core.block_sizes):
        return None
    return audit.core.block_sizes[group.index]


def _scheduler_agrees(size: int, group: Group) -> bool:
    if group.context_parallel > 1:  # its block is then one from each of several ranks
        return size % group.block_size == 0
    return size == group.block_size


def _caches_agree(audit: Audit, group: Group) -> None:
    own = Evidence("KV group", group.block_size, f"groups[{group.index}].block_size")
    builders = {layer: builder for builder in group.builders for layer in builder.layers}
    judged = set()
    for cache in group.caches:
        audit.compares(_AGREES, cache.layer, group, Part.CACHE)
        builder, size = builders.get(cache.layer.partition("[")[0]), cache.tokens_per_block
        # Every layer can be at fault alone, but those that are alike need only one finding.
        likeness = (builder.where if builder else None, size)
        if likeness in judged:
            continue
        judged.add(likeness)
        stored = Evidence.of_cache(cache, size)
        if group.block_size % size:
            why = "The group's blocks cannot be split into this tensor's."
            audit.report(_AGREES, [stored, own], why, group)
        elif builder:
            for copy in builder.copies:
                audit.compares(_AGREES, f"{copy.where} of {builder.name}", group, Part.BUILDER)
            if wrong := [copy for copy in builder.copies if copy.value != size]:
                why = (
                    f"{builder.name} addresses {wrong[0].value}-token blocks in a tensor of "
                    f"{size}-token blocks."
                )
                audit.report(_AGREES, [*map(Evidence.of, wrong), stored], why, group)


def _kernel_supports(audit: Audit, group: Group, builder: Builder) -> None:
    size = builder.kernel_block_size
    audit.compares("kernel-block-supported", f"{builder.where} of {builder.name}", group)
    if size in builder.supported_sizes or any(size % base == 0 for base in builder.supported_multiples):
        return
    supported = [str(each) for each in builder.supported_sizes]
    supported += [f"multiples of {base}" for base in builder.supported_multiples]
    where = builder.copies[0].where if builder.copies else builder.where
    evidence = [
        Evidence("kernel block", size, where, f" of {builder.name}"),
        Evidence("supported", ", ".join(supported), builder.where),
    ]
    audit.report("kernel-block-supported", evidence, f"{builder.backend} has no kernel for that size.", group)
