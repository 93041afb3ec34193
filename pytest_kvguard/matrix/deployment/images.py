"""A multimodal model is served with images, unless its line turns them off."""

from pytest_kvguard.matrix.deployment.sheet import Sheet
from pytest_kvguard.models.spec import ModelSpec
from pytest_kvguard.models.twins import vision

_LIMITS, _TEXT_ONLY = "limit_mm_per_prompt", "language_model_only"
_SIZES = (_LIMITS, "mm_processor_kwargs", "encoder_cache_size", "max_num_encoder_input_tokens")


def scale(sheet: Sheet, twin: ModelSpec) -> None:
    if not twin.is_multimodal_twin or sheet.get(_TEXT_ONLY):
        return
    limits = {kind: _count(limit) for kind, limit in sheet.table(_LIMITS).items()}
    are_sent = limits.get("image") != 0 and vision.family_of(twin.twin_of) is not None
    for kind, count in limits.items():
        if count and not (kind == "image" and are_sent):
            sheet.gap((_LIMITS, kind), f"kvguard cannot make this model's {kind} inputs")
    for name in _SIZES:
        sheet.leave_to_kvguard(name, "the twin's small images" if are_sent else "text alone")
    if are_sent:
        sheet.engine[_TEXT_ONLY] = False
    else:
        sheet.scale_default((_TEXT_ONLY,), True)


def _count(limit: object) -> object:
    return limit.get("count") if isinstance(limit, dict) else limit
