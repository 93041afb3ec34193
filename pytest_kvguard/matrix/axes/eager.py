"""Whether CUDA graphs are turned off."""

from pytest_kvguard.domain.engine import Built
from pytest_kvguard.domain.result import Skip
from pytest_kvguard.domain.spec import EngineSpec
from pytest_kvguard.matrix.axes.axis import Axis, one_of
from pytest_kvguard.models import families


def _verify(spec: EngineSpec, built: Built) -> str | Skip | None:
    has_graphs = any(state.graphs for state in built.snapshot.ranks)
    if spec.eager:
        return "Eager mode was asked for, but vLLM captures graphs." if has_graphs else None
    if not built.device.virtual and built.device.capability is None:
        return Skip("inapplicable", "CUDA graphs are NVIDIA's")
    if has_graphs:
        return None
    # vLLM turns graphs off for some models and settings, but has no reason to for a plain trusted one.
    if families.describe(spec.model).is_trusted and not spec.engine and not spec.env:
        return "Graphs were asked for, but vLLM's config turns them off."
    mode = spec.compilation.get("cudagraph_mode")
    if mode is not None and str(mode).upper() in ("NONE", "0"):
        return None
    return Skip("gap", "vLLM's config turns graphs off for this model or these settings; set eager = true")


AXIS = Axis(
    name="eager",
    default=False,
    parse=one_of(False, True),
    label=lambda _eager: "eager",
    arguments=lambda eager: {"enforce_eager": eager},
    owns=("enforce_eager",),
    verify=_verify,
)
