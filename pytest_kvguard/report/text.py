"""Wording that the terminal and the pages share."""

import re
from collections.abc import Sequence

# They would steer a terminal, and XML forbids most of them.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """Findings and reasons may quote anything that a model or an engine printed."""
    return _CONTROL.sub("\ufffd", text)


def code_span(text: str) -> str:
    """In Markdown, also inside a table."""
    ticks = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " if "`" in text else ""
    return ticks + padding + " ".join(text.split()).replace("|", "\\|") + padding + ticks


def first_line(text: str | None) -> str:
    return (text or "").partition("\n")[0]


def some_of(names: Sequence[str], limit: int | None) -> str:
    """Such as "a, b and 3 more"."""
    if limit is None or len(names) <= limit:
        return ", ".join(names)
    return f"{', '.join(names[:limit])} and {len(names) - limit:,} more"
