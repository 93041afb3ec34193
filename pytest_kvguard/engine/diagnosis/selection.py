"""Whether vLLM cleanly turned down a backend or a block size that the case asked for."""

import re

from pytest_kvguard.domain.spec import EngineSpec
from pytest_kvguard.support import installation
from pytest_kvguard.support.raised import Raised

# The functions in which vLLM decides whether a backend serves a configuration.
_SELECTION = (
    "get_attn_backend_cls",
    "get_mla_prefill_backend",
    "get_mla_prefill_backend_cls",
    "select_common_block_size",
    "update_block_size_for_backend",
)
_CONNECTORS = "vllm.distributed.kv_transfer."
_CONNECTOR_REFUSALS = ("AssertionError", "NotImplementedError", "RuntimeError", "ValueError")
_RUNNER_LACKS = re.compile(r"Model Runner V\d does not yet support: [^\[\n]+")
_CANNOT_SPLIT = re.compile(r"blocks? cannot be split into")
_ABOUT_BLOCK_SIZE = re.compile(
    r"block[ _-]size (not supported|for)|no supported|cannot be split|Aligned KV cache block"
)
# vLLM lists these among its reasons, although they say nothing of the configuration.
_EXCEPTION_AS_REASON = re.compile(r"\b[A-Z]\w*Error\b")
_LACK_AS_REASON = re.compile(r"dependencies not available|is not installed|_C is not available")


def was_selecting(raised: Raised) -> bool:
    return raised.passed_through(*_SELECTION) or bool(_CANNOT_SPLIT.search(raised.message))


def refusal(spec: EngineSpec, raised: Raised) -> str | None:
    """vLLM's reason, if the selection code itself raised it on purpose, and for no fault of its own."""
    if not raised.is_a("ValueError") or not all(link.is_deliberate for link in (raised, *raised.causes)):
        return None
    if not _is_from_selection_code(raised) or _EXCEPTION_AS_REASON.search(raised.message):
        return None
    if lacks_library(raised) or is_about_own_block_size(spec, raised):
        return None
    return " ".join(raised.message.split())


def connector_refusal(raised: Raised) -> str | None:
    """The reason, if one of vLLM's connectors gave one on purpose. NIXL's asserts what it supports."""
    is_clean = raised.is_deliberate and raised.types[0] in _CONNECTOR_REFUSALS
    if not is_clean or not raised.frames[-1].module.startswith(_CONNECTORS):
        return None
    return " ".join(raised.message.split()) or None


def runner_lack(spec: EngineSpec, raised: Raised) -> str | None:
    """What the runner that the case names cannot do yet, where vLLM has another and would take that."""
    is_a_choice = spec.runner != "auto" and len(installation.runners()) > 1
    lack = _RUNNER_LACKS.search(raised.message)
    return lack[0].strip() if is_a_choice and lack else None


def _is_from_selection_code(raised: Raised) -> bool:
    """A helper in the same module counts. The backend that is being asked does not."""
    modules = {frame.module for frame in raised.frames if frame.function in _SELECTION}
    return raised.frames[-1].module in modules or bool(_CANNOT_SPLIT.search(raised.message))


def lacks_library(raised: Raised) -> bool:
    """Whether a library that is missing here is all that stood in some backend's way."""
    lists_of_reasons = re.findall(r"\[([^\[\]]*)\]", raised.message)
    return was_selecting(raised) and any(
        _LACK_AS_REASON.search(reasons) and "not supported" not in reasons for reasons in lists_of_reasons
    )


def is_about_own_block_size(spec: EngineSpec, raised: Raised) -> bool:
    """vLLM turned down a size that it chose itself, as in vllm#24692."""
    is_about_size = was_selecting(raised) and bool(_ABOUT_BLOCK_SIZE.search(raised.message))
    return is_about_size and spec.block_size is None
