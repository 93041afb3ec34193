"""The speed of Triton kernels that are compiled for the CPU, as ratios of CPU time measured in one run.

python benchmarks/compiled_triton.py [kernels case]
"""

import contextlib
import functools
import multiprocessing
import os
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import psutil
from speed import new_runtime

from pytest_kvguard import virtual_gpu
from pytest_kvguard.domain.findings import errors
from pytest_kvguard.engine.live import LiveEngine
from pytest_kvguard.matrix.case import Case
from pytest_kvguard.session.examiner import Examiner

LEAST_SPEED_UP, MOST_SLOWDOWN = 30, 1.5
REPEATS = 3
PAGE = 32
LENGTHS = (1024, 1000, 513, 7)


def paged_cache(lengths, *entry_shape):
    import torch

    columns = -(-max(lengths) // PAGE)
    pages = len(lengths) * columns
    return torch.randn(pages, PAGE, *entry_shape).half(), torch.randperm(pages).int().view(-1, columns)


def unified(queries, lengths):
    """TRITON_ATTN's kernel, with 4 query heads and 2 KV heads of 64."""
    import torch
    from vllm.v1.attention.ops.triton_unified_attention import unified_attention

    cache, table = paged_cache(lengths, 2, 2, 64)
    query = torch.randn(sum(queries), 4, 64).half()
    out = torch.zeros_like(query)
    call = functools.partial(
        unified_attention,
        q=query,
        k=cache[:, :, 0],
        v=cache[:, :, 1],
        out=out,
        cu_seqlens_q=torch.tensor([0, *queries]).cumsum(0).int(),
        max_seqlen_q=max(queries),
        seqused_k=torch.tensor(lengths).int(),
        max_seqlen_k=max(lengths),
        softmax_scale=64**-0.5,
        causal=True,
        window_size=(-1, -1),
        block_table=table,
        softcap=0,
        q_descale=None,
        k_descale=None,
        v_descale=None,
    )
    return call, out


def mla_decode(lengths):
    """TRITON_MLA's two kernels, with 16 heads of 512 + 64, in 4 splits."""
    import torch
    from vllm.v1.attention.ops.triton_decode_attention import decode_attention_fwd

    cache, table = paged_cache(lengths, 1, 576)
    rows = (len(lengths), 16)
    query, out, scale = torch.randn(*rows, 576).half(), torch.zeros(*rows, 512).half(), torch.ones(())
    tensors = (query, cache, cache[..., :512], out, torch.zeros(rows), table, torch.tensor(lengths).int())
    splits = (torch.zeros(*rows, 4, 513), 4)
    call = functools.partial(
        decode_attention_fwd, *tensors, *splits, 576**-0.5, PAGE, k_scale=scale, v_scale=scale, is_mla=True
    )
    return call, out


BATCHES = {
    "unified attention, a prefill of 512": functools.partial(unified, [512], [512]),
    "unified attention, 4 decodes up to 1,024": functools.partial(unified, [1] * 4, LENGTHS),
    "unified attention, a mixed batch": functools.partial(unified, [1, 64, 17, 7], LENGTHS),
    "MLA, 4 decodes up to 1,024": functools.partial(mla_decode, LENGTHS),
}


def time_batches(is_interpreted):
    """Each batch's least CPU time and its output. It changes this process for good."""
    if is_interpreted:
        virtual_gpu.ENVIRONMENT["TRITON_INTERPRET"] = "1"
    virtual_gpu.install((9, 0))
    import torch

    if is_interpreted:
        from pytest_kvguard.virtual_gpu import interpreter

        interpreter.install()
    measured = {}
    for name, make in BATCHES.items():
        torch.manual_seed(0)
        with torch.device("cuda"):
            call, out = make()
        seconds = []
        for _ in range(REPEATS):  # the first may compile
            started = time.process_time()
            call()
            seconds.append(time.process_time() - started)
        measured[name] = min(seconds), out.float().numpy()
    return measured


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def kernels():
    compiled, interpreted = in_new_process(time_batches, False), in_new_process(time_batches, True)
    for name in BATCHES:
        (fast, found), (slow, expected) = compiled[name], interpreted[name]
        difference = abs(found - expected).max() / abs(expected).max()
        yield (
            f"{name}: interpreted {1000 * slow:.0f} ms, compiled {1000 * fast:.1f} ms, {slow / fast:.0f}x; "
            f"outputs differ by {difference:.0e} of the largest"
        )
        if not difference < 1e-3:  # a step of fp16
            sys.exit("The outputs differ.")
        if slow / fast < LEAST_SPEED_UP:
            sys.exit(f"Too slow: it must be {LEAST_SPEED_UP} times faster.")


def cpu_seconds():
    """Of this process and of those under it that still run."""
    return sum(sum(each.cpu_times()[:2]) for each in [psutil.Process(), *psutil.Process().children(True)])


def time_case(case, runtime):
    """From the engine's start to the end of its checks. Gives CPU time, wall time, and the work done."""
    cpu, wall = cpu_seconds(), time.monotonic()
    with contextlib.closing(
        Examiner(case.spec, [case.ask], LiveEngine(case, runtime), runtime.settings)
    ) as it:
        it.start()
        for check in case.ask.checks:
            it.carry_out(check, case.ask)
        cpu, wall = cpu_seconds() - cpu, time.monotonic() - wall
        if errors(it.record.findings) or it.record.coverage.gaps:
            sys.exit(f"{case.id} does not pass.")
        return cpu, wall, {name: run.workload for name, run in it.examination.runs.items()}


def case():
    backends = ("FLASH_ATTN", "TRITON_ATTN")
    rounds = {backend: [] for backend in backends}
    with new_runtime() as runtime:
        for backend in backends * (1 + REPEATS):
            rounds[backend].append(time_case(Case(backend=backend, block_size=32, length="autofit"), runtime))
    medians, workloads = {}, {}
    for backend in backends:
        cpu, wall, (workloads[backend], *_) = zip(*rounds[backend][1:], strict=True)  # the first warms caches
        medians[backend] = statistics.median(cpu)
        yield (
            f"{backend}, {len(workloads[backend])} workloads: {medians[backend]:.2f} s of CPU, "
            f"{statistics.median(wall):.2f} s of wall time"
        )
    if workloads["TRITON_ATTN"] != workloads["FLASH_ATTN"]:
        sys.exit("The two cases ran different workloads.")
    ratio = medians["TRITON_ATTN"] / medians["FLASH_ATTN"]
    yield f"TRITON_ATTN takes {ratio:.2f} times the CPU time of FLASH_ATTN"
    if ratio > MOST_SLOWDOWN:
        sys.exit(f"Too slow: the limit is {MOST_SLOWDOWN} times.")


if __name__ == "__main__":
    benchmarks = {each.__name__: each for each in (kernels, case)}
    print(f"{len(os.sched_getaffinity(0))} cores, virtual GPU")
    for name in sys.argv[1:] or benchmarks:
        for line in benchmarks[name]():
            print(line, flush=True)
