"""From a case to the arguments and environment of its engine."""

import os
from pathlib import Path
from typing import Any

from packaging.specifiers import SpecifierSet

from pytest_kvguard.checks import sizing
from pytest_kvguard.domain.engine import Launch
from pytest_kvguard.domain.spec import BREAKABLE_GRAPHS, PRODUCTION, REDUCED_LENGTH, EngineSpec, merge
from pytest_kvguard.engine import limits
from pytest_kvguard.matrix.axes import gpu
from pytest_kvguard.models import families, precision, tiny
from pytest_kvguard.models.generated import WEIGHTS
from pytest_kvguard.models.spec import ModelSpec
from pytest_kvguard.models.twins import vision
from pytest_kvguard.support import installation
from pytest_kvguard.support.journal import PROBE_VARIABLE, ProbeConfig

PRIVATE = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}
# vLLM's own would stop at 16 tokens. These reach a whole step, and their gaps make it pad.
_CAPTURE_SIZES = [1, 4, 8, 32, 128]
_PRODUCTION_CAPTURE_SIZES = [1, 8, 64, 128, 160]
_LARGE_MODEL_CAPTURE_SIZES = [1, 4, 8, 16, 32, 64]  # on the virtual GPU, where each costs seconds
# Their second runner builds a piece's metadata as for a whole graph, which MLA's builder refuses.
_BREAKABLE_GRAPHS_CRASH = SpecifierSet(">=0.25,<0.29", prereleases=True)
_BREAKS_GRAPHS_AT_STATES = "0.33"  # before it, a state layer is captured with one step's metadata
_CACHES_STATES_UNASKED = "0.29"
# vLLM's own limit would run on at a breakpoint, or while a worker builds a kernel.
NO_LIMIT_ON_STEPS = {"VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": "86400"}


def launch(
    spec: EngineSpec,
    model_folder: Path,
    virtual: bool,
    capability: tuple[int, int] | None = None,
    drafter: Path | None = None,
    tokenizer: Path | None = None,
) -> Launch:
    """`capability` is that of the GPU which the case was placed on, if not the one that it names."""
    model = families.describe(spec.model)
    defaults: dict[str, Any] = {
        "model": str(model_folder),
        "seed": 0,
        "max_num_seqs": _requests_at_once(spec),
        "max_num_batched_tokens": _step_tokens(spec),
        "skip_tokenizer_init": not model.is_trained,
    }
    if precision.needs_bfloat16(spec, capability or gpu.capability(spec.gpu)):
        defaults["dtype"] = "bfloat16"
    if (model.is_small or virtual) and not spec.eager and not spec.names_capture_sizes:
        step_tokens = spec.arguments.get("max_num_batched_tokens") or defaults["max_num_batched_tokens"]
        defaults["compilation_config"] = {"cudagraph_capture_sizes": _capture_sizes(spec, model, step_tokens)}
    if model.is_generated and not model.is_twin and _is_past_own_length(spec):
        defaults["hf_overrides"] = {"max_position_embeddings": spec.named_length}
    must_ask_to_cache = model.has_state and installation.is_before(_CACHES_STATES_UNASKED)
    if must_ask_to_cache and "enable_prefix_caching" not in spec.engine:
        defaults |= {"enable_prefix_caching": True, "mamba_cache_mode": "align"}
    if model.is_sent_images(spec.engine):
        defaults |= {"skip_tokenizer_init": False, "limit_mm_per_prompt": vision.LIMITS}
    elif model.is_multimodal_twin:
        defaults["language_model_only"] = True
    if tokenizer:
        defaults |= {"skip_tokenizer_init": False, "tokenizer": str(tokenizer)}
    if model.is_twin and not (model_folder / WEIGHTS).exists():
        defaults["load_format"] = "dummy"  # which the probe then seeds
    arguments = merge(defaults, spec.arguments) | {"kv_cache_dtype": precision.cache_dtype(spec)}
    for name in limits.newer_settings(spec):
        del arguments[name]
    if spec.replicas > 1:
        del arguments["data_parallel_size"]  # each replica is told by its environment
    if drafter:
        arguments = merge(arguments, {"speculative_config": {"model": str(drafter)}})
    if "compilation_config" in spec.engine:
        arguments["compilation_config"] = merge(defaults.get("compilation_config", {}), spec.compilation)
    return Launch(arguments, virtual, spec.length_kind == "refit", not model.is_small, compiles(spec))


def _is_past_own_length(spec: EngineSpec) -> bool:
    """The plain tiny models' rotary embedding is the same at any length, so they can be made longer."""
    return spec.length_kind == "reduced" and (spec.named_length or 0) > tiny.LENGTH


def compiles(spec: EngineSpec) -> bool:
    """Whether Dynamo cuts the virtual GPU's graphs. Our quicker choice must not be what breaks vLLM."""
    release = installation.vllm_release()
    is_our_choice = not spec.eager and "mode" not in spec.compilation and BREAKABLE_GRAPHS not in spec.env
    lacks_breakable_graphs = release is not None and release in _BREAKABLE_GRAPHS_CRASH
    model = families.describe(spec.model)
    if model.has_state:
        lacks_breakable_graphs = installation.is_before(_BREAKS_GRAPHS_AT_STATES)
    return spec.asks_to_compile or (is_our_choice and (lacks_breakable_graphs or _needs_dynamo(spec)))


def breaks_graphs(spec: EngineSpec) -> bool:
    """Whether the virtual GPU asks vLLM for breakable graphs."""
    return not compiles(spec) and not _needs_dynamo(spec)


def _needs_dynamo(spec: EngineSpec) -> bool:
    """Python clears an image's deep features, and some layers' masks. A breakable graph's replay runs none.

    A fast prefill picks its tokens in Python too. With chunks, vLLM keeps graphs only if they are compiled.
    """
    if spec.eager or spec.is_batch_invariant:  # with that, vLLM may break the graphs itself
        return False
    model = families.describe(spec.model)
    if model.has_chunks or spec.engine.get("kv_sharing_fast_prefill"):
        return True
    if not model.is_sent_images(spec.engine):
        return False
    return vision.has_deep_features(model.twin_of) or vision.has_masks_by_layer(model.twin_of)


def _capture_sizes(spec: EngineSpec, model: ModelSpec, step_tokens: int | None) -> list[int]:
    sizes = _CAPTURE_SIZES if model.is_small else _LARGE_MODEL_CAPTURE_SIZES
    sizes = _PRODUCTION_CAPTURE_SIZES if spec.scale == PRODUCTION else sizes
    sizes = [size for size in sizes if size <= (step_tokens or size)]
    # vLLM rounds each up to whole decodes, and drops one that then outgrows the largest. If that is the only
    # size for over three requests, no batch of decodes is left to pad.
    drafts = sizing.asked_drafter(spec)[1]
    if len(sizes) < 2 or not isinstance(drafts, int) or drafts < 1:  # vLLM has the words for a bad count
        return sizes
    decode = 1 + drafts
    whole_decodes = sizes[-1] // decode * decode
    return sorted({*sizes, whole_decodes}) if sizes[-2] <= 3 * decode < whole_decodes else sizes


def _requests_at_once(spec: EngineSpec) -> int:
    """vLLM wants a token for each in every step, and kvguard's default must not be what it rejects."""
    requests = 8 if families.describe(spec.model).is_small else 64
    step_tokens = spec.engine.get("max_num_batched_tokens")
    return min(requests, step_tokens) if isinstance(step_tokens, int) and step_tokens > 0 else requests


def _step_tokens(spec: EngineSpec) -> int | None:
    """Small steps, so that prompts are cut into chunks, unless the case's settings rule them out."""
    model = families.describe(spec.model)
    if spec.arguments.get("enable_chunked_prefill") is False:  # a step must hold the longest prompt
        if spec.length_kind == "reduced":
            tokens = spec.named_length or REDUCED_LENGTH
        elif model.is_generated:
            tokens = model.config["max_position_embeddings"]
        else:
            return None
    else:
        tokens = sizing.default_step_tokens(spec, model)
    requests = spec.engine.get("max_num_seqs")
    return max(tokens, requests if isinstance(requests, int) else _requests_at_once(spec))


def environment(
    spec: EngineSpec,
    folder: Path,
    virtual: bool,
    fault: str | None,
    fault_rank: int | None,
    meeting_folder: Path | None = None,
    audits_memory: bool = False,
) -> dict[str, str]:
    sizes_pool = not spec.sizes_own_pool
    config = ProbeConfig(
        folder=folder,
        fault=fault,
        fault_rank=fault_rank,
        fit=spec.is_fitted and sizes_pool,
        refit=spec.length_kind == "refit",
        fit_length=spec.named_length,
        spare_tokens=_spare_tokens(spec, virtual) if sizes_pool else None,
        spare_blocks=_spare_blocks(spec),
        is_generated=families.describe(spec.model).is_generated,
        audits_memory=audits_memory,
        is_exact=virtual and spec.model in families.TINY,
        meeting_folder=meeting_folder,
    )
    variables = {**NO_LIMIT_ON_STEPS, **spec.variables, PROBE_VARIABLE: config.model_dump_json()}
    if (allowed := spec.env.get("VLLM_PLUGINS", os.environ.get("VLLM_PLUGINS"))) is not None:
        variables["VLLM_PLUGINS"] = f"{allowed},kvguard"
    return variables


def _spare_blocks(spec: EngineSpec) -> int:
    """A request takes a whole block, however short it is, and one for each draft's state."""
    if spec.scale != PRODUCTION:
        return 0
    drafts = sizing.asked_drafter(spec)[1]
    return int(spec.arguments["max_num_seqs"] or 0) * (1 + drafts)


def _spare_tokens(spec: EngineSpec, virtual: bool) -> int | None:
    if families.describe(spec.model).is_small:
        return 3 * tiny.LENGTH
    return 24_576 if virtual else None
