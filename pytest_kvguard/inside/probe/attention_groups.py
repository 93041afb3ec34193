"""A worker's attention groups, and which of them the ledger sets out to follow."""

from dataclasses import dataclass, field
from typing import Any

from pytest_kvguard import kinds
from pytest_kvguard.domain.snapshot import Group, State
from pytest_kvguard.inside.ledger.operations import AttentionGroup, Shard
from pytest_kvguard.inside.probe import builder_sizes, cache_views, groups, states
from pytest_kvguard.inside.probe.slot_bytes import SlotBytes
from pytest_kvguard.inside.probe.states import Views
from pytest_kvguard.support.event_log import line_of
from pytest_kvguard.support.patching import need

_DRAFTS_ONE_BY_ONE = ("mtp", "eagle", "eagle3", "draft_model")
DRAFTS_AT_ONCE = "dflash"
_OF_SPLIT_PREFILLS = "the ledger does not follow a prefill that is split between ranks"


class _UnfollowedError(Exception):
    """Says why."""


@dataclass(frozen=True)
class Followed:
    """An attention group that the ledger follows, with vLLM's side of it."""

    group: AttentionGroup
    builder: Any
    layers: list[str]  # the target model's, or else the drafter's
    writers: list[str]  # those of them that have a cache of their own
    may_write_through_metadata: bool
    states: list[Views] = field(default_factory=list)  # of a state group
    memory: SlotBytes | None = None  # of the writers, if there are any and their bytes can be found


@dataclass
class Survey:
    """What the ledger can follow on one rank. Of an unfollowed KV group it may still follow a part."""

    followed: list[Followed] = field(default_factory=list)
    unfollowed: dict[int, str] = field(default_factory=dict)  # by KV group, with the reason
    has_some_experts: bool = False
    splits_prefills: bool = False  # between ranks
    drafting: list[Followed] = field(default_factory=list)  # the drafter's, if it can follow them all
    unfollowed_drafter: str | None = None


def survey(worker: Any, state: State) -> Survey:
    runner, layers = worker.model_runner, groups.layers(worker.vllm_config)
    targets = _target_layers(worker, layers)
    found = Survey(has_some_experts=any(map(_has_some_experts, need(runner, "get_model")().modules())))
    if getattr(worker.vllm_config.parallel_config, "prefill_context_parallel_size", 1) > 1:
        found.unfollowed = {group.index: _OF_SPLIT_PREFILLS for group in state.groups}
        found.splits_prefills, found.unfollowed_drafter = True, _OF_SPLIT_PREFILLS
        return found
    try:
        found.drafting = _drafters(worker, state, {name: layers[name] for name in layers.keys() - targets})
    except _UnfollowedError as error:
        found.unfollowed_drafter = str(error)
    for group in state.groups:
        names = need(need(runner, "kv_cache_config.kv_cache_groups")[group.index], "layer_names")
        own = [name for name in names if name in layers]  # a pipeline stage may have none
        if own and targets.isdisjoint(own):
            if found.unfollowed_drafter:
                found.unfollowed[group.index] = (
                    f"it holds only a drafter's layers, and {found.unfollowed_drafter}"
                )
            continue
        without_builder = targets.intersection(own)
        for where, index, attention, builder in groups.builders(runner):
            served = [name for name in attention.layer_names if name in targets]
            if index != group.index or not served:
                continue
            without_builder -= set(served)
            if reason := _why_unfollowed(group, attention):
                found.unfollowed[index] = reason
                continue
            chunk, shard = groups.chunk_of(layers[served[0]]), _shard(worker.vllm_config, group)
            described = _describe(where, attention, group, state, layers[served[0]], chunk, shard)
            if group.holds_state:
                if parts := states.views([layers[name] for name in served], group.draft_blocks):
                    found.followed.append(Followed(described, builder, served, [], False, parts))
                else:
                    found.unfollowed[index] = "its state is more than convolutions and a recurrence"
                continue
            writers = {name: layers[name] for name in served if not _shares_cache(layers[name])}
            try:
                memory = SlotBytes(described, attention, writers, worker.vllm_config) if writers else None
            except cache_views.UnreadableCacheError as error:
                memory = None
                found.unfollowed[index] = f"kvguard cannot find a slot's bytes in its cache: {error}"
            followed = Followed(
                group=described,
                builder=builder,
                layers=served,
                writers=list(writers),
                memory=memory,
                may_write_through_metadata=getattr(
                    attention.backend, "forward_includes_kv_cache_update", True
                ),
            )
            found.followed.append(followed)
        if without_builder:
            reason = f"the probe finds no metadata builder for its layer {min(without_builder)}"
            found.unfollowed.setdefault(group.index, reason)
    return found


def _drafters(worker: Any, state: State, layers: dict[str, Any]) -> list[Followed]:
    """`layers` are all but the target's. Those that are in no attention group have no cache."""
    config, found = worker.vllm_config, []
    by_index = {group.index: group for group in state.groups}
    for where, index, attention, builder in groups.builders(worker.model_runner):
        served = {name: layers[name] for name in attention.layer_names if name in layers}
        if not served or index not in by_index:
            continue
        group = by_index[index]
        _require_followable(need(config, "speculative_config"), group, attention, served)
        layer, shard = next(iter(served.values())), _shard(config, group)
        described = _describe(f"{where}, the drafter's", attention, group, state, layer, 0, shard)
        try:
            memory = SlotBytes(described, attention, served, config)
        except cache_views.UnreadableCacheError as error:
            raise _UnfollowedError(
                f"kvguard cannot find a slot's bytes in the drafter's cache: {error}"
            ) from None
        found.append(Followed(described, builder, list(served), list(served), False, memory=memory))
    return found


def _require_followable(speculation: Any, group: Group, attention: Any, served: dict[str, Any]) -> None:
    method = need(speculation, "method")
    if method == DRAFTS_AT_ONCE:
        if group.context_parallel > 1:
            raise _UnfollowedError(
                f"the ledger does not follow {method} on a cache that is split between ranks"
            )
    elif method not in _DRAFTS_ONE_BY_ONE or getattr(speculation, "parallel_drafting", False):
        raise _UnfollowedError(
            f"the ledger follows only {DRAFTS_AT_ONCE} and drafters that draft one by one, unlike {method}"
        )
    if method == "mtp" and len(served) > 1:
        raise _UnfollowedError("the ledger does not follow a drafter that has another layer for each draft")
    if group.holds_state or any(groups.chunk_of(each) or _shares_cache(each) for each in served.values()):
        raise _UnfollowedError(
            "the ledger does not follow a drafter with states, chunks or the target's cache"
        )
    if reason := _why_unfollowed(group, attention):
        raise _UnfollowedError(f"the ledger cannot follow the drafter's group: {reason}")


def _shard(config: Any, group: Group) -> Shard:
    from vllm.distributed import get_dcp_group

    if group.context_parallel == 1:
        return Shard()
    run = need(config, "parallel_config.cp_kv_cache_interleave_size")
    return Shard(get_dcp_group().rank_in_group, group.context_parallel, run)


def _describe(
    where: str, attention: Any, group: Group, state: State, layer: Any, chunk: int, shard: Shard
) -> AttentionGroup:
    # The tensor decides which slot a table entry leads to, whatever the builder believes.
    kernel_block_size = next(
        (cache.tokens_per_block for cache in group.caches if cache.layer in attention.layer_names),
        group.kernel_block_size,
    )
    packed_stride = getattr(attention, "kernel_block_stride", 0)
    return AttentionGroup(
        where=where,
        backend=builder_sizes.backend_name(attention.backend),
        kv_group=group.index,
        kind=group.kind,
        span=group.span,
        num_blocks=state.num_blocks or 0,
        block_size=group.block_size,
        kernel_block_size=kernel_block_size,
        kernel_block_stride=packed_stride or max(group.block_size // kernel_block_size, 1),
        chunk=chunk,
        shard=shard,
        writer_lines=_writer_lines(layer),
    )


def _writer_lines(layer: Any) -> tuple[str, ...]:
    owner = getattr(layer, "impl", layer)
    return line_of(getattr(owner, "do_kv_cache_update", None) or getattr(owner, "forward", None))


def _why_unfollowed(group: Group, attention: Any) -> str | None:
    if group.kind not in kinds.KINDS:
        return kinds.why_unknown(group.kind)
    if group.holds_state:
        return None
    if cache_views.tokens_per_row(attention.kv_cache_spec) != 1:
        return "its cache is compressed, and the ledger follows only one token to a slot"
    return None


def _target_layers(worker: Any, layers: dict[str, Any]) -> set[str]:
    if worker.vllm_config.speculative_config is None:
        return set(layers)
    modules = {id(module) for module in need(worker, "model_runner.get_model")().modules()}
    return {name for name, layer in layers.items() if id(layer) in modules}


def _has_some_experts(module: Any) -> bool:
    config = getattr(module, "moe_config", None)
    return bool(getattr(config, "num_local_experts", 0) < getattr(config, "num_experts", 0))


def _shares_cache(layer: Any) -> bool:
    return bool(getattr(layer, "kv_sharing_target_layer_name", None))
