"""Speculative decoding. A suite's `speculative_config` adds to what the axis sets."""

from pytest_kvguard.domain.engine import Built
from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.domain.result import Skip
from pytest_kvguard.domain.spec import EngineSpec
from pytest_kvguard.matrix.axes.axis import Axis, one_of
from pytest_kvguard.models import drafters, families

_CONFIGS = {
    "ngram": {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 2, "prompt_lookup_max": 3},
    "ngram_gpu": {
        "method": "ngram_gpu",
        "num_speculative_tokens": 3,
        "prompt_lookup_min": 2,
        "prompt_lookup_max": 3,
    },
    "mtp": {"method": "mtp", "num_speculative_tokens": 2},
    **{method: {"method": method, "num_speculative_tokens": 3} for method in drafters.METHODS},
}


def _verify(spec: EngineSpec, built: Built) -> str | Skip | None:
    asked, resolved = spec.speculative_config, built.resolved
    if not asked:
        return f"No speculation was asked for, but {resolved.drafter} drafts." if resolved.drafter else None
    method = str(asked.get("method", ""))
    is_ngram_on_gpu = (spec.speculation, method) == ("ngram", "ngram_gpu")  # as older suites ask for it
    if spec.speculation not in ("none", _family(method)) and not is_ngram_on_gpu:
        raise SetupError(
            f"speculation is {spec.speculation}, but the engine's arguments ask for {method}. "
            "Leave one of them out."
        )
    if not resolved.drafter:
        return "Speculation was asked for, but vLLM has no drafter."
    built_method = resolved.config.get("speculative_config.method", resolved.drafter)
    if method and _family(method) != _family(built_method):
        problem = f"{method} was asked for, but {built_method} drafts"
        if families.describe(spec.model).is_trusted:
            return f"{problem}."
        return Skip("gap", f"{problem}, which vLLM may have taken from the draft model; ask for that")
    count = asked.get("num_speculative_tokens")
    if count is not None and resolved.drafts != count:
        return f"{count} drafts a step were asked for, but vLLM makes {resolved.drafts}."
    return None


def _family(method: str) -> str:
    """vLLM calls each model's own kind of MTP, such as qwen3_next_mtp, plain mtp, and [ngram] plain ngram."""
    return "mtp" if method.endswith("_mtp") else method.strip("[]")


AXIS = Axis(
    name="speculation",
    default="none",
    parse=one_of("none", *_CONFIGS),
    label=str,
    arguments=lambda name: {"speculative_config": _CONFIGS[name]} if name in _CONFIGS else {},
    verify=_verify,
)
