"""Whether steps and batches are small, or of the sizes that servers run."""

from typing import Any

from pytest_kvguard.domain.engine import Built
from pytest_kvguard.domain.result import Skip
from pytest_kvguard.domain.spec import PRODUCTION, EngineSpec
from pytest_kvguard.matrix.axes.axis import Axis, one_of

# Past 2,048 and 128, with room for what a drafter takes of each step.
_LIMITS = {"max_num_batched_tokens": 2304, "max_num_seqs": 136}


def _arguments(scale: str) -> dict[str, Any]:
    return dict(_LIMITS) if scale == PRODUCTION else {}


def _verify(spec: EngineSpec, built: Built) -> str | Skip | None:
    if spec.scale != PRODUCTION:
        return Skip("inapplicable", "no large sizes were asked for")
    for name in _LIMITS:
        asked, found = spec.arguments[name], getattr(built.snapshot, name)
        if asked is not None and found < asked:
            return f"{name} {asked} was asked for, but the worker has {found}."
    return None


AXIS = Axis(
    name="scale",
    default="small",
    parse=one_of("small", PRODUCTION),
    label=str,
    arguments=_arguments,
    verify=_verify,
)
