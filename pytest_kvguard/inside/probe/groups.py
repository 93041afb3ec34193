"""KV groups, with their tensors and metadata builders. Both runners keep these alike."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from pytest_kvguard import kinds
from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.domain.snapshot import Builder, Group, Missing, Table
from pytest_kvguard.inside.probe import builder_sizes, cache_views, runners, state_sizes
from pytest_kvguard.inside.probe.builder_sizes import backend_name
from pytest_kvguard.inside.probe.cache_views import block_axes, tensor_of
from pytest_kvguard.inside.probe.runners import Adapter
from pytest_kvguard.kinds.kind import Kind
from pytest_kvguard.support.patching import need, unrecognised

__all__ = ["backend_name", "block_axes", "tensor_of"]  # an earlier release had these here


class FoundBuilder(NamedTuple):
    where: str
    kv_group: int
    attention: Any  # its attention group
    builder: Any


def with_tables(runner: Any, adapter: Adapter) -> list[int]:
    """The indices of the groups that have a block table."""
    groups = _groups(runner)
    return [index for index, group in enumerate(groups) if _class_name(group) not in adapter.without_table]


def builders(runner: Any) -> Iterator[FoundBuilder]:
    for where, index, attention in _attention_groups(runner):
        for builder in need(attention, "metadata_builders")[:1]:  # the others are its twins, for microbatches
            yield FoundBuilder(where, index, attention, builder)


def layers(config: Any) -> dict[str, Any]:
    return dict(need(config, "compilation_config.static_forward_context"))


def specs(group: Any) -> list[Any]:
    """Of a KV group's layers. An older group has one spec, which may wrap theirs."""
    holder = getattr(group, "kv_cache_spec", group)
    return list(holder.kv_cache_specs.values()) if hasattr(holder, "kv_cache_specs") else [holder]


def kind_of(group: Any) -> Kind | None:
    return kinds.of_class(_class_name(group))


def chunk_of(layer: Any) -> int:
    """The layer says, since with the hybrid manager off its group is a full one."""
    return getattr(layer, "attention_chunk_size", None) or 0


class Reader:
    """Reads one rank's groups. What it expected and did not find is then in `missing`."""

    def __init__(self, runner: Any, config: Any, adapter: Adapter) -> None:
        self.missing: list[Missing] = []
        self._runner, self._config, self._adapter = runner, config, adapter
        self._layers = layers(config)
        self._caches = cache_views.Reader(self._layers, need(runner, "kv_cache_config.num_blocks"))
        self._drafter_modules = drafter_modules(runner, config)

    def read(self, tables: list[Table]) -> list[Group]:
        found = []
        for number, index in enumerate(with_tables(self._runner, self._adapter)):
            table = next((table for table in tables if table.group == index), None)
            if table is None:
                raise unrecognised(f"KV group {index} has no block table")
            group = self._group(index, number, table)
            if group.holds_state:
                self._read_states(group)
            elif group.addresses_tokens:
                self._read_layers(group)
            else:
                # It is a gap whatever is found, and one that can be waived, which an exception cannot.
                with contextlib.suppress(SetupError):
                    self._read_layers(group)
            found.append(group)
        return found

    def _group(self, index: int, table_number: int, table: Table) -> Group:
        own = _groups(self._runner)[index]
        class_name, block_size = _class_name(own), need(own, "block_size", "kv_cache_spec.block_size")
        kind = kinds.of_class(class_name)
        group = Group(
            index=index,
            kind=kind.name if kind else class_name,
            addresses_tokens=kind is not None and kind.addresses_tokens,
            block_size=block_size,
            kernel_block_size=self._adapter.kernel_block_sizes()[table_number],
            table_width=table.width * table.tokens_per_column // block_size,
            context_parallel=self._context_parallel(own),
            has_layers=bool(need(own, "layer_names")),
            copies=self._adapter.block_sizes(table_number),
        )
        if kind and group.holds_state:
            group.draft_blocks = need(_policy(own), "num_speculative_blocks")
            group.context_parallel = 1  # each rank holds the state of all tokens
        if kind and kind.span_attribute:
            group.span = need(_policy(own), kind.span_attribute)
            if kind.span_attribute == "sliding_window":
                group.sliding_window = group.span
        return group

    def _context_parallel(self, own: Any) -> int:
        ranks: int = need(self._config, "parallel_config.decode_context_parallel_size")
        if ranks == 1:
            return 1
        if _is_named_by_spec(own):  # before vLLM 0.31 every group is sharded, and no spec says so
            return ranks if getattr(_spec(own), "dcp_sharded", True) else 1
        return ranks if need(own, "dcp_sharded") else 1

    def _read_layers(self, group: Group) -> None:
        from vllm.v1 import kv_cache_interface

        unseen = set(_groups(self._runner)[group.index].layer_names)
        for where, index, attention in _attention_groups(self._runner):
            if index != group.index:
                continue
            if not group.addresses_tokens:
                spec = need(attention, "kv_cache_spec")
                if not isinstance(spec, need(kv_cache_interface, "AttentionSpec")):
                    continue  # such as a recurrent state, which has no kernel blocks
            for builder in need(attention, "metadata_builders")[:1]:
                group.builders.append(self._builder(group, where, attention, builder))
            unreadable = []
            for name in need(attention, "layer_names"):
                unseen.discard(name)
                try:
                    group.caches.append(self._caches.read(name, attention))
                except cache_views.UnreadableCacheError as error:
                    unreadable.append(str(error))
            self._miss(group, unreadable[:1])
        if unseen:
            self._miss(group, [f"no attention group serves {min(unseen)}"])
        self._read_spans(group)

    def _read_states(self, group: Group) -> None:
        unseen = set(_groups(self._runner)[group.index].layer_names)
        group.copies += state_sizes.block_sizes(self._runner, self._config)
        for where, index, attention, builder in builders(self._runner):
            if index == group.index:
                group.builders.append(state_sizes.builder(where, attention, builder))
                for name in need(attention, "layer_names"):
                    unseen.discard(name)
                    group.caches += self._caches.read_state(name, attention)
        if unseen:
            self._miss(group, [f"no attention group serves {min(unseen)}"])

    def _read_spans(self, group: Group) -> None:
        attribute = kinds.KINDS[group.kind].span_attribute if group.addresses_tokens else None
        if attribute is None:
            return
        for cache in group.caches:
            if hasattr(self._layers[cache.layer], attribute):
                group.layer_spans[cache.layer] = getattr(self._layers[cache.layer], attribute) or 0
            else:
                self._miss(group, [f"{cache.layer} has no {attribute}"])

    def _builder(self, group: Group, where: str, attention: Any, own: Any) -> Builder:
        from vllm.v1.attention.backends.registry import AttentionBackendEnum

        builder, absent = builder_sizes.read(where, attention, own, self._config)
        self._miss(group, absent)
        served = [self._layers.get(name) for name in builder.layers]
        builder.chunk = chunk_of(served[0]) if served else 0
        builder.drafts = all(self._is_drafters(layer) for layer in served)
        # A platform may select a backend that has no name in vLLM. An indexer's cache runs no attention.
        has_attention = any(hasattr(layer, "impl") for layer in served)
        builder.is_selectable = builder.backend in AttentionBackendEnum.__members__ or has_attention

        is_compressed = cache_views.tokens_per_row(attention.kv_cache_spec) != 1
        is_split = builder.kernel_block_size < group.block_size and not is_compressed
        splits = self._adapter.splits_blocks() or builder_sizes.kernel_block_tables(where, attention)
        if is_split and not splits and group.addresses_tokens:
            # The tables' unit is then unknown, and to guess it would blame vLLM.
            raise unrecognised(
                f"{builder.name} takes blocks of {group.block_size} as kernel blocks of "
                f"{builder.kernel_block_size}, but neither its attention group nor the tables split them"
            )
        return builder

    def _is_drafters(self, layer: Any) -> bool:
        """Newer layers say so themselves."""
        return layer in self._drafter_modules or bool(getattr(layer, "is_draft_layer", False))

    def _miss(self, group: Group, reasons: list[str]) -> None:
        self.missing += [Missing(reason=reason, group=group.index) for reason in reasons]


def _groups(runner: Any) -> list[Any]:
    return list(need(runner, "kv_cache_config.kv_cache_groups"))


def _attention_groups(runner: Any) -> Iterator[tuple[str, int, Any]]:
    for index, attention_groups in enumerate(need(runner, "attn_groups")):
        for number, attention in enumerate(attention_groups):
            yield f"runner.attn_groups[{index}][{number}]", index, attention


def _is_named_by_spec(group: Any) -> bool:
    """Until vLLM 0.35 a spec's class says a group's kind. From then on its manager's does."""
    return hasattr(group, "kv_cache_spec") and not hasattr(group, "manager_config")


def _spec(group: Any) -> Any:
    """The group's spec, or the first that it wraps. A wrapper that is not seen through is unknown."""
    return next(iter(specs(group)), group.kv_cache_spec)


def _policy(group: Any) -> Any:
    """Where the group's window, chunk and the like are kept."""
    return _spec(group) if _is_named_by_spec(group) else need(group, "manager_config.params")


def _class_name(group: Any) -> str:
    if _is_named_by_spec(group):
        owner = type(_spec(group))
    else:
        owner = need(group, "manager_cls", "manager_config.manager_cls")
    if any(base.__name__ == owner.__name__ for base in owner.__mro__[1:]):
        return f"{owner.__module__}.{owner.__name__}"  # a subclass under its parent's name
    return owner.__name__


def drafter_modules(runner: Any, config: Any) -> set[Any]:
    """An n-gram drafter has no model. Under graphs a model may be in a wrapper, which passes calls on."""
    model: Any = getattr(runners.drafter(runner, config), "model", None)
    return set(model.modules()) if hasattr(model, "modules") else set()
