"""Where a rule was broken: the request, its slot, and its blocks in the scheduler and the worker."""

from collections.abc import Sequence
from dataclasses import dataclass

from pytest_kvguard.inside.ledger.operations import AttentionGroup, Ints

_COLUMNS_SHOWN = 12


@dataclass(frozen=True)
class Access:
    request: str | None = None
    block: int | None = None
    slot: int | None = None
    source_block: int | None = None  # where what it found there was made, if that is another block
    rows: str = ""


def side_by_side(owned: Sequence[int], row: Ints | None, group: AttentionGroup, block: int | None) -> str:
    """Around their first difference, or else around that block."""
    lists = {"scheduler's blocks": list(owned)}
    if row is not None and not group.chunk:  # whose rows are not requests
        per_block = max(group.block_size // group.kernel_block_size, 1)
        lists["worker's row"] = (row[::per_block][: len(owned)] // group.kernel_block_stride).tolist()
    columns = list(zip(*lists.values(), strict=False))
    telling = [index for index, column in enumerate(columns) if block in column]
    telling = telling or [index for index, column in enumerate(columns) if len(set(column)) > 1]
    middle = telling[0] if telling else len(columns)
    start = max(min(middle - _COLUMNS_SHOWN // 2, len(columns) - _COLUMNS_SHOWN), 0)
    width = max((len(str(each)) for column in columns for each in column), default=1)
    lines = []
    for name, blocks in lists.items():
        shown = " ".join(f"{each:{width}}" for each in blocks[start : start + _COLUMNS_SHOWN])
        before, after = (
            f"(from column {start}) " if start else "",
            " ..." if blocks[start + _COLUMNS_SHOWN :] else "",
        )
        lines.append(f"{name:18}  {before}{shown}{after}")
    if -1 in owned:
        lines.append("(-1 is a block with fewer references than holders.)")
    return "\n".join(lines)
