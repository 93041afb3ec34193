"""A case's own engine arguments are part of its id too, so those that shape a schedule are verified."""

from typing import Any

from pytest_kvguard.domain.engine import Built
from pytest_kvguard.domain.result import Skip
from pytest_kvguard.domain.spec import EngineSpec
from pytest_kvguard.models import families

NAME = "engine"
IN_CONFIG = {
    "async_scheduling": "scheduler_config.async_scheduling",
    "disable_hybrid_kv_cache_manager": "scheduler_config.disable_hybrid_kv_cache_manager",
    "long_prefill_token_threshold": "scheduler_config.long_prefill_token_threshold",
}


def verify(spec: EngineSpec, built: Built) -> str | Skip | None:
    state, resolved = built.snapshot, built.resolved
    found: dict[str, Any] = {
        "enable_prefix_caching": resolved.prefix_caching,
        "enable_chunked_prefill": resolved.chunked_prefill,
        "scheduling_policy": "priority" if resolved.priorities else "fcfs",
        "max_num_seqs": state.max_num_seqs,
        "max_num_batched_tokens": state.max_num_batched_tokens,
        "num_gpu_blocks_override": state.num_blocks,
    }
    asked = {name: spec.engine[name] for name in (*found, *IN_CONFIG) if spec.engine.get(name) is not None}
    if not asked:
        return Skip("inapplicable", "it names no setting of the scheduler")
    found |= {name: resolved.config[place] for name, place in IN_CONFIG.items() if place in resolved.config}
    # vLLM also takes a number or a switch that is written as text.
    problems = [
        f"{name} = {value} was asked for, but vLLM has {found[name]}"
        for name, value in asked.items()
        if name in found and found[name] != value and str(found[name]).lower() != str(value).lower()
    ]
    if not problems:
        missing = [IN_CONFIG[name] for name in asked if name not in found]
        return Skip("gap", f"this vLLM's config has no {' or '.join(missing)}") if missing else None
    if families.describe(spec.model).is_trusted:
        return ".\n".join(problems) + "."
    return Skip("gap", f"{'; '.join(problems)}, perhaps for this model's sake; ask for that")
