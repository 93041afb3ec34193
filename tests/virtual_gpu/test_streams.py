"""Races: the host with the device over pinned memory, and one stream with a copy on another."""

import operator
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from races import races

from pytest_kvguard.domain.errors import KernelRuleError, StreamRaceError
from pytest_kvguard.virtual_gpu import in_flight, launches, transfers
from pytest_kvguard.virtual_gpu.kernels import flashinfer, releases


def pinned():
    return torch.zeros(4, dtype=torch.int32, pin_memory=True)


def on_gpu():
    return torch.ones(4, dtype=torch.int32, device="cuda")


def workspace():
    return torch.zeros(16, dtype=torch.uint8, device="cuda")


def test_pinned_memory_is_truthful_and_a_transfer_is_a_copy():
    pageable = torch.zeros(4)
    downloaded = on_gpu().to("cpu", non_blocking=True)
    assert [each.is_pinned() for each in (pinned(), pinned()[1:], pageable.pin_memory(), downloaded)] == [
        True
    ] * 4
    assert [each.is_pinned() for each in (pageable, pinned() + 1, on_gpu(), on_gpu().cpu())] == [False] * 4
    assert pageable.to("cuda").data_ptr() != pageable.data_ptr() == pageable.to("cpu").data_ptr()


@triton.jit
def first(source, target):
    tl.store(target, tl.load(source))


def replay_upload(host):
    graph, target = torch.cuda.CUDAGraph(), on_gpu()
    with torch.cuda.graph(graph):
        target.copy_(host, non_blocking=True)
    graph.replay()


READERS = {
    "copy_": lambda host: on_gpu().copy_(host, non_blocking=True),
    "to": lambda host: host.to("cuda", non_blocking=True),
    "torch, mapped": lambda host: transfers.mapped_view(host) + 1,
    "triton, mapped": lambda host: first[(1,)](transfers.mapped_view(host), on_gpu()),
    "triton, pinned": lambda host: first[(1,)](host, on_gpu()),
    "replay": replay_upload,
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("waits", [False, True])
def test_the_host_must_wait_before_it_changes_what_the_device_reads(reader, waits):
    host = pinned()
    with races() as found:
        READERS[reader](host)
        if waits:
            torch.cuda.current_stream().synchronize()
        host.numpy()[2] = 9
    assert len(found) == (not waits)
    for message in found:
        assert "Element 2 of torch.int32 (4,) went from 0 to 9" in message
        assert f" at {__name__}:" in message


def wait_on_another_stream(follows):
    other, main = torch.cuda.Stream(), torch.cuda.current_stream()
    if follows:
        other.wait_stream(main)
    other.record_event().synchronize()


def poll(event):
    while not event.query():
        pass


WAITS = {
    "a later event": (lambda _earlier: torch.cuda.current_stream().record_event().synchronize(), True),
    "an earlier event": (lambda earlier: earlier.synchronize(), False),
    "a stream that follows": (lambda _earlier: wait_on_another_stream(follows=True), True),
    "another stream": (lambda _earlier: wait_on_another_stream(follows=False), False),
    "one poll": (lambda _earlier: torch.cuda.current_stream().query(), False),
    "polling until it is done": (lambda _earlier: poll(torch.cuda.current_stream().record_event()), True),
    "a value of the device's": (lambda _earlier: on_gpu()[0].item(), True),
    "a value of the host's": (lambda _earlier: torch.ones(1).item(), False),
    "a blocking copy": (lambda _earlier: on_gpu().cpu(), True),
    "a non-blocking copy": (lambda _earlier: on_gpu().to("cpu", non_blocking=True), False),
}


@pytest.mark.parametrize("name", WAITS)
def test_a_wait_covers_only_the_work_that_comes_before_it(name):
    (wait, covers), host = WAITS[name], pinned()
    earlier = torch.cuda.current_stream().record_event()
    with races() as found:
        host.to("cuda", non_blocking=True)
        wait(earlier)
        host += 1
    assert len(found) == (not covers)


def test_the_host_may_change_what_is_not_being_read():
    host, pageable = pinned(), torch.zeros(4)
    with races() as found:
        host[:2].to("cuda", non_blocking=True)
        pageable.to("cuda", non_blocking=True)
        host[2:] = 5
        host[:2] = 0  # as it was
        pageable += 1
    assert found == []


LOOKS = {
    "tolist": lambda tensor, _array: tensor.tolist(),
    "item": lambda tensor, _array: tensor[1].item(),
    "array's tolist": lambda _tensor, array: array.tolist(),
    "array's element": lambda _tensor, array: array[1:][0],
    "array's sum": lambda _tensor, array: array + 1,
    "array's copy": lambda _tensor, array: array.copy(),
    "array's astype": lambda _tensor, array: array.astype("int64"),
    "clone": lambda tensor, _array: tensor.clone().tolist(),
    "max": lambda tensor, _array: tensor.max().item(),
    "long": lambda tensor, _array: tensor.long().tolist(),
    "to": lambda tensor, _array: tensor.to(torch.int64),
    "copy_": lambda tensor, _array: pinned().copy_(tensor),
    "assignment": lambda tensor, _array: operator.setitem(pinned(), slice(4), tensor),
    "some elements": lambda tensor, _array: tensor[[0, 2]],
}


@pytest.mark.parametrize("look", LOOKS)
@pytest.mark.parametrize("waits", [False, True])
def test_the_host_must_wait_before_it_reads_what_the_device_copies(look, waits):
    with races() as found:
        tensor = on_gpu().to("cpu", non_blocking=True)
        array, arrived = tensor.numpy(), torch.cuda.current_stream().record_event()
        if waits:
            arrived.synchronize()
        LOOKS[look](tensor, array)
    assert len(found) == (not waits)
    assert all(f"At {__name__}:" in message and f"the copy at {__name__}:" in message for message in found)


def test_the_host_may_read_beside_what_is_arriving():
    host = pinned()
    with races() as found:
        host[:2].copy_(on_gpu()[:2], non_blocking=True)
        assert host[2:].tolist() == host.numpy()[2:].tolist() == [0, 0]
        assert host[2:].clone().tolist() == host[[2, 3]].tolist() == host.numpy()[2:].copy().tolist()
    assert found == []


NO_LOOKS = {
    "views": lambda tensor: tensor[1:].view(-1, 1).detach().contiguous(),
    "its like": torch.zeros_like,
    "a new one": lambda tensor: tensor.new_zeros(2),
    "no conversion": lambda tensor: tensor.int().to(torch.int32).cpu(),
    "none of an array": lambda tensor: tensor.numpy().astype("int32", copy=False),
    "an upload that follows": lambda tensor: on_gpu().copy_(tensor, non_blocking=True),
}


@pytest.mark.parametrize("use", NO_LOOKS)
def test_the_host_may_handle_what_is_arriving_if_it_reads_none_of_it(use):
    with races() as found:
        NO_LOOKS[use](on_gpu().to("cpu", non_blocking=True))
    assert found == []


def test_a_kernel_cannot_reach_pageable_memory():
    with pytest.raises(KernelRuleError, match="first: source is in pageable memory"):
        first[(1,)](torch.zeros(4, dtype=torch.int32), on_gpu())


def replay_sum(tensor):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total = tensor + 1
    graph.replay()
    return total


def replay_of(write):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        write()
    return graph.replay


def replayed(write, tensor):
    replay_of(lambda: write(tensor))()
    return tensor


def negate_by_reference(tensor):
    return launches.launch(torch.neg, tensor, out=tensor)


WRITERS = {
    "a replay, in place": lambda tensor: replayed(lambda each: each.add_(1), tensor),
    "a replay of triton": lambda tensor: replayed(lambda each: first[(1,)](each, each), tensor),
    "a replay of a reference": lambda tensor: replayed(negate_by_reference, tensor),
    "a reference, to out": negate_by_reference,
    **{
        name: lambda tensor, name=name: getattr(operator, name)(tensor, 1)
        for name in ("ior", "iand", "ixor", "ilshift", "irshift", "iadd", "imod", "ipow", "ifloordiv")
    },
    "torch, of a list": lambda tensor: torch.cat([tensor, tensor]),
    "torch, among others": lambda tensor: tensor.topk(2).indices,
    "torch, to out": lambda tensor: torch.add(on_gpu(), 1, out=tensor),
    "a factory": lambda _tensor: on_gpu(),
    "a reference": lambda tensor: launches.launch(torch.neg, tensor),
    "a replay": replay_sum,
    "torch, in place": lambda tensor: tensor.add_(1),
    "torch, anew": lambda tensor: tensor + 1,
    "triton": lambda tensor: (first[(1,)](on_gpu(), tensor), tensor)[1],
    "an upload": lambda tensor: tensor.copy_(pinned(), non_blocking=True),
}


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("waits", ["the stream", "the host", "too early", "nobody"])
@pytest.mark.parametrize("non_blocking", [False, True])
def test_a_download_must_follow_what_writes_its_source(writer, waits, non_blocking):
    main, other = torch.cuda.current_stream(), torch.cuda.Stream()
    with races(StreamRaceError) as found:
        blank = on_gpu()
        if waits == "too early":
            other.wait_stream(main)
        source = WRITERS[writer](blank)
        if waits == "the stream":
            other.wait_stream(main)
        if waits == "the host":
            main.synchronize()
        with other:
            source.to("cpu", non_blocking=non_blocking)
    assert len(found) == (waits in ("too early", "nobody"))
    assert all(f"has not waited for the work at {__name__}:" in message for message in found)


@pytest.mark.parametrize("care", ["keeps it", "records it", "records another", "own stream", "none"])
def test_the_source_of_a_download_on_another_stream_must_outlive_it(care):
    main = torch.cuda.current_stream()
    other = main if care == "own stream" else torch.cuda.Stream()
    with races(StreamRaceError) as found:
        source = on_gpu() + 1
        other.wait_stream(main)
        with other:
            downloaded = source.to("cpu", non_blocking=True)
        if care.startswith("records"):
            source.record_stream(other if care == "records it" else main)
        if care != "keeps it":
            del source
        other.synchronize()
    assert (downloaded.tolist(), len(found)) == ([2] * 4, care in ("records another", "none"))


@pytest.mark.parametrize("overwritten", [4, 3])
def test_the_source_of_a_download_may_go_once_all_of_its_result_is_overwritten(overwritten):
    main, other, host = torch.cuda.current_stream(), torch.cuda.Stream(), pinned()
    with races(StreamRaceError) as found:
        earlier, later = on_gpu(), on_gpu()
        other.wait_stream(main)
        with other:
            host.copy_(earlier, non_blocking=True)
            del earlier
            host[:overwritten].copy_(later[:overwritten], non_blocking=True)
    assert len(found) == (overwritten < 4)


def upload_twice(excused, watched):
    on_gpu().copy_(excused, non_blocking=True)
    on_gpu().copy_(watched, non_blocking=True)


def test_an_excused_read_is_one_line_and_not_its_whole_function():
    excused, watched = pinned(), pinned()
    excuse = {f"{__name__}:upload_twice": "on_gpu().copy_(excused"}
    with races() as found, mock.patch.dict(in_flight._USE_NO_CHANGED_ENTRY, excuse):
        upload_twice(excused, watched)
        excused[0], watched[1] = 1, 1
    assert ["Element 1 " in message for message in found] == [True]


def download_on_another_stream(source, care):
    main, other = torch.cuda.current_stream(), torch.cuda.Stream()
    other.wait_stream(main)
    with other:
        downloaded = source.to("cpu", non_blocking=True)
    if care == "the stream waits":
        main.wait_stream(other)
    if care == "the host waits":
        other.synchronize()
    return downloaded


@pytest.mark.parametrize("care", ["the stream waits", "the host waits", "writes beside it", "none"])
def test_the_source_of_a_download_must_not_be_written_under_it(care):
    source = on_gpu()
    with races(StreamRaceError) as found:
        downloaded = download_on_another_stream(source[:2], care)
        (source[2:] if care == "writes beside it" else source).zero_()
    assert (downloaded.tolist(), len(found)) == ([1, 1], care == "none")


@pytest.mark.parametrize("care", ["the stream waits", "writes beside it", "only reads it", "none"])
def test_a_replay_must_not_write_the_source_of_a_download(care):
    source = on_gpu()
    part = source[2:] if care == "writes beside it" else source
    replay = replay_of(part.neg if care == "only reads it" else part.neg_)
    with races(StreamRaceError) as found:
        downloaded = download_on_another_stream(source[:2], care)
        replay()
    assert (downloaded.tolist(), len(found)) == ([1, 1], care == "none")


@pytest.mark.parametrize("waits", ["the host", "the plan", "nobody"])
def test_flashinfers_decode_may_plan_again_only_once_its_last_plan_has_gone(waits):
    wrapper, device = flashinfer.PagedDecode(workspace()), "cuda" if waits == "the plan" else "cpu"
    pages = [torch.tensor(each, dtype=torch.int32, device=device) for each in ([0, 1], [1], [4])]
    with races() as found:
        wrapper.plan(*pages, 1, 1, 64, 16)
        if waits == "the host":
            torch.cuda.current_stream().synchronize()
        wrapper.plan(*pages, 1, 1, 64, 16)
    assert len(found) == (waits == "nobody")


@pytest.mark.parametrize(("release", "races_seen"), [("0.6.12", 1), ("0.7.2", 1), ("0.7.6", 0)])
def test_flashinfers_newer_prefill_guards_its_own_plan(release, races_seen):
    wrapper, totals = flashinfer.RaggedPrefill(workspace()), torch.tensor([0, 4], dtype=torch.int32)
    with races() as found, mock.patch.object(releases.installation, "version", return_value=release):
        wrapper.plan(totals, totals, 1, 1, 64)
        wrapper.plan(totals, totals, 1, 1, 64)
    assert len(found) == races_seen
