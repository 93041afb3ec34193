"""Attention within fixed chunks of positions, as in Llama 4."""

from pytest_kvguard.kinds.kind import Kind

KIND = Kind(
    name="chunked-local",
    classes=("ChunkedLocalAttentionManager", "ChunkedLocalAttentionSpec"),
    span_attribute="attention_chunk_size",
    first_read=lambda position, chunk: position // chunk * chunk,
    event_labels=("chunked",),
)
