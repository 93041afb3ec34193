"""Which reference suits a case, and how it must round."""

from pytest_kvguard.checks.examination import Examination
from pytest_kvguard.domain.ask import Ask
from pytest_kvguard.domain.engine import Rounding
from pytest_kvguard.domain.schedule import Completion, Logprobs
from pytest_kvguard.models import precision

_PER_TENSOR = ("fp8", "fp8_e4m3")
_FOLLOWED = (*_PER_TENSOR, "fp8_e5m2", "fp8_per_token_head", "int8_per_token_head")
_ROUND_THE_QUERY = {"FLASH_ATTN", "FLASHINFER", "TRITON_ATTN"}


def score(examination: Examination, ask: Ask, completions: list[Completion]) -> list[Logprobs]:
    if examination.compares_with_cold_prefill(ask):
        return examination.engine.prefill(completions)
    if how := rounding(examination):
        return examination.engine.reference(completions, "float32", how)
    return examination.engine.reference(completions)


def rounding(examination: Examination) -> Rounding | None:
    """The axes have verified that the engine's name for its cache is one for what was asked."""
    if not precision.is_cache_quantised(examination.spec):
        return None
    cache = examination.built.resolved.kv_cache_dtype
    rounds_query = cache in _PER_TENSOR and _ROUND_THE_QUERY.issuperset(examination.built.snapshot.backends)
    return Rounding("fp8" if cache == "auto" else cache, rounds_query)


def follows_rounding(examination: Examination) -> bool:
    """Whether the reference rounds the very numbers that the backend does, and in the same way.

    A trained model has scales of its own. MLA's prefill reads its new tokens unrounded.
    """
    model, spec = examination.model, examination.spec
    is_uniform = not model.has_latent_cache and not spec.engine.get("kv_cache_dtype_skip_layers")
    return model.is_generated and is_uniform and examination.built.resolved.kv_cache_dtype in _FOLLOWED
