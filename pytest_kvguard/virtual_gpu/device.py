"""What torch says of the device, and its entry points for streams and events."""

import contextlib
import os
import time
import types
from typing import Any

import torch
import torch._dynamo  # reads torch.Event and torch.Stream as it loads, so it must come before the patches

from pytest_kvguard.support.patching import returns
from pytest_kvguard.virtual_gpu import streams
from pytest_kvguard.virtual_gpu.kernels import target
from pytest_kvguard.virtual_gpu.memory import DEVICE_BYTES, DRIVER

DEVICE_COUNT = 8
_YIELD_SECONDS = 0.0005

_DO_NOTHING = (
    "empty_cache", "empty_host_cache", "manual_seed_all", "reset_peak_memory_stats", "set_device",
    "set_device_index",
)  # fmt: skip
_ALWAYS_ZERO = (
    "current_device", "current_device_index", "max_memory_allocated", "max_memory_reserved",
    "memory_allocated", "memory_reserved",
)  # fmt: skip


class Properties(types.SimpleNamespace):
    """A class of our own, so that asking for a property that it lacks is seen as the virtual GPU's gap."""


def install(capability: tuple[int, int]) -> None:
    torch.cuda.is_available()  # fixes the driver's view of devices while none is visible
    # vLLM's processes spin while they wait for each other, on the cores that are now their GPUs too.
    vars(os)["sched_yield"] = lambda: time.sleep(_YIELD_SECONDS)
    name = "kvguard virtual GPU {}.{}".format(*capability)
    properties = Properties(
        name=name,
        major=capability[0],
        minor=capability[1],
        uuid="virtual",
        total_memory=DEVICE_BYTES,
        multi_processor_count=target.PROCESSORS,
        shared_memory_per_block_optin=227 << 10,
        L2_cache_size=50 << 20,
        is_integrated=False,
    )
    common: dict[str, Any] = {
        **dict.fromkeys(_DO_NOTHING, returns()),
        **dict.fromkeys(_ALWAYS_ZERO, returns(0)),
        "current_stream": streams.current,
        "default_stream": returns(streams.DEFAULT),
        "set_stream": streams.set_current,
        "synchronize": streams.synchronize,
        **dict.fromkeys(("mem_get_info", "get_memory_info"), DRIVER.memory_info),
        "device_count": returns(DEVICE_COUNT),
        "memory_stats": returns({}),
    }
    vars(torch).update(Event=streams.Event, Stream=streams.Stream)
    vars(torch.accelerator).update(common, device_index=contextlib.nullcontext)
    vars(torch.cuda).update(
        common,
        Event=streams.Event,
        Stream=streams.Stream,
        stream=streams.using,
        get_device_capability=returns(capability),
        get_device_name=returns(name),
        get_device_properties=returns(properties),
        set_per_process_memory_fraction=DRIVER.set_allocators_share,
        get_per_process_memory_fraction=lambda _device=None: DRIVER.allocators_share,
        _is_in_bad_fork=returns(False),
        _exchange_device=returns(0),
        _maybe_exchange_device=returns(0),
    )
