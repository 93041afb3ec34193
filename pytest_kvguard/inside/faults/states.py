"""Faults in how recurrent states are found, started and moved."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from pytest_kvguard.inside.faults import serving
from pytest_kvguard.inside.faults.startup import Fired
from pytest_kvguard.inside.probe.watcher import StepWatcher
from pytest_kvguard.support.patching import around, need

# Each by its names in GDN's metadata and in Mamba's.
_DECODE_INDICES = ("non_spec_state_indices_tensor", "state_indices_tensor_d")
_HAS_STATE = ("has_initial_state", "prefill_has_initial_state", "has_initial_states_p")


def _fields(metadata: Any, names: tuple[str, ...]) -> Iterator[Tensor]:
    for name in names:
        if (tensor := getattr(metadata, name, None)) is not None:
            yield tensor


def _fill(watcher: StepWatcher, fired: Fired, names: tuple[str, ...], value: int) -> None:
    def change(_common: Any, metadata: Any) -> None:
        for tensor in _fields(metadata, names):
            if bool((tensor != value).any()):
                fired()
                tensor.fill_(value)

    watcher.on_state_metadata.append(change)


def wrong_state_index(watcher: StepWatcher, fired: Fired) -> None:
    def swap(common: Any, metadata: Any) -> None:
        if metadata.num_decodes >= 2 and len(list(serving.requests(common))) >= 2:
            for indices in _fields(metadata, _DECODE_INDICES):
                fired()
                indices[:2] = indices[:2].flip(0)

    watcher.on_state_metadata.append(swap)


def initial_state_lost(watcher: StepWatcher, fired: Fired) -> None:
    _fill(watcher, fired, _HAS_STATE, False)


def stale_state_reused(watcher: StepWatcher, fired: Fired) -> None:
    _fill(watcher, fired, _HAS_STATE, True)


def wrong_accepted_count(watcher: StepWatcher, fired: Fired) -> None:
    _fill(watcher, fired, ("num_accepted_tokens",), 1)


def zeroing_skipped(_watcher: StepWatcher, fired: Fired) -> None:
    from vllm.v1.worker import utils

    def skip(_original: Callable[..., Any], _zeroer: Any, _blocks: list[int]) -> None:
        fired()

    around(need(utils, "KVBlockZeroer"), "zero_block_ids", skip)


def boundary_copy_skipped(_watcher: StepWatcher, fired: Fired) -> None:
    from vllm.v1.worker import mamba_utils

    def skip(
        _original: Callable[..., Any],
        _copier: Any,
        _count: int,
        columns: Tensor,
        sources: Tensor,
        *_rest: Any,
    ) -> None:
        if bool(((sources >= 0) & (sources != columns)).any()):
            fired()

    around(need(mamba_utils, "MambaSpecDecodeGPUContext"), "run_fused_precopy", skip)
