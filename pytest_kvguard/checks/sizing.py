"""What workloads are sized from, and whether one that does not fit is ruled out or is a gap.

Features follow what was asked. An engine that turns one off unasked still gets the workloads, and fails them.
"""

import math

from pytest_kvguard.checks import features
from pytest_kvguard.domain.engine import Built
from pytest_kvguard.domain.schedule import Sizes, Workload
from pytest_kvguard.domain.snapshot import Group
from pytest_kvguard.domain.spec import FITTED_LENGTH, NIXL_CONNECTORS, REDUCED_LENGTH, EngineSpec
from pytest_kvguard.models import drafters, tiny
from pytest_kvguard.models.spec import ModelSpec
from pytest_kvguard.models.twins import vision
from pytest_kvguard.support import installation
from pytest_kvguard.workloads import general
from pytest_kvguard.workloads.builder import Lack, MisfitError

_DEFAULT_PROMPT_LOOKUP = 5  # vLLM's
_LARGEST_USUAL_BLOCK = 128  # that a backend picks when the size is left to it
_HYBRID_STEP = 264  # room for a block of any usual size beside some decodes, and for a checkpoint
_NGRAM_METHODS = ("ngram", "[ngram]", "ngram_gpu")
_SEAT_ARGUMENTS = ("max_num_seqs", "max_num_active_seqs")
_KNOWN_CONNECTORS = (
    None,
    "OffloadingConnector",
    "SimpleCPUOffloadConnector",
    "ExampleConnector",
    *NIXL_CONNECTORS,
)
_LOAD_EVENTS = ("load", "failed-load", "abort-while-loading")
_CHUNK_SETTINGS = ("blocks_per_chunk", "block_size")
_ADAPTER_RANK = 8
_ADAPTS_EMBEDDINGS = "enable_lora_embedding_modules"
# These change when a request is let in, in ways that the workloads do not allow for.
_ADMISSION_ARGUMENTS = ("scheduler_cls", "watermark")


def sizes(spec: EngineSpec, model: ModelSpec, built: Built) -> Sizes:
    state, resolved, asked = built.snapshot, built.resolved, spec.arguments
    groups = [group for group in state.groups if group.addresses_tokens] or state.groups
    spans = [group.span for group in state.groups if group.span]
    prefix_caching = not _is_asked_off(spec, "enable_prefix_caching")
    chunked_prefill = not _is_asked_off(spec, "enable_chunked_prefill")
    # A model's own config may be why vLLM turned one off, and some backends cannot cache invariantly.
    if not model.is_trusted or spec.is_batch_invariant:
        prefix_caching = prefix_caching and resolved.prefix_caching
    if not model.is_trusted:
        chunked_prefill = chunked_prefill and resolved.chunked_prefill
    drafter, drafts = asked_drafter(spec)
    states = [group for group in state.groups if group.holds_state]
    state_block_size = states[0].block_size if states and resolved.prefix_caching else 0
    builders = [builder for group in state.groups for builder in group.builders if not builder.drafts]
    default_policy = resolved.config.get("kv_transfer_config.kv_load_failure_policy")
    has_transfers = spec.connector or asked.get("kv_offloading_size")
    return Sizes(
        block_size=math.lcm(state_block_size or 1, *(_tokens_in_block(group) for group in groups)),
        kernel_block_size=state.kernel_block_size,
        max_model_len=state.max_model_len,
        usable_blocks=(state.num_blocks or 1) - 1,
        max_num_seqs=min(state.max_num_seqs, asked.get("max_num_active_seqs") or state.max_num_seqs),
        step_tokens=min(
            state.max_num_batched_tokens,
            asked.get("max_num_scheduled_tokens") or state.max_num_batched_tokens,
        ),
        vocabulary=vision.FIRST_SPECIAL_TOKEN if resolved.image else resolved.vocabulary,
        prefix_caching=prefix_caching,
        chunked_prefill=chunked_prefill,
        drafts=max(drafts, resolved.drafts),  # a draft model's config may give the number
        drafter=drafter,
        sliding_window=min(spans, default=None),
        groups=len(state.groups),
        priorities=asked.get("scheduling_policy") == "priority",
        long_prefill_token_threshold=asked.get("long_prefill_token_threshold") or 0,
        prompt_lookup=asked_prompt_lookup(spec),
        group_block_sizes=tuple(_tokens_in_block(group) for group in state.groups if not group.holds_state),
        state_groups=len(states),
        state_block_size=state_block_size,
        drafted_token=0 if _has_fixed_drafts(spec, model) else None,
        features=frozenset(feature.name for feature in features.asked(spec)),
        adapter_rank=min(int(asked.get("max_lora_rank") or _ADAPTER_RANK), _ADAPTER_RANK),
        recomputes_failed_loads=spec.connector.get("kv_load_failure_policy", default_policy) == "recompute",
        image=resolved.image if model.is_sent_images(spec.engine) else None,
        match_unit=asked.get("prefix_match_unit") or 0,
        decode_threshold=max((builder.decode_threshold for builder in builders), default=0),
        context_workspace=max((builder.context_workspace for builder in builders), default=0),
        replays_states=bool(asked.get("use_replayssm")),
        can_be_interrupted=not (resolved.has_separate_core or has_transfers or spec.replicas > 1),
        can_score_prompts=_can_score_prompts(spec),
        retention_interval=asked.get("prefix_cache_retention_interval") or 0,
        keeps_answer_states=not installation.is_before("0.35"),
        stages=asked.get("pipeline_parallel_size") or 1,
        prefill_interval=asked.get("prefill_schedule_interval") or 1,
    )


def _can_score_prompts(spec: EngineSpec) -> bool:
    engine = spec.engine
    adapts_head = "lm_head" in str(engine.get("lora_target_modules")) or engine.get(_ADAPTS_EMBEDDINGS)
    return not (adapts_head or engine.get("kv_sharing_fast_prefill"))


def _has_fixed_drafts(spec: EngineSpec, model: ModelSpec) -> bool:
    return drafters.is_generated(spec, model) or (model.is_twin and asked_drafter(spec)[0] == "mtp")


def _tokens_in_block(group: Group) -> int:
    """Under context parallelism the scheduler's block is one on each rank."""
    return group.block_size * group.context_parallel


def asked_drafter(spec: EngineSpec) -> tuple[str | None, int]:
    """Its method, and how many tokens it drafts at a step."""
    config = spec.speculative_config
    if not config:
        return None, 0
    drafts = config.get("num_speculative_tokens") or 1
    if (config.get("method") or config.get("model")) in _NGRAM_METHODS:
        return "ngram", drafts
    return config.get("method") or "draft_model", drafts


def asked_prompt_lookup(spec: EngineSpec) -> int:
    config = spec.speculative_config
    return config.get("prompt_lookup_max") or config.get("prompt_lookup_min") or _DEFAULT_PROMPT_LOOKUP


def require_features(name: str, spec: EngineSpec, sizes: Sizes) -> None:
    """A workload of hits shows that there are none only where none were asked for."""
    is_turned_off = not sizes.prefix_caching and not _is_asked_off(spec, "enable_prefix_caching")
    if is_turned_off and name in general.OF_HITS:
        raise MisfitError(Lack.PREFIX_CACHING, "prefix caching, which vLLM turned off for this model")
    if name == general.OF_PROMPT_LOGPROBS and not sizes.can_score_prompts:
        raise MisfitError(Lack.PROMPT_LOGPROBS, "prompt logprobs, which vLLM lacks with these arguments")


def default_step_tokens(spec: EngineSpec, model: ModelSpec) -> int:
    """Small steps, so that prompts of any length are cut into chunks."""
    if not model.is_small:
        return 512
    takes_whole_images = model.is_sent_images(spec.engine) and model.config.get("use_bidirectional_attention")
    if (spec.named_length or tiny.LENGTH) < 512 and not takes_whole_images:
        return 32
    return _HYBRID_STEP if model.has_state else 128


def _has_longer_steps_than_asked(spec: EngineSpec, model: ModelSpec, sizes: Sizes) -> bool:
    default = max(default_step_tokens(spec, model), sizes.max_num_seqs)
    asked = spec.arguments.get("max_num_batched_tokens", default)
    return asked is not None and sizes.step_tokens > asked


def is_ruled_out(name: str, misfit: MisfitError, spec: EngineSpec, model: ModelSpec, sizes: Sizes) -> bool:
    """Whether the case itself asks for an engine that lacks what the workload needs."""
    if name in general.OF_SIZE:  # without them, a case would be of production's scale only in name
        return False
    needs_room_for_a_step = name in general.OF_CHUNKS and misfit.lack in (Lack.LENGTH, Lack.POOL)
    if needs_room_for_a_step and _has_longer_steps_than_asked(spec, model, sizes):
        return False
    has_larger_blocks_than_asked = spec.block_size is None and sizes.block_size > _LARGEST_USUAL_BLOCK
    if has_larger_blocks_than_asked and misfit.lack in (Lack.LENGTH, Lack.POOL):
        return False
    match misfit.lack:
        case Lack.DRAFTER:
            return not spec.speculative_config
        case Lack.WINDOW:  # vLLM may keep a window's layers in a full group
            return True
        case Lack.PROMPT_LOGPROBS | Lack.MATCH_UNIT | Lack.INTERRUPTION:
            return True  # only what was asked can take these away
        case Lack.PREFIX_CACHING:
            return _is_asked_off(spec, "enable_prefix_caching")
        case Lack.CHUNKED_PREFILL:
            return _is_asked_off(spec, "enable_chunked_prefill")
        case Lack.SECOND_REQUEST:
            return any(spec.arguments.get(name) == 1 for name in _SEAT_ARGUMENTS)
        case Lack.LENGTH:
            default = FITTED_LENGTH if spec.is_fitted else REDUCED_LENGTH
            return spec.length_kind != "full" and misfit.length > (spec.named_length or default)
        case Lack.POOL:  # a fitted pool holds just the length that was asked for
            return spec.is_fitted and not spec.sizes_own_pool
    return False


def doubt(spec: EngineSpec, model: ModelSpec, built: Built, workload: Workload) -> str | None:
    """Why a healthy engine might not do what this general workload aims at."""
    groups = built.snapshot.groups
    largest_block = max(group.block_size for group in groups)
    for group in groups:
        if not (group.addresses_tokens or group.holds_state):
            return f"kvguard does not know how group {group.index} takes and keeps blocks"
        if workload.pool_blocks and group.span and group.span + group.block_size <= largest_block:
            return f"group {group.index} gives blocks back before the others have filled one"
    if spec.connector.get("kv_connector") not in _KNOWN_CONNECTORS or spec.connector.get(
        "kv_connector_module_path"
    ):
        return "kvguard does not know when this connector stores and loads"
    if about_loads := _doubt_about_loads(spec, built, workload):
        return about_loads
    if "cascade" in workload.events:
        return "this runner or backend has no cascade attention, or finds it not worth while"
    for name in _ADMISSION_ARGUMENTS:
        if spec.arguments.get(name):
            return f"the workloads do not allow for {name}"
    is_left_to_luck = asked_drafter(spec)[0] != "ngram" and not model.is_trusted
    if "draft-accepted" in workload.events and is_left_to_luck:
        return "this drafter's luck on random prompts is not known"
    return None


def _doubt_about_loads(spec: EngineSpec, built: Built, workload: Workload) -> str | None:
    if set(workload.events).isdisjoint(_LOAD_EVENTS):
        return None
    extra = spec.connector.get("kv_connector_extra_config") or {}
    store_bytes = (
        float(spec.arguments.get("kv_offloading_size") or 0) * 2**30
        or float(extra.get("cpu_bytes_to_use_per_rank") or 0) * len(built.snapshot.ranks)
        or float(extra.get("cpu_bytes_to_use") or math.inf)
    )
    if store_bytes < 2 * workload.tokens * _bytes_of_a_token(built):
        return "the connector's store is too small to be sure of keeping what the workload computes"
    if any(map(extra.get, _CHUNK_SETTINGS)):
        return "the connector may store only chunks of several blocks"
    has_groups = len(built.snapshot.groups) > 1
    if "failed-load" in workload.events and has_groups and not installation.fails_loads_by_request():
        return "this vLLM has no way to report a failed load of several KV groups"
    return None


def _bytes_of_a_token(built: Built) -> float:
    return sum(
        math.prod(cache.shape) * cache.item_bytes / max(cache.blocks * cache.tokens_per_block, 1)
        for state in built.snapshot.ranks
        for group in state.groups
        for cache in group.caches
        if not cache.shared
    )


def _is_asked_off(spec: EngineSpec, argument: str) -> bool:
    """None leaves the choice to vLLM."""
    value = spec.arguments.get(argument)
    return value is not None and not value
