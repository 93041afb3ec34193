"""`attention-matches-inputs`. Keeps what each layer with a quantised cache is given, and what it gives."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pytest_kvguard.domain.steps import Lapse
from pytest_kvguard.inside.ledger.cache_formats import FORMATS
from pytest_kvguard.inside.ledger.quantised_attention import Given, Layer, Shadow
from pytest_kvguard.inside.probe import groups
from pytest_kvguard.inside.probe.host_copies import host_copy, unseen
from pytest_kvguard.inside.probe.runner_records.common_metadata import Step
from pytest_kvguard.support.patching import around, need

_RULE = "attention-matches-inputs"
_LEAST_CAPABILITY = (8, 9)  # before it, TurboQuant has another fp8
_INPUTS = ("query", "key", "value")
_ARGUMENTS = ("layer", *_INPUTS, "kv_cache", "attn_metadata", "output")
_VARIATIONS = ("alibi_slopes", "logits_soft_cap", "kv_sharing_target_layer_name")


class Tap:
    """One layer's. Make it before any capture, so that a graph repeats its copies."""

    def __init__(self, name: str, layer: Any, config: Any) -> None:
        self._name, self._layer, self._dtype = name, layer, config.model_config.dtype
        value_size = getattr(layer, "head_size_v", layer.head_size)
        heads = (layer.num_heads, layer.num_kv_heads, layer.num_kv_heads, layer.num_heads)
        sizes = (layer.head_size, layer.head_size, value_size, value_size)
        tokens, device = config.scheduler_config.max_num_batched_tokens, layer._k_scale.device
        self._kept = [torch.zeros(tokens, *shape, device=device) for shape in zip(heads, sizes, strict=True)]
        self._is_fed = torch.zeros(1, dtype=torch.bool, device=device)
        self.begin()
        around(layer.impl, "forward", self._attend)

    def begin(self) -> None:
        layer, sinks = self._layer, getattr(self._layer.impl, "sinks", None)
        with unseen():
            self._is_fed.fill_(False)
            sinks = None if sinks is None else host_copy(sinks.detach().float())
        rounding = torch.finfo(self._dtype).eps
        self.shadow = Shadow(
            Layer(FORMATS[layer.kv_cache_dtype], layer.impl.scale, rounding, layer.sliding_window, sinks)
        )

    def lapses(self, step: Step, block: int) -> Iterator[Lapse]:
        """Of the step that has just run, whose table has blocks of that size."""
        with unseen():
            is_fed = host_copy(self._is_fed).all()
            self._is_fed.fill_(False)
            kept = [host_copy(each[: step.starts[-1]]).astype(np.float64) for each in self._kept]
        if not is_fed:  # the step went round this tap. If all do, the layer is a gap
            self.shadow.clear()
            return
        table, requests = host_copy(step.common.block_table_tensor), []
        if step.lengths.max() > table.shape[1] * block or (step.lengths < step.queries).any():
            return  # which is the ledger's to name
        for row in np.flatnonzero(step.queries):
            positions, own = np.arange(step.lengths[row]), slice(step.starts[row], step.starts[row + 1])
            slots = table[row, positions // block].astype(np.int64) * block + positions % block
            queries, keys, values, outputs = (each[own] for each in kept)
            requests.append(Given(queries, keys, values, outputs, slots))
            self.shadow.write(requests[-1])
        for given in requests:
            for problem in self.shadow.problems(given):
                yield Lapse(_RULE, f"In {self._name}, {problem}.")

    def _attend(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(_ARGUMENTS, args, strict=False)) | kwargs
        if not given.keys() >= {*_INPUTS, "output"}:
            return original(*args, **kwargs)
        for buffer, name in zip(self._kept[:-1], _INPUTS, strict=True):
            _keep(buffer, given[name])
        result = original(*args, **kwargs)
        _keep(self._kept[-1], given["output"])
        self._is_fed.fill_(True)
        return result


def _keep(buffer: Tensor, given: Tensor) -> None:
    given = given[: len(buffer)]
    buffer[: len(given)].copy_(given.view(-1, *buffer.shape[1:]))


def taps(worker: Any) -> dict[str, Tap]:
    """By layer, for those of the target whose attention is plain but for a window and sinks."""
    from vllm.model_executor.layers import attention

    config = worker.vllm_config
    is_split = getattr(config.parallel_config, "decode_context_parallel_size", 1) > 1
    sees_images_whole = getattr(config.model_config, "is_mm_prefix_lm", False)
    if (
        need(config, "cache_config.cache_dtype") not in FORMATS
        or is_split
        or sees_images_whole
        or config.kv_transfer_config
        or torch.cuda.get_device_capability() < _LEAST_CAPABILITY
    ):
        return {}
    drafters = groups.drafter_modules(worker.model_runner, config)
    return {
        name: Tap(name, layer, config)
        for name, layer in groups.layers(config).items()
        if type(layer) is need(attention, "Attention")
        and need(layer, "kv_cache_dtype") in FORMATS
        and layer not in drafters
        and not any(getattr(owner, each, None) for owner in (layer, layer.impl) for each in _VARIATIONS)
    }
