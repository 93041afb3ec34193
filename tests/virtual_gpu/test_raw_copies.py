"""Copies by address, as the offloaders make them."""

import ctypes

import pytest
import torch
from races import races

from pytest_kvguard.domain.errors import KernelRuleError, OutOfBoundsError, StreamRaceError
from pytest_kvguard.virtual_gpu import cudart
from pytest_kvguard.virtual_gpu.cudart import Status
from pytest_kvguard.virtual_gpu.kernels.swaps import swap_blocks_batch

BLOCK = 16


def pools():
    device = torch.arange(4 * BLOCK, dtype=torch.uint8, device="cuda").view(4, BLOCK)
    return device, torch.zeros(4, BLOCK, dtype=torch.uint8)


def swap(source, target, size=BLOCK, **options):
    swap_blocks_batch(
        *(torch.tensor([each], **options) for each in (source.data_ptr(), target.data_ptr(), size))
    )


def through_the_driver(source, target, stream, size=BLOCK):
    arrays = [ctypes.c_uint64(each) for each in (target.data_ptr(), source.data_ptr(), size)]
    return cudart.memcpy_batch_async(*map(ctypes.addressof, arrays), 1, 0, 0, 1, 0, stream.cuda_stream)


@pytest.mark.parametrize("way", ["op", "driver"])
def test_a_copy_moves_its_block_alone_and_is_unfinished_at_first(way):
    (device, host), stream = pools(), torch.cuda.Stream()
    if way == "op":
        with stream:
            swap(device[1], host[2])
    else:
        assert through_the_driver(device[1], host[2], stream) == Status.SUCCESS
    done = stream.record_event()
    assert [done.query(), done.query()] == [False, True]
    assert host.tolist() == [[0] * BLOCK, [0] * BLOCK, device[1].tolist(), [0] * BLOCK]


def test_a_copy_stays_inside_live_tensors():
    device, host = pools()
    with pytest.raises(OutOfBoundsError, match="reads 17 bytes from byte 48 of a tensor of 64 bytes"):
        swap(device[3], host[0], BLOCK + 1)
    with pytest.raises(OutOfBoundsError, match="a size of -1 bytes"):
        swap(device[0], host[0], -1)
    assert through_the_driver(device[0], host[3], torch.cuda.Stream(), BLOCK + 1) == Status.INVALID_VALUE
    with pytest.raises(OutOfBoundsError, match="writes 0x40, which is in no live tensor"):
        cudart.Library.cudaMemcpy(0x40, device.data_ptr(), BLOCK)
    assert not host.any()


def test_the_lists_are_int64_on_the_host_and_the_driver_refuses_the_default_stream():
    device, host = pools()
    with pytest.raises(KernelRuleError, match="src_ptrs must be on the host"):
        swap(device[0], host[0], device="cuda")
    with pytest.raises(KernelRuleError, match="src_ptrs must be int64"):
        swap(device[0], host[0], dtype=torch.uint64)
    assert through_the_driver(device[0], host[0], torch.cuda.default_stream()) == Status.INVALID_VALUE


def test_allocated_host_memory_takes_a_copy_of_just_its_size():
    device, _ = pools()
    start, status = cudart.Library.cudaHostAlloc(BLOCK)
    assert status == Status.SUCCESS
    cudart.Library.cudaMemcpy(start, device[1].data_ptr(), BLOCK)
    assert list(ctypes.string_at(start, BLOCK)) == device[1].tolist()
    with pytest.raises(OutOfBoundsError, match="across the edge of a registered range"):
        cudart.Library.cudaMemcpy(start, device.data_ptr(), BLOCK + 1)


def test_registration_pins_and_no_copy_crosses_its_edge():
    (device, host), runtime = pools(), torch.cuda.cudart()
    start = host.data_ptr()
    assert (runtime.cudaHostRegister(start, host.nbytes, 0).value, host.is_pinned()) == (0, True)
    assert runtime.cudaHostRegister(start + BLOCK, BLOCK, 0) == Status.ALREADY_REGISTERED
    assert (runtime.cudaHostUnregister(start).value, host.is_pinned()) == (0, False)
    assert runtime.cudaHostUnregister(start) == Status.NOT_REGISTERED

    runtime.cudaHostRegister(start, BLOCK, 0)
    with pytest.raises(OutOfBoundsError, match="across the edge of a registered range"):
        swap(device, host, 2 * BLOCK)
    runtime.cudaHostUnregister(start)


@pytest.mark.parametrize("direction", ["store", "load"])
@pytest.mark.parametrize("care", ["the stream waits", "the host waits", "writes beside it", "none"])
def test_a_block_must_not_be_written_while_it_is_copied(direction, care):
    (device, host), main, other = pools(), torch.cuda.current_stream(), torch.cuda.Stream()
    with races(StreamRaceError) as found:
        other.wait_stream(main)
        with other:
            swap(device[1], host[1]) if direction == "store" else swap(host[1], device[1])
        if care == "the stream waits":
            main.wait_stream(other)
        if care == "the host waits":
            other.synchronize()
        device[2 if care == "writes beside it" else 1].fill_(99)
    assert len(found) == (care == "none")
    assert all(f"1 of the 1 copies at {__name__}:" in message for message in found)


@pytest.mark.parametrize("is_ordered", [False, True])
def test_two_copies_to_one_block_must_be_in_order(is_ordered):
    (device, host), first, second = pools(), torch.cuda.Stream(), torch.cuda.Stream()
    with races(StreamRaceError) as found:
        through_the_driver(device[0], host[0], first)
        if is_ordered:
            second.wait_stream(first)
        through_the_driver(device[1], host[0], second)
    assert len(found) == (not is_ordered)
