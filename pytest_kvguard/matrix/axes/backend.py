"""The attention backend."""

import re
from typing import Any

from pytest_kvguard.domain.engine import Built
from pytest_kvguard.domain.result import Skip
from pytest_kvguard.domain.spec import EngineSpec
from pytest_kvguard.matrix.axes.axis import LEFT_TO_VLLM, Axis

_KINDS = {"full_attention": "full", "sliding_window": "sliding"}  # by vLLM's names for them


def _parse(value: Any) -> str:
    name = str(value).strip().upper()
    if not re.fullmatch(r"[A-Z][A-Z0-9_]*", name):
        raise ValueError(f"{value!r} is not a backend; use one of vLLM's names, such as FLASH_ATTN, or auto")
    return "auto" if name == "AUTO" else name


def _verify_by_kind(asked: dict[str, Any], built: Built) -> str | Skip | None:
    compared = set()
    by_kind = {_KINDS[kind]: _parse(name) for kind, name in asked.items() if kind in _KINDS}
    for group in (group for state in built.snapshot.ranks for group in state.groups):
        ran = {builder.backend for builder in group.builders if builder.is_selectable and not builder.drafts}
        if not (due := by_kind.get(group.kind)) or not ran:
            continue
        compared.add(group.kind)
        if due not in ran:
            return f"{due} was asked for group {group.index}, but {' and '.join(sorted(ran))} ran."
    return None if len(compared) == len(asked) else LEFT_TO_VLLM


def _verify(spec: EngineSpec, built: Built) -> str | Skip | None:
    attention = spec.engine.get("attention_config")
    if spec.backend == "auto" and isinstance(attention, dict) and attention.get("backend_per_kind"):
        return _verify_by_kind(attention["backend_per_kind"], built)
    if spec.backend == "auto":
        return LEFT_TO_VLLM
    for state in built.snapshot.ranks:
        if state.backends != [spec.backend]:
            return f"{spec.backend} was asked for, but {' and '.join(state.backends) or 'no backend'} ran."
    return None


AXIS = Axis(
    name="backend",
    default="auto",
    parse=_parse,
    label=str,
    is_always_in_id=True,
    arguments=lambda name: {} if name == "auto" else {"attention_backend": name},
    owns=("attention_backend",),
    verify=_verify,
)
