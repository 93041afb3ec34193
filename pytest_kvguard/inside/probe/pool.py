"""Sizes the KV pool at start-up, by offering vLLM's planner less memory."""

import bisect
import copy
import logging
import math
from collections.abc import Callable
from typing import Any

from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.domain.spec import FITTED_LENGTH
from pytest_kvguard.support.journal import ProbeConfig
from pytest_kvguard.support.patching import around, need

# The first of what either returns is a config with the number of blocks.
_PLANNER, _OLDER_PLANNER = "plan_kv_cache", "get_kv_cache_configs"
_SECOND_FIT = "finalize_extensible_kv_cache"


def has_second_fit() -> bool:
    from vllm.v1.engine import core

    return hasattr(core, _SECOND_FIT)


def install(config: ProbeConfig) -> None:
    from vllm.v1.engine import core

    def plan(
        original: Callable[..., Any], vllm_config: Any, layers: Any, memory: list[int], *rest: Any
    ) -> Any:
        specs = [getattr(layer, "spec", layer) for layer in layers[0].values()]
        block = max(need(spec, "block_size") for spec in specs)
        token_bytes = sum(need(spec, "page_size_bytes") / spec.block_size for spec in specs)
        own_length = vllm_config.model_config.max_model_len

        def trial(budget: int) -> tuple[int, int]:
            return _try_plan(
                vllm_config, lambda scratch: original(scratch, layers, [budget] * len(memory), *rest)
            )

        def least_memory(length: int) -> int:
            # The search asks vLLM, because what a length costs depends on the model and the release.
            unit = min(spec.page_size_bytes for spec in specs) // 4 or 1
            budgets = range(unit, int(token_bytes * 4 * (length + 4 * block)), unit)
            index = bisect.bisect_left(budgets, length, key=lambda budget: trial(budget)[0])
            return budgets[min(index, len(budgets) - 1)]

        if config.fit:
            length = config.fit_length or _default_length(block, own_length)
            ceiling = least_memory(min(length, own_length))
            if length >= own_length or trial(ceiling)[0] >= own_length:
                raise SetupError(_why_no_fit(config.fit_length, block, own_length))
            if config.refit:
                _limit_second_fit(core, blocks=trial(ceiling)[1])
                ceiling = least_memory(min(2 * length, (length + own_length) // 2))
        else:
            spare = (config.spare_tokens or 0) + (config.spare_blocks + 4) * block
            ceiling = math.ceil(token_bytes * (own_length + spare))
        return original(vllm_config, layers, [min(available, ceiling) for available in memory], *rest)

    if config.fit or config.spare_tokens is not None:
        around(core, _PLANNER if hasattr(core, _PLANNER) else _OLDER_PLANNER, plan)


def _default_length(block: int, own_length: int) -> int:
    """An even number of blocks near FITTED_LENGTH, or one block where two make the model's own length."""
    pairs = max(min(FITTED_LENGTH, own_length // 2) // (2 * block), 1)
    return 2 * block * pairs if 2 * block * pairs < own_length else block


def _why_no_fit(named: int | None, block: int, own_length: int) -> str:
    longest = (own_length - 1) // block * block
    if (length := named or _default_length(block, own_length)) <= longest:
        return (
            f"Auto-fit has nothing to shrink: the memory for {length} tokens also holds the model's own "
            f"length, {own_length}, as it does where every layer has a window. Use the length `reduced`."
        )
    if not longest:
        return (
            f"Auto-fit has nothing to shrink: one block of {block} tokens holds the model's own length, "
            f"{own_length}. Use a smaller block size."
        )
    return (
        f"Cannot fit down to {named or block}: in whole blocks of {block}, that is no shorter than the "
        f"model's own length, {own_length}. Name a shorter one, of {longest} at most."
    )


def _try_plan(vllm_config: Any, plan: Callable[[Any], Any]) -> tuple[int, int]:
    """The length and block count that a plan leads to, leaving the real config as it is."""
    scratch = copy.copy(vllm_config)
    scratch.model_config = copy.copy(vllm_config.model_config)
    scratch.cache_config = copy.copy(vllm_config.cache_config)
    logging.disable(logging.WARNING)
    try:
        blocks = plan(scratch)[0].num_blocks
    except ValueError:
        return 0, 0
    finally:
        logging.disable(logging.NOTSET)
    return scratch.model_config.max_model_len, blocks


def _limit_second_fit(core: Any, blocks: int) -> None:
    def finalize(original: Callable[..., Any], *args: Any) -> Any:
        *others, measurements = args
        lowered = [
            each._replace(num_kv_blocks=min(need(each, "num_kv_blocks"), blocks)) for each in measurements
        ]
        return original(*others, lowered)

    around(core, _SECOND_FIT, finalize)
