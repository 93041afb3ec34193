"""A multimodal model is served with images, unless its line turns them off."""

from pytest_kvguard.matrix.deployment.sheet import Sheet
from pytest_kvguard.models.spec import ModelSpec
from pytest_kvguard.models.twins import vision

_LIMITS, _TEXT_ONLY = "limit_mm_per_prompt", "language_model_only"
_SIZES = (_LIMITS, "mm_processor_kwargs", "encoder_cache_size", "max_num_encoder_input_tokens")


def scale(sheet: Sheet, twin: ModelSpec) -> None:
    if not twin.is_multimodal_twin or sheet.get(_TEXT_ONLY):
        return
    limit = sheet.get((_LIMITS, "image"))
    if isinstance(limit, dict):
        limit = limit.get("count")
    are_sent = limit != 0 and vision.family_of(twin.twin_of) is not None
    if limit and not are_sent:
        sheet.gap(_LIMITS, "kvguard cannot make images for this model")
    for name in _SIZES:
        sheet.leave_to_kvguard(name, "the twin's small images" if are_sent else "text alone")
    if are_sent:
        sheet.engine[_TEXT_ONLY] = False
    else:
        sheet.scale_default((_TEXT_ONLY,), True)
