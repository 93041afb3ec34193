"""A drafter's window, which only its drafts read. A prompt has blocks there for its last positions alone."""

from pytest_kvguard.kinds import sliding
from pytest_kvguard.kinds.kind import Kind

KIND = Kind(
    name="draft-window",
    classes=("DFlashSlidingWindowManager",),
    span_attribute=sliding.KIND.span_attribute,
    first_read=sliding.KIND.first_read,
    is_read_only_by_drafts=True,
)
