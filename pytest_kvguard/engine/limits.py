"""Engines that kvguard cannot run, or that this release does not offer. vLLM is blamed for neither."""

import importlib.util

from pytest_kvguard.domain.errors import NotRunError, SetupError
from pytest_kvguard.domain.spec import REPLICAS, EngineSpec
from pytest_kvguard.matrix.axes import core
from pytest_kvguard.matrix.deployment import ranks
from pytest_kvguard.models import families
from pytest_kvguard.support import installation

LACKS_NIXL = "NixlConnector needs the NIXL library. Install kvguard with its extra `nixl`."
# A release that cannot grow its cache need not be told not to.
_SO_WITHOUT_THE_SETTING = (("enable_extensible_kv_cache", False),)


def require_startable(spec: EngineSpec) -> None:
    size = spec.engine.get("data_parallel_size", 1)
    if size != 1 and (problem := _problem_with_replicas(spec)):
        raise SetupError(f"data_parallel_size is {size}, {problem}.")


def require_offered(spec: EngineSpec) -> None:
    model = families.describe(spec.model)
    if spec.runner not in ("auto", *installation.runners()):
        raise NotRunError(f"this vLLM has no {spec.runner} runner")
    is_unknown = spec.backend not in ("auto", *(installation.backends() or [spec.backend]))
    if is_unknown and not installation.may_have_other_backends():
        raise NotRunError(f"this vLLM has no backend {spec.backend}")
    if installation.is_before(model.oldest_release):
        raise NotRunError(f"{spec.model} needs vLLM {model.oldest_release} or later")
    for name in newer_settings(spec):
        if (name, spec.engine[name]) not in _SO_WITHOUT_THE_SETTING:
            raise NotRunError(f"this vLLM has no setting {name}")
    has_interval = spec.engine.get("prefix_cache_retention_interval")
    if has_interval and model.has_state and not installation.is_before("0.36"):
        raise NotRunError("from 0.36 on, vLLM keeps no states at a prefix_cache_retention_interval")


def newer_settings(spec: EngineSpec) -> list[str]:
    """Those that this release is too old for. A case that is offered does without them."""
    return [name for name in spec.engine if installation.predates_setting(name)]


def _problem_with_replicas(spec: EngineSpec) -> str | None:
    if spec.replicas != REPLICAS:
        return f"and kvguard steps {REPLICAS} replicas at most. Ask for that many"
    model = families.describe(spec.model)
    if model.is_generated and not ranks.has_experts(model.twin_of if model.is_twin else model.config):
        return "but a dense model's replicas are independent engines. Leave it out"
    if core.is_separate(spec):
        return 'and kvguard steps replicas itself, which needs core = "shared"'
    if spec.hands_over:
        return "and kvguard runs replicas or a prefiller, but not both. Check each in a case of its own"
    if installation.is_before(ranks.OLDEST_WITH_REPLICAS):
        return f"and kvguard steps replicas only from vLLM {ranks.OLDEST_WITH_REPLICAS} on. Leave it out"
    return None


def has_nixl() -> bool:
    return importlib.util.find_spec("nixl") is not None


def require_libraries(spec: EngineSpec) -> None:
    if spec.uses_nixl and not has_nixl():
        raise SetupError(LACKS_NIXL)
