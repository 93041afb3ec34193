"""What each kind of KV group must say of itself."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Kind:
    """A group's `span` is how many positions its attention reaches over, or 0 if it has no such limit."""

    name: str
    # vLLM's classes for its manager, or on older releases its spec. A subclass may address otherwise.
    classes: tuple[str, ...]
    span_attribute: str | None = None  # where vLLM keeps the span
    first_read: Callable[[int, int], int]  # the earliest position read, from a query's own and the span
    addresses_tokens: bool = True  # false where a block holds one state, and not a slot for each token
    is_read_only_by_drafts: bool = False  # whose queries lie past all of a request's tokens
    event_labels: tuple[str, ...] = ()  # a KV event's name for it has one of these words, if any

    def widest_read(self, length: int, span: int) -> int:
        """The most positions that one query of a request reads, all of which the pool must hold at once."""
        # A read is widest where the first span ends, or where the request does.
        positions = (min(span or length, length) - 1, length - 1)
        return max(position - self.first_read(position, span) + 1 for position in positions)
