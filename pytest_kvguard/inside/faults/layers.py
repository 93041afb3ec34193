"""Faults in what the model and its layers are given, after every builder has had the right inputs."""

from collections.abc import Callable
from typing import Any

from pytest_kvguard.inside.faults import serving
from pytest_kvguard.inside.faults.startup import Fired
from pytest_kvguard.inside.probe import groups
from pytest_kvguard.inside.probe.watcher import StepWatcher
from pytest_kvguard.support.patching import after, around


def _change_context(watcher: StepWatcher, change: Callable[[Any, Any], None]) -> None:
    """Hands `change` each step's forward context as vLLM makes it, and the step's common metadata."""
    from vllm import forward_context

    commons: list[Any] = []

    def made(context: Any) -> None:
        if commons and context.attn_metadata:
            change(context, commons[0])
            commons.clear()

    watcher.on_metadata.append(lambda common, _group: commons.append(common))
    after(forward_context, "create_forward_context", made)


def _decodes(common: Any) -> list[int]:
    """Where in the batch the requests are that run one token, after others."""
    return [start for _, start, run in serving.requests(common) if len(run) == 1 and run.start]


def _last_layer_of_each_group(watcher: StepWatcher) -> list[str]:
    by_group = {
        index: attention.layer_names[-1]
        for _, index, attention, _ in groups.builders(watcher.worker.model_runner)
    }
    return list(by_group.values())


def wrong_decode_token(watcher: StepWatcher, fired: Fired) -> None:
    def swap(_context: Any, common: Any) -> None:
        _, tokens, _ = watcher.inputs()
        for index in _decodes(common):
            fired()
            tokens[index] ^= 1

    _change_context(watcher, swap)


def repeated_position(watcher: StepWatcher, fired: Fired) -> None:
    def repeat(_context: Any, common: Any) -> None:
        _, _, positions = watcher.inputs()
        for index in _decodes(common):
            fired()
            positions[index] -= 1

    _change_context(watcher, repeat)


def layer_without_slots(watcher: StepWatcher, fired: Fired) -> None:
    def forget(context: Any, _common: Any) -> None:
        layer = _last_layer_of_each_group(watcher)[0]
        fired()
        context.slot_mapping = {name: slots for name, slots in context.slot_mapping.items() if name != layer}

    _change_context(watcher, forget)


def layer_slot_shift(watcher: StepWatcher, fired: Fired) -> None:
    def shift(context: Any, common: Any) -> None:
        layer = _last_layer_of_each_group(watcher)[0]
        for index in serving.victim_tokens(common):
            fired()
            slots = context.slot_mapping[layer].clone()
            slots[index] -= 1
            context.slot_mapping = {**context.slot_mapping, layer: slots}

    _change_context(watcher, shift)


def _give_other_groups(watcher: StepWatcher, fired: Fired, by_layer: dict[str, Any]) -> dict[str, Any]:
    first, *others = _last_layer_of_each_group(watcher)
    if not others:
        return by_layer
    fired()
    return {**by_layer, others[0]: by_layer[first]}


def other_groups_slots(watcher: StepWatcher, fired: Fired) -> None:
    def mix_up(context: Any, _common: Any) -> None:
        context.slot_mapping = _give_other_groups(watcher, fired, context.slot_mapping)

    _change_context(watcher, mix_up)


def other_groups_table(watcher: StepWatcher, fired: Fired) -> None:
    def mix_up(context: Any, _common: Any) -> None:
        context.attn_metadata = _give_other_groups(watcher, fired, context.attn_metadata)

    _change_context(watcher, mix_up)


def cache_scale_dropped(_watcher: StepWatcher, fired: Fired) -> None:
    from vllm.v1.attention.backends import flash_attn, triton_attn

    def attend(original: Callable[..., Any], **arguments: Any) -> Any:
        if arguments["q"].element_size() == 1:
            fired()
            for name in ("k_descale", "v_descale"):
                arguments[name] = arguments[name].new_ones(()).expand_as(arguments[name])
        return original(**arguments)

    around(triton_attn, "unified_attention", attend)
    around(flash_attn, "flash_attn_varlen_func", attend)


def mask_one_late(_watcher: StepWatcher, fired: Fired) -> None:
    from vllm.v1.attention.backends import flash_attn

    def attend(original: Callable[..., Any], **arguments: Any) -> Any:
        if arguments["max_seqlen_q"] > 1:
            fired()
            window = [arguments["max_seqlen_k"], 1]
            arguments |= {"causal": False, "window_size": window, "scheduler_metadata": None}
        return original(**arguments)

    around(flash_attn, "flash_attn_varlen_func", attend)
