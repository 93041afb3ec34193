"""Follows chunked-local attention to the builder beneath it, which is given a row for each chunk."""

from collections.abc import Callable
from typing import Any

from pytest_kvguard.inside.ledger.operations import AttentionGroup
from pytest_kvguard.inside.probe.attention_groups import Followed
from pytest_kvguard.inside.probe.builder_inputs import common_of
from pytest_kvguard.support.patching import around, need


def follow(followed: list[Followed], on_chunks: Callable[[AttentionGroup, Any, Any], None]) -> None:
    """`on_chunks` gets the group, the common metadata of its chunks, and their table."""
    groups = {id(each.builder): each.group for each in followed if each.group.chunk}
    latest: dict[int, Any] = {}  # by the size of a chunk

    def build(original: Callable[..., Any], builder: Any, *args: Any, **kwargs: Any) -> Any:
        if group := groups.get(id(builder)):
            common = common_of(args, kwargs)
            latest[group.chunk] = common
            on_chunks(group, common, need(common, "block_table_tensor"))
        return original(builder, *args, **kwargs)

    def reuse(original: Callable[..., Any], builder: Any, metadata: Any, table: Any, slots: Any) -> Any:
        if (group := groups.get(id(builder))) and group.chunk in latest:
            on_chunks(group, latest[group.chunk], table)
        return original(builder, metadata, table, slots)

    for beneath in {type(each.builder).__mro__[1] for each in followed if each.group.chunk}:
        around(beneath, "build", build)
        if hasattr(beneath, "update_block_table"):
            around(beneath, "update_block_table", reuse)
