"""Engines that cannot be started or run, for a reason that is no bug in vLLM."""

import difflib
from typing import Any

from pytest_kvguard.domain.errors import NotRunError, SetupError
from pytest_kvguard.support import installation


def explain_small_steps(arguments: dict[str, Any], error: Exception) -> None:
    """Some models refuse to start with steps as small as kvguard's default."""
    size = arguments.get("max_num_batched_tokens")
    if size and "max_num_batched_tokens" in str(error):
        raise SetupError(
            f"vLLM does not take steps of {size} tokens for this model. Set a larger "
            f"max_num_batched_tokens in a TOML suite's engine table. It says:\n{error}"
        ) from None


def require_left_to_right(model_config: Any) -> None:
    if getattr(model_config, "is_diffusion", False):
        raise SetupError(
            "This is a diffusion model, which rewrites its tokens. kvguard's workloads and ledger expect "
            "one token after another, so only the geometry check applies."
        )


def require_backend(name: str | None) -> None:
    """pytest's side knows only the names that vLLM itself has."""
    from vllm.platforms import current_platform  # noqa: F401  (a platform's plugin registers as it is found)
    from vllm.plugins import load_general_plugins
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    load_general_plugins()
    if name and name not in AttentionBackendEnum.__members__:
        lack = f"this vLLM has no backend {name}, and no plugin registers one"
        if name in installation.NEWER_BACKENDS:
            raise NotRunError(lack)
        close = difflib.get_close_matches(name, AttentionBackendEnum.__members__, n=3)
        raise SetupError(f"{lack[0].upper()}{lack[1:]}. Use auto{''.join(f', or {each}' for each in close)}.")


def require_cascade() -> None:
    """vLLM 0.32 removed it, and kept the argument for a while. A fork may have put it back."""
    from vllm.v1.attention.backend import AttentionMetadataBuilder

    if not installation.is_before("0.32") and not hasattr(AttentionMetadataBuilder, "use_cascade_attention"):
        raise NotRunError("this vLLM has no cascade attention")
