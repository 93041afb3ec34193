"""The size of a KV block, in tokens."""

import re
from typing import Any

from pytest_kvguard.domain.engine import Built
from pytest_kvguard.domain.result import Skip
from pytest_kvguard.domain.spec import EngineSpec
from pytest_kvguard.matrix.axes.axis import LEFT_TO_VLLM, Axis
from pytest_kvguard.models import families


def _parse(value: Any) -> int | None:
    text = str(value).strip().lower()
    if value is None or text == "auto":
        return None
    if re.fullmatch(r"[0-9]{1,5}", text) and int(text):
        return int(text)
    raise ValueError(f"{value!r} is not a block size; use a whole number from 1 to 99999, or auto")


def _verify(spec: EngineSpec, built: Built) -> str | Skip | None:
    if spec.block_size is None:
        return LEFT_TO_VLLM
    groups = built.snapshot.groups
    sizes = sorted({group.block_size for group in groups if not group.holds_state})
    if not sizes:
        return Skip("inapplicable", "no group holds tokens")
    if sizes == [spec.block_size]:
        return None
    # A hybrid's blocks grow until a page holds a state, so the size that is asked for is only their unit.
    if any(group.holds_state for group in groups) and all(size % spec.block_size == 0 for size in sizes):
        return None
    # Where layers' pages differ in bytes, vLLM evens them out by making the smaller ones' blocks longer.
    model = families.describe(spec.model)
    may_be_evened = len(groups) > 1 and (model.is_twin or not model.is_generated)
    if may_be_evened and spec.block_size in sizes:
        return None
    problem = f"Block size {spec.block_size} was asked for, but the cache has {' and '.join(map(str, sizes))}"
    if may_be_evened and sizes[0] > spec.block_size:
        return Skip(
            "gap", f"{problem}, which vLLM may need to even out this model's pages; ask for that size"
        )
    return f"{problem}."


AXIS = Axis(
    name="block_size",
    default=None,
    parse=_parse,
    label=lambda size: f"bs{size or 'auto'}",
    is_always_in_id=True,
    arguments=lambda size: {"block_size": size} if size else {},
    owns=("block_size",),
    verify=_verify,
)
