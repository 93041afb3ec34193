"""CUDA graphs. A capture records each kernel with its addresses and scalars, and a replay runs just those."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from pytest_kvguard.virtual_gpu import launches, streams, work
from pytest_kvguard.virtual_gpu.graphs import collectives
from pytest_kvguard.virtual_gpu.graphs.graph import Graph
from pytest_kvguard.virtual_gpu.triton_cpu import launch as triton_launch


@contextlib.contextmanager
def _capture(cuda_graph: Graph, pool: Any = None, stream: Any = None, **_settings: Any) -> Iterator[None]:
    streams.synchronize()
    with streams.using(stream):
        cuda_graph.capture_begin(pool)
        try:
            yield
        finally:
            cuda_graph.capture_end()


def install() -> None:
    vars(triton_launch).update(submit=launches.submit_compiled)
    collectives.install()
    vars(torch.cuda).update(
        CUDAGraph=Graph,
        graph=_capture,
        graph_pool_handle=lambda: (0, 1),
        is_current_stream_capturing=work.is_capturing,
    )
