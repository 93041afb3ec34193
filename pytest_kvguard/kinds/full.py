"""Attention over the whole context."""

from pytest_kvguard.kinds.kind import Kind

KIND = Kind(
    name="full",
    classes=("FullAttentionManager", "FullAttentionSpec", "MLAAttentionSpec"),
    first_read=lambda _position, _span: 0,
    event_labels=("full", "mla_attention"),
)
