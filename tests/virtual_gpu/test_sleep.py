"""What a pool that can sleep holds, and that nothing hides the loss of it."""

import contextlib
import ctypes

import pytest
import torch
from torch.nn.functional import linear

from pytest_kvguard.domain.errors import FreedInputError, OutOfBoundsError
from pytest_kvguard.virtual_gpu import cudart, sleep
from pytest_kvguard.virtual_gpu.memory import DRIVER, JUNK_BYTE


def new_pool():
    handles = []
    sleep.init_module(handles.append, None)
    allocator = torch.cuda.memory.CUDAPluggableAllocator(None, "my_malloc", "my_free")
    return torch.cuda.memory.MemPool(allocator._allocator), handles


@contextlib.contextmanager
def in_a_pool():
    pool, handles = new_pool()
    with torch.cuda.memory.use_mem_pool(pool):
        yield handles


def addresses(handles):
    return sorted(handle[2] for handle in handles)


def test_a_pool_holds_the_devices_tensors_that_outlive_it_and_no_others():
    outside = torch.ones(4, device="cuda")
    with in_a_pool() as handles:
        host = torch.ones(4)
        others = [host, host + 1, host.pin_memory(), outside.cpu(), outside[1:], outside.add_(1)]
        made = [
            torch.zeros(4, device="cuda"),
            torch.tensor([1], device="cuda"),
            host.to("cuda"),
            outside * 2 + 1,
        ]
        with torch.device("cuda"):
            made.append(torch.empty(4))
    assert addresses(handles) == sorted(each.data_ptr() for each in made)
    assert not {each.data_ptr() for each in others} & set(addresses(handles))


def test_the_innermost_pool_takes_a_tensor_and_knows_when_it_is_freed():
    (outer, _), (inner, _) = new_pool(), new_pool()
    with torch.cuda.use_mem_pool(outer), torch.cuda.use_mem_pool(inner):
        tensor = torch.ones(4, device="cuda")
    assert (outer.snapshot(), [each["allocated_size"] for each in inner.snapshot()]) == ([], [16])
    del tensor
    assert [each["blocks"][0]["state"] for each in inner.snapshot()] == ["inactive"]


def test_a_graph_keeps_its_results_in_the_pool_that_it_is_given():
    (pool, handles), source = new_pool(), torch.ones(4, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph(), pool=pool.id):
        result = source + 1
    assert addresses(handles) == [result.data_ptr()]


@pytest.mark.parametrize("is_written", [False, True])
def test_discarded_memory_comes_back_as_junk_and_must_not_be_written_meanwhile(is_written):
    with in_a_pool() as handles:
        tensor = torch.zeros(4, dtype=torch.uint8, device="cuda")
    sleep.python_unmap_and_release(*handles[0])
    if is_written:
        tensor[2] = 1
        with pytest.raises(OutOfBoundsError, match="was written while it slept"):
            sleep.python_create_and_map(*handles[0])
    else:
        sleep.python_create_and_map(*handles[0])
        assert tensor.tolist() == [JUNK_BYTE] * 4


def test_the_extensible_caches_pages_come_back_as_junk():
    size, seen = DRIVER.granularity(), []
    address = DRIVER.reserve(size)
    for _ in range(2):
        DRIVER.map(address, size, 0)
        DRIVER.set_access(address, size, 0)
        seen.append(set(ctypes.string_at(address, size)))
        DRIVER.unmap(address, size)
    DRIVER.free_reserved(address, size)
    assert seen == [{0}, {JUNK_BYTE}]


def discard(_weight, handle):
    sleep.python_unmap_and_release(*handle)
    sleep.python_create_and_map(*handle)


def restore(weight, _handle):
    backup = torch.full((2, 2), 3.0, dtype=torch.float16)
    cudart.Library.cudaMemcpy(weight.data_ptr(), backup.data_ptr(), backup.nbytes)


CHANGES = {
    "discarded": discard,
    "restored": restore,
    "a shard is loaded": lambda weight, _handle: weight.data[1:].copy_(torch.zeros(1, 2)),
    "an element is set": lambda weight, _handle: weight.data.__setitem__((0, 1), 5),
    "scaled": lambda weight, _handle: weight.data.mul_(torch.tensor(2)),
    "initialised": lambda weight, _handle: torch.nn.init.constant_(weight, 2),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("replays", [False, True])
@pytest.mark.parametrize("is_batched", [False, True])
def test_a_product_follows_its_weight(change, replays, is_batched):
    with in_a_pool() as handles:
        weight = torch.nn.Parameter(torch.ones(2, 2, dtype=torch.float16, device="cuda"), False)
    by_head = torch.nn.Parameter(weight.T[None], False)

    def multiply(tokens):
        return torch.bmm(tokens[None], by_head)[0] if is_batched else linear(tokens, weight)

    identity, graph = torch.eye(2, dtype=torch.float16, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = multiply(identity)
    before = multiply(identity).tolist()
    CHANGES[change](weight, handles[0])
    graph.replay()
    assert before != (replayed if replays else multiply(identity)).tolist() == weight.T.tolist()


def test_a_graph_does_not_keep_a_weight_that_has_been_replaced():
    weight, tokens = (torch.ones(2, 2, dtype=torch.float16, device="cuda") for _ in range(2))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        linear(tokens, weight)
    weight.data = weight * 2
    with pytest.raises(FreedInputError):
        graph.replay()
