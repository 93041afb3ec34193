"""Speculation. A twin has its model's own MTP layer. An EAGLE head or a draft model is generated for it."""

from pytest_kvguard.domain.spec import SEARCHING_DRAFTERS
from pytest_kvguard.matrix import axes
from pytest_kvguard.matrix.deployment.sheet import Key, Sheet
from pytest_kvguard.models import drafters as generated

CONFIG = "speculative_config"


def has_second_model(sheet: Sheet, target: str) -> bool:
    return sheet.get(_model_key(sheet), target) not in (target, *SEARCHING_DRAFTERS)


def scale(sheet: Sheet, target: str) -> None:
    method = sheet.get((CONFIG, "method")) or sheet.get("spec_method")
    if has_second_model(sheet, target) and method in generated.METHODS:
        sheet.leave_to_kvguard(
            _model_key(sheet), f"a generated {method} drafter, with layers of kvguard's choice"
        )
    elif has_second_model(sheet, target):
        methods = ", ".join(generated.METHODS)
        reason = (
            f"a drafter is generated only for the methods {methods}; name one, or run the line as written"
        )
        for name in (CONFIG, "spec_model", "spec_method", "spec_tokens"):
            sheet.gap(name, reason)
    elif sheet.get(_model_key(sheet)) == target:
        sheet.leave_to_kvguard(_model_key(sheet), "the twin")


def set_axis(sheet: Sheet) -> None:
    """Only if the line gives all that the axis would, so that the axis adds nothing to the line."""
    config, axis = sheet.table(CONFIG), axes.AXES["speculation"]
    try:
        name = axis.parse(config.get("method"))
    except ValueError:
        return
    added = axis.arguments(name).get(CONFIG)
    if added and added.keys() <= config.keys():
        sheet.axes[axis.name] = name


def _model_key(sheet: Sheet) -> Key:
    return "spec_model" if sheet.get("spec_model") else (CONFIG, "model")
