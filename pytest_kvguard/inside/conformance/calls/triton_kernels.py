"""Small Triton kernels, compiled for the GPU on one side and for the CPU on the other. They need no vLLM."""

# Triton reads a kernel's annotations as its own types.
# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import torch
import triton
import triton.language as tl

from pytest_kvguard.inside.conformance.lab import (
    LENGTHS,
    Lab,
    Outputs,
    close,
    exact,
    ints,
    torch_dtype,
    unwritten,
)

_COUNT = 256


@triton.jit
def _gather(cache, table, lengths, out, columns, PAGE: tl.constexpr, SIZE: tl.constexpr, COUNT: tl.constexpr):
    request, positions, within = tl.program_id(0), tl.arange(0, COUNT), tl.arange(0, SIZE)[None, :]
    is_used = positions < tl.load(lengths + request)
    pages = tl.load(table + request * columns + positions // PAGE, mask=is_used, other=0).to(tl.int64)
    slots = pages * PAGE + positions % PAGE
    entries = tl.load(cache + slots[:, None] * SIZE + within, mask=is_used[:, None], other=0.0)
    tl.store(out + (request * COUNT + positions)[:, None] * SIZE + within, entries)


def paged_gather(lab: Lab, page: int) -> Outputs:
    pages = lab.pages(page)
    cache, table = pages.cache(32, dtype="bfloat16"), pages.table()
    out = unwritten(len(LENGTHS), _COUNT, 32, dtype="bfloat16")
    lab.call(_gather[(len(LENGTHS),)], cache, table, ints(LENGTHS), out, table.shape[1], page, 32, _COUNT)
    return {"out": exact(out)}


@triton.jit
def _integers(values, out, divisor, COUNT: tl.constexpr):
    at = tl.arange(0, COUNT)
    value = tl.load(values + at)
    tl.store(out + at, value // divisor)
    tl.store(out + COUNT + at, value % divisor)
    # It wraps at 32 bits, as an offset in a large pool does.
    tl.store(out + 2 * COUNT + at, value * 70000 * 70000)
    tl.store(out + 3 * COUNT + at, value.to(tl.int64) * 70000 * 70000)


def integers(lab: Lab) -> Outputs:
    values, out = ints(lab.shuffled(_COUNT)) - _COUNT // 2, ints([[0] * _COUNT] * 4, "int64")
    lab.call(_integers[(1,)], values, out, 7, _COUNT)
    return {"out": exact(out)}


@triton.jit
def _cast(values, narrow, wide, COUNT: tl.constexpr):
    at = tl.arange(0, COUNT)
    narrowed = tl.load(values + at).to(narrow.dtype.element_ty)
    tl.store(narrow + at, narrowed)
    tl.store(wide + at, narrowed.to(tl.float32))


def cast(lab: Lab, dtype: str) -> Outputs:
    step = torch.finfo(torch_dtype(dtype)).eps
    edges = [1 + step / 2, 1 + 3 * step / 2, 0.0, 0.003, 447.0, 465.0, 1000.0, -60000.0]  # ties; fp8's limits
    values = lab.normal(_COUNT)
    values[: len(edges)] = ints(edges, "float32")
    narrow, wide = unwritten(_COUNT, dtype=dtype), unwritten(_COUNT, dtype="float32")
    lab.call(_cast[(1,)], values, narrow, wide, _COUNT)
    return {"narrow": exact(narrow), "wide": exact(wide)}


@triton.jit
def _arithmetic(lefts, rights, out, COUNT: tl.constexpr):
    at = tl.arange(0, COUNT)
    left, right = tl.load(lefts + at), tl.load(rights + at)
    tl.store(out + at, left + right)
    tl.store(out + COUNT + at, left * right)
    tl.store(out + 2 * COUNT + at, tl.where(left < right, left, right))


def arithmetic(lab: Lab, dtype: str) -> Outputs:
    left, right = (lab.normal(_COUNT, dtype=dtype) for _ in range(2))
    out = unwritten(3, _COUNT, dtype=dtype)
    lab.call(_arithmetic[(1,)], left, right, out, _COUNT)
    return {"out": exact(out)}


@triton.jit
def _dot(lefts, rights, out, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    tl.store(out + at, tl.dot(tl.load(lefts + at), tl.trans(tl.load(rights + at))))


def dot(lab: Lab, dtype: str) -> Outputs:
    left, right = (lab.normal(64, 64, dtype=dtype) for _ in range(2))
    out = unwritten(64, 64, dtype="float32")
    lab.call(_dot[(1,)], left, right, out, 64)
    return {"out": close(out)}
