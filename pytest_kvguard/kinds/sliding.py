"""Attention over the last few positions."""

from pytest_kvguard.kinds.kind import Kind

KIND = Kind(
    name="sliding",
    classes=("SlidingWindowManager", "SlidingWindowSpec"),
    span_attribute="sliding_window",
    first_read=lambda position, window: max(position - window + 1, 0),
    event_labels=("sliding",),
)
