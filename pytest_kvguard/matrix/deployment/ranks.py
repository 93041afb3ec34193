"""Parallelism: the fewest ranks that still split the cache in each way that the line does."""

import re
from typing import Any

from pytest_kvguard.matrix.deployment import drafters
from pytest_kvguard.matrix.deployment.sheet import Sheet
from pytest_kvguard.models.spec import ModelSpec
from pytest_kvguard.models.twins import shrink

MOST_RANKS = 4
_TP, _PP, _DP = "tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"
_DCP, _PCP = "decode_context_parallel_size", "prefill_context_parallel_size"
_NEED_REPLICAS = re.compile(r"enable_(dbo|elastic_ep)|ubatch_size")
_TUNE_REPLICAS = re.compile(r"(dbo|elastic_ep)_.*|dp_sync_interval|all2all_backend")


def has_experts(config: dict[str, Any]) -> bool:
    return any("expert" in key and value for key, value in shrink.text_part(config).items())


def to_one_replica(sheet: Sheet, config: dict[str, Any]) -> None:
    """kvguard steps one engine."""
    if sheet.get(_DP, 1) <= 1:
        return
    if not has_experts(config):
        sheet.leave_to_kvguard(_DP, "1, since a dense model's replicas are independent")
        return
    sheet.gap(_DP, "replicas that share experts step together, and kvguard runs only one")
    for name in list(sheet.engine):
        if _NEED_REPLICAS.fullmatch(name) and sheet.get(name):
            sheet.gap(name, "it needs data parallelism")
        elif _TUNE_REPLICAS.fullmatch(name):
            sheet.ignore(name, "of no use without an argument that is left out")


def scale(sheet: Sheet, model: ModelSpec) -> None:
    tensor, pipeline, prefill = (min(sheet.get(name, 1), 2) for name in (_TP, _PP, _PCP))
    too_many = f"its twin would need more than {MOST_RANKS} ranks; check it on a line with less parallelism"
    has_own_ranks = sheet.get(_DCP, 1) > sheet.get(_PCP, 1)  # or it spans just the prefill's ranks
    if tensor * pipeline * prefill > MOST_RANKS:
        sheet.gap(_PCP, too_many)
        prefill, has_own_ranks = 1, True

    decode = min(sheet.get(_DCP, 1), 2)
    if decode > 1 and has_own_ranks:
        needed = 2 * _kv_heads(model)  # positions are split among the ranks that hold the same head
        if needed * pipeline * prefill > MOST_RANKS or (prefill > 1 and needed > 2):
            sheet.gap(_DCP, too_many)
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
