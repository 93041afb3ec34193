"""Lengths, batches, graphs and memory, brought down to what a twin runs quickly."""

import re

from pytest_kvguard.checks import sizing
from pytest_kvguard.matrix import axes
from pytest_kvguard.matrix.deployment import drafters
from pytest_kvguard.matrix.deployment.sheet import Keys, Sheet
from pytest_kvguard.models import tiny
from pytest_kvguard.models.spec import ModelSpec

_REQUESTS = 8
# Just past a multiple of 128, and long enough for the workloads where blocks are large.
_REDUCED_LENGTH = 14 * 128 + 9
_MEMORY = ("gpu_memory_utilization", "kv_cache_memory_bytes", "num_gpu_blocks_override", "swap_space")
_GRAPH_SIZES = re.compile(r".*cudagraph_capture_.*|compile_(sizes|ranges.*)")
_MOST_GRAPHS, _LARGEST_KEPT_LIMIT = 5, 32  # vLLM captures a graph for every 8 tokens up to a limit
# Counts of tokens that must suit the real model's blocks, so that no other will do.
_INTERVALS = ("prefix_cache_retention_interval", "mamba_block_size", "prefix_match_unit")


def set_length(sheet: Sheet, real_length: int | None, is_twin: bool) -> None:
    asked = sheet.get("max_model_len")
    if asked is None:
        return
    if asked == -1:
        length, is_scaled = "autofit", is_twin
    elif not is_twin or asked < tiny.LENGTH:
        length, is_scaled = f"reduced:{asked}", False
    elif real_length and asked >= real_length:
        length, is_scaled = "full", True
    else:
        length, is_scaled = f"reduced:{_REDUCED_LENGTH}", True
    sheet.move_to_axis("max_model_len", "length", length, is_scaled)


def scale_drafters_length(sheet: Sheet, real_length: int | None) -> None:
    """Requests outgrow the drafter only if they could before."""
    key, asked = (drafters.CONFIG, "max_model_len"), sheet.get("max_model_len", -1)
    length = asked if asked > 0 else real_length
    if length and sheet.get(key, 0) >= length:
        sheet.leave_to_kvguard(key, "the twin's length")
    else:
        sheet.cap(key, tiny.LENGTH // 4)


def scale(sheet: Sheet, model: ModelSpec) -> None:
    """Call it once the length is set."""
    spec = axes.spec({"length": sheet.axes.get("length", "full")}, {}, {})
    step = sizing.default_step_tokens(spec, model)
    if sheet.get("enable_chunked_prefill") is False:  # a step must hold the longest prompt
        step = tiny.LENGTH
    elif model.has_state:  # and here a block, beside some decodes
        step = max(step, sheet.get("block_size", 0) + _REQUESTS)
    sheet.cap("max_num_batched_tokens", step)
    sheet.cap("max_num_seqs", _REQUESTS)
    step = sheet.get("max_num_batched_tokens", step)
    # These act only below the limits above.
    if sheet.get("enable_chunked_prefill") is False:
        part_of_step = step
    else:
        part_of_step = max(step - _REQUESTS if model.has_state else step * 3 // 4, 1)
    sheet.cap("max_num_scheduled_tokens", part_of_step)
    sheet.cap("long_prefill_token_threshold", part_of_step)
    sheet.cap("pp_microbatch_min_tokens", step // 4)
    sheet.cap("max_num_active_seqs", _REQUESTS - 2)
    for name in _MEMORY:
        sheet.leave_to_kvguard(name, "a pool that the workloads can fill")
    _scale_graphs(sheet, step)
    for name in _INTERVALS:
        if sheet.get(name, 0) > tiny.LENGTH // 2:
            sheet.gap(name, f"a twin's prompts are too short to reach it; try {tiny.LENGTH // 2} or less")


def _scale_graphs(sheet: Sheet, step: int) -> None:
    """They go together, since vLLM holds each to the others."""
    keys: list[Keys] = [(name,) for name in sheet.engine]
    keys += [("compilation_config", name) for name in sheet.table("compilation_config")]
    found = [key for key in keys if _GRAPH_SIZES.fullmatch(key[-1])]
    if not all(_is_small(sheet.get(key), step) for key in found):
        for key in found:
            sheet.leave_to_kvguard(key, "a few sizes up to a whole step")


def _is_small(value: object, step: int) -> bool:
    if isinstance(value, list):
        return len(value) <= _MOST_GRAPHS and all(isinstance(size, int) and size <= step for size in value)
    return not isinstance(value, int) or value <= min(step, _LARGEST_KEPT_LIMIT)
