"""Parallelism: the fewest ranks that still split the cache in each way that the line does."""

import math
import re
from typing import Any

from pytest_kvguard.domain.spec import NIXL_CONNECTORS, REPLICAS
from pytest_kvguard.matrix.deployment import drafters
from pytest_kvguard.matrix.deployment.sheet import Sheet
from pytest_kvguard.models.spec import ModelSpec
from pytest_kvguard.models.twins import shrink
from pytest_kvguard.support import installation

MOST_RANKS = 4
OLDEST_WITH_REPLICAS = "0.35"  # its offline engine joins each step that schedules nothing with a dummy one
_TOO_MANY = f"its twin would need more than {MOST_RANKS} ranks; check it on a line with less parallelism"
_TP, _PP, _DP = "tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"
_DCP, _PCP = "decode_context_parallel_size", "prefill_context_parallel_size"
_NEED_REPLICAS = re.compile(r"enable_(dbo|elastic_ep)|ubatch_size")
_TUNE_REPLICAS = re.compile(r"(dbo|elastic_ep)_.*|dp_sync_interval|all2all_backend")


def has_experts(config: dict[str, Any]) -> bool:
    return any("expert" in key and value for key, value in shrink.text_part(config).items())


def scale_replicas(sheet: Sheet, config: dict[str, Any], is_twin: bool) -> None:
    if sheet.get(_DP, 1) <= 1:
        return
    if not has_experts(config):
        sheet.leave_to_kvguard(_DP, "1, since a dense model's replicas are independent")
        return
    if obstacle := _obstacle_to_replicas(sheet, is_twin):
        sheet.gap(_DP, obstacle)
    else:
        sheet.scale(_DP, REPLICAS)
    for name in list(sheet.engine):
        if _NEED_REPLICAS.fullmatch(name) and sheet.get(name):
            sheet.gap(name, "kvguard steps replicas itself, and cannot do that with this")
        elif _TUNE_REPLICAS.fullmatch(name):
            sheet.ignore(name, "it changes how replicas talk, and not their caches")


def _obstacle_to_replicas(sheet: Sheet, is_twin: bool) -> str | None:
    if installation.is_before(OLDEST_WITH_REPLICAS):
        return f"kvguard steps replicas only from vLLM {OLDEST_WITH_REPLICAS} on"
    if sheet.get(("kv_transfer_config", "kv_connector")) in NIXL_CONNECTORS:
        return "kvguard runs replicas or a prefiller, but not both; check it on a line with no connector"
    if not is_twin and sheet.get(_DP) > REPLICAS:
        return f"kvguard steps {REPLICAS} replicas at most"
    if is_twin and math.prod(min(sheet.get(name, 1), 2) for name in (_TP, _PP, _PCP)) * REPLICAS > MOST_RANKS:
        return _TOO_MANY
    return None


def scale(sheet: Sheet, model: ModelSpec) -> None:
    tensor, pipeline, prefill = (min(sheet.get(name, 1), 2) for name in (_TP, _PP, _PCP))
    has_own_ranks = sheet.get(_DCP, 1) > sheet.get(_PCP, 1)  # or it spans just the prefill's ranks
    if tensor * pipeline * prefill > MOST_RANKS:
        sheet.gap(_PCP, _TOO_MANY)
        prefill, has_own_ranks = 1, True

    decode = min(sheet.get(_DCP, 1), 2)
    if decode > 1 and has_own_ranks:
        needed = 2 * _kv_heads(model)  # positions are split among the ranks that hold the same head
        if needed * pipeline * prefill * sheet.get(_DP, 1) > MOST_RANKS or (prefill > 1 and needed > 2):
            sheet.gap(_DCP, _TOO_MANY)
            decode = 1
        else:
            tensor, decode = needed, 2 * prefill
    for name, size in ((_TP, tensor), (_PP, pipeline), (_PCP, prefill), (_DCP, decode)):
        sheet.scale(name, size)
    sheet.cap((drafters.CONFIG, "draft_tensor_parallel_size"), tensor)
    sheet.cap((drafters.CONFIG, "draft_decode_context_parallel_size"), decode)


def _kv_heads(model: ModelSpec) -> int:
    if model.has_latent_cache:
        return 1
    config = shrink.text_part(shrink.shrink(model.twin_of, dict)) if model.is_twin else model.config
    return int(config.get("num_key_value_heads") or config.get("num_attention_heads") or 2)
