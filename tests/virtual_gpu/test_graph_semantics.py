"""Capture and replay on the virtual GPU, against what CUDA documents."""

import contextlib

import pytest
import torch
import triton
import triton.language as tl
from torch._higher_order_ops import triton_kernel_wrap

from pytest_kvguard.conformance import catalogue
from pytest_kvguard.domain.errors import CaptureError, FreedInputError, KernelRuleError
from pytest_kvguard.inside.conformance.calls import cuda
from pytest_kvguard.support.addresses import Address
from pytest_kvguard.virtual_gpu import launches
from pytest_kvguard.virtual_gpu.kernels import flashinfer


@contextlib.contextmanager
def captured():
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        yield graph


def on_gpu(*values):
    return torch.tensor(values, dtype=torch.int32, device="cuda")


@triton.jit
def add(source, target, amount):
    tl.store(target + tl.arange(0, 2), tl.load(source + tl.arange(0, 2)) + amount)


def add_by_triton(source, target, amount):
    add[(1,)](source, target, amount)


def add_as_dynamo_traces_triton(source, target, amount):
    triton_kernel_wrap.triton_kernel_wrapper_mutation(
        kernel_idx=triton_kernel_wrap.kernel_side_table.add_kernel(add),
        constant_args_idx=triton_kernel_wrap.kernel_side_table.add_constant_args({}),
        grid=[(1, 1, 1)],
        tma_descriptor_metadata={},
        kwargs={"source": source, "target": target, "amount": amount},
    )


def add_by_torch(source, target, amount):
    target.copy_(source + amount)


def add_by_reference(source, target, amount):
    target.copy_(launches.launch(lambda values, more: on_gpu(*(values + more).tolist()), source, amount))


def add_by_reference_to_out(source, target, amount):
    launches.launch(torch.add, source, amount, out=target)


def add_by_triton_inside_a_kernel(source, target, amount):
    def outer(values, more):
        result = torch.empty_like(values)
        add_by_triton(values.clone(), result, more)
        return result

    target.copy_(launches.launch(outer, source, amount))


EACH_KIND_OF_KERNEL = pytest.mark.parametrize(
    "kernel",
    [
        add_by_triton,
        add_as_dynamo_traces_triton,
        add_by_torch,
        add_by_reference,
        add_by_reference_to_out,
        add_by_triton_inside_a_kernel,
    ],
)


@pytest.mark.parametrize(
    "trial",
    [each for each in catalogue.TRIALS if each.expects and each.call != "cuda:late_copy"],
    ids=lambda trial: trial.name,
)
def test_it_does_what_the_conformance_suite_expects_of_a_real_gpu(trial):
    outputs = getattr(cuda, trial.call.partition(":")[2])(None)
    assert {name: output.values.item() for name, output in outputs.items()} == trial.expects


@EACH_KIND_OF_KERNEL
def test_a_replay_reads_new_contents_at_old_addresses_with_old_scalars(kernel):
    source, target = on_gpu(1, 2), on_gpu(0, 0)
    with captured() as graph:
        kernel(source, target, 10)
    assert target.tolist() == [0, 0]
    source.copy_(on_gpu(3, 4))
    graph.replay()
    assert target.tolist() == [13, 14]


@EACH_KIND_OF_KERNEL
def test_an_input_must_outlive_its_graph(kernel):
    source, target = on_gpu(1, 2, 3), on_gpu(0, 0)
    with captured() as graph:
        kernel(source[1:], target, 10)
    graph.replay()  # the view is gone, but not its memory
    assert target.tolist() == [12, 13]
    del source
    with pytest.raises(FreedInputError, match=rf"torch.int32 \(2,\), at {__name__}:"):
        graph.replay()


def test_what_a_graph_makes_is_spoilt_until_a_replay_and_keeps_its_address():
    source = torch.ones(2, device="cuda")
    with captured() as graph:
        result = (source * 2).sum()
    address = result.data_ptr()
    assert result.isnan()
    graph.replay()
    assert (result.item(), result.data_ptr()) == (4, address)


@EACH_KIND_OF_KERNEL
def test_a_graph_says_which_memory_it_only_reads(kernel):
    source, target, unused = on_gpu(1, 2, 3), on_gpu(0, 0), on_gpu(0)
    with captured() as graph:
        kernel(source[:2], target, 1)
    reads = [graph.only_reads(Address.of(each)) for each in (source, source[2:], target, unused)]
    assert reads == [True, False, False, False]


WAITS = {
    "item": lambda values: values[0].item(),
    "tolist": lambda values: values.tolist(),
    "bool": lambda values: bool(values[0]),
    "cpu": lambda values: values.cpu(),
    "nonzero": lambda values: values.nonzero(),
    "mask": lambda values: values[values > 1],
    "repeat": lambda values: values.repeat_interleave(values),
    "tensor": lambda _values: torch.tensor([1], device="cuda"),
    "pageable": lambda values: values.copy_(torch.zeros(2), non_blocking=True),
    "host index": lambda values: values[torch.zeros(1, dtype=torch.int64)],
    "synchronize": lambda _values: torch.cuda.synchronize(),
    "stream": lambda _values: torch.cuda.current_stream().synchronize(),
    "event": lambda _values: torch.cuda.Event().synchronize(),
}
DOES_NOT_WAIT = {
    "host item": lambda _values: torch.ones(1).add(1).item(),
    "shape": lambda values: len(values),
    "fill by mask": lambda values: values.__setitem__(values > 1, 0),
    "sized repeat": lambda values: values.repeat_interleave(values, output_size=3),
    "event": lambda _values: torch.cuda.current_stream().wait_event(torch.cuda.Event()),
}


@pytest.mark.parametrize("name", WAITS)
def test_a_capture_refuses_to_wait_and_names_the_line(name):
    values = on_gpu(1, 2)
    WAITS[name](values.clone())
    with pytest.raises(CaptureError, match=f"At {__name__}:"), captured():
        WAITS[name](values)


@pytest.mark.parametrize("name", DOES_NOT_WAIT)
def test_a_capture_allows_what_needs_no_wait(name):
    values = on_gpu(1, 2)
    with captured():
        DOES_NOT_WAIT[name](values)
        assert torch.cuda.is_current_stream_capturing()
    assert values.tolist() == [1, 2]


def test_a_copy_from_pinned_memory_is_made_again_at_each_replay():
    pinned, target = torch.zeros(2, dtype=torch.int32, pin_memory=True), on_gpu(0, 0)
    with captured() as graph:
        target.copy_(pinned, non_blocking=True)
    pinned.fill_(7)
    graph.replay()
    assert target.tolist() == [7, 7]


def test_flashinfers_decode_reads_its_buffers_and_refuses_a_plan_that_they_have_outgrown():
    indptr, indices, last = on_gpu(0, 0), on_gpu(0, 0), on_gpu(0)
    buffers = {"indptr": indptr, "indices": indices, "last_page_len": last}
    workspace = torch.zeros(16, dtype=torch.uint8, device="cuda")
    with pytest.raises(KernelRuleError, match="needs its buffers"):
        flashinfer.PagedDecode(workspace, use_cuda_graph=True)
    wrapper = flashinfer.PagedDecode(
        workspace, use_cuda_graph=True, **{f"paged_kv_{name}_buffer": each for name, each in buffers.items()}
    )
    query = torch.zeros(1, 1, 64, dtype=torch.float16, device="cuda")
    pages = torch.arange(3, dtype=torch.float16, device="cuda").view(3, 1, 1, 1, 1).repeat(1, 2, 16, 1, 64)
    wrapper.plan(on_gpu(0, 1), on_gpu(1), on_gpu(4), 1, 1, 64, 16)
    with captured() as graph:
        out = wrapper.run(query, pages)
    indices.fill_(2)
    graph.replay()
    assert out.unique().tolist() == [2]
    indptr[1] = 2
    with pytest.raises(KernelRuleError, match="stale plan"):
        graph.replay()


def test_a_replay_runs_a_collective_again():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        sent, graph = torch.zeros(2, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            received = torch.empty(2, device="cuda")
            torch.distributed.all_to_all_single(received, sent, async_op=True).wait()
        sent.fill_(3)
        graph.replay()
        assert received.tolist() == [3, 3]
    finally:
        torch.distributed.destroy_process_group()
