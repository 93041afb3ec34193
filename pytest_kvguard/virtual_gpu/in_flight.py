"""Pinned memory that unfinished work reads. The host must leave it alone until it has waited for that work.

Work is done as it is issued, so nothing goes wrong here. What it read is kept, and compared later.
"""

import threading
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from pytest_kvguard.domain.errors import HostRaceError
from pytest_kvguard.virtual_gpu import work

Clock = Mapping[int, int]  # by stream: how much of its work is known to come first


@dataclass
class _Read:
    stream: int
    tick: int
    tensor: Tensor
    contents: Tensor
    reader: str


_reads: dict[int, list[_Read]] = {}  # by the address of the storage
# Reads that the host may not wait for, and whose changed entries go unused. By function: how the line starts.
_USE_NO_CHANGED_ENTRY = {
    # The drafter copies every seat's temperature and seed. An entry changes only when its seat changes hands,
    # and drafts for the request that left are thrown away.
    "vllm.v1.worker.gpu.spec_decode.speculator:_copy_request_inputs": "",
    # The host then takes rejected drafts off these counts. The device works out those rows for itself.
    "vllm.v1.worker.gpu_model_runner:_prepare_inputs": "cpu_values = self.input_batch.num_computed_tokens",
}
# DFlash copies them in a kernel, whose other arguments are watched.
_SEATS_SAMPLING = {f"_prepare_dflash_inputs_kernel({name})" for name in ("temperature_ptr", "seeds_ptr")}
_is_watching = False
_lock = threading.Lock()  # vLLM may wait for a step's outputs in another thread


def start_watching() -> None:
    global _is_watching
    _is_watching = True


def is_watching() -> bool:
    return _is_watching


def covers(clock: Clock, stream: int, tick: int) -> bool:
    return tick <= clock.get(stream, 0)


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


def _uses_no_changed_entry() -> bool:
    start = _USE_NO_CHANGED_ENTRY.get(work.calling_function())
    return start is not None and work.calling_source().startswith(start)


def begin_read(tensor: Tensor, reader: str, stream: int, tick: int) -> None:
    if not _is_watching or reader in _SEATS_SAMPLING or _uses_no_changed_entry():
        return
    with _lock, work.Unseen():
        reads = _reads.setdefault(tensor.untyped_storage().data_ptr(), [])
        reads[:] = [read for read in reads if _is_intact(read) and not read.tensor.is_set_to(tensor)]
        reads.append(_Read(stream, tick, tensor.detach(), _bytes(tensor), f"{reader} at {work.caller()}"))


def device_writes(tensor: Tensor) -> None:
    """The device's own writes keep their order, so they end what can be told of that storage."""
    with _lock, work.Unseen():
        for read in _reads.pop(tensor.untyped_storage().data_ptr(), []):
            _is_intact(read)


def finish(clock: Clock) -> None:
    """The host has waited for the work up to `clock`."""
    with _lock, work.Unseen():
        for address, reads in list(_reads.items()):
            unfinished = []
            for read in reads:
                if covers(clock, read.stream, read.tick):
                    _is_intact(read)
                else:
                    unfinished.append(read)
            if unfinished:
                _reads[address] = unfinished
            else:
                del _reads[address]


def _is_intact(read: _Read) -> bool:
    """Reports it if not."""
    now = _bytes(read.tensor)
    if torch.equal(now, read.contents):
        return True
    dtype = read.tensor.dtype
    at = int((now != read.contents).nonzero()[0]) // dtype.itemsize
    # Not raised, as that could end vLLM's output thread. `inside/swallowed.py` journals it as it is made.
    HostRaceError(
        f"The host changed a pinned buffer before it had waited for {read.reader}, which reads it.\n"
        f"Element {at} of {dtype} {tuple(read.tensor.shape)} went from "
        f"{read.contents.view(dtype)[at].item()} to {now.view(dtype)[at].item()}. "
        "A GPU that runs behind the host would read the new value.",
    )
    return False
