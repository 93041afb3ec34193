"""Ops on tiles, memory and control flow, against torch or plain Python."""

from unittest import mock

import torch
import triton
import triton.language as tl

from pytest_kvguard.virtual_gpu.triton_cpu import front_end


def random(*shape, dtype=torch.float32):
    """Small whole numbers, whose sums and products are exact."""
    return torch.randint(-4, 5, shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def assert_rows(out, expected):
    for row, (found, wanted) in enumerate(zip(out, expected, strict=True)):
        wanted = torch.as_tensor(wanted).flatten().to(out.dtype)
        assert found[: len(wanted)].tolist() == wanted.tolist(), f"row {row}"


@triton.jit
def put(out, row, tile):
    """Into a row of 256."""
    tl.store(out + 256 * row + tl.arange(0, tile.numel), tl.reshape(tile, (tile.numel,)))


@triton.jit
def rearrange(values, positions, out):
    cube = tl.reshape(tl.load(values + tl.arange(0, 64)), (2, 4, 8))
    matrix, line = tl.reshape(cube, (4, 16)), tl.load(values + tl.arange(8, 16))
    put(out, 0, tl.permute(cube, (2, 0, 1)))
    put(out, 1, tl.trans(matrix + 1))
    put(out, 2, line[:, None] * 10 + tl.arange(0, 4)[None, :])
    put(out, 3, tl.join(matrix, matrix * 2))
    evens, odds = tl.split(tl.reshape(matrix, (32, 2)))
    put(out, 4, evens * 10 + odds)
    put(out, 5, tl.sort(tl.cat(line, line * 3, can_reorder=True)))
    put(out, 6, tl.gather(matrix, tl.reshape(tl.load(positions + tl.arange(0, 32)), (2, 16)), 0))
    put(out, 7, line + tl.load(values + tl.arange(5, 6)).item())


def shapes():
    values, positions, out = random(64), random(2, 16, dtype=torch.int32) % 4, torch.zeros(8, 256)
    rearrange[(1,)](values, positions, out)
    matrix, line = values.view(4, 16), values[8:16]
    expected = [
        values.view(2, 4, 8).permute(2, 0, 1),
        matrix.T + 1,
        line[:, None] * 10 + torch.arange(4),
        torch.stack([matrix, matrix * 2], -1),
        values[::2] * 10 + values[1::2],
        torch.cat([line, line * 3]).sort().values,
        matrix.gather(0, positions.long()),
        line + values[5],
    ]
    assert_rows(out, expected)


@triton.jit
def compose(scale, shift, next_scale, next_shift):
    return scale * next_scale, shift * next_scale + next_shift


@triton.jit
def combine(values, out):
    flat = tl.load(values + tl.arange(0, 64))
    cube = tl.reshape(flat, (2, 4, 8))
    for axis in tl.static_range(3):
        put(out, axis, tl.sum(cube, axis))
        put(out, 3 + axis, tl.cumsum(cube, axis))
    put(out, 6, tl.argmax(cube, 2))
    put(out, 7, tl.cumsum(cube, 1, reverse=True))
    put(out, 8, flat - tl.max(flat))
    signs = tl.where(flat < 0, -1.0, 1.0)
    put(out, 9, tl.associative_scan((signs, flat), 0, compose)[1])  # in which order matters
    put(out, 10, tl.histogram(flat.to(tl.int32) + 4, 16, mask=flat != 1))
    put(out, 11, tl.sum(cube.to(tl.float16), 1))
    put(out, 12, tl.cumsum(flat[None, :], 0) + tl.sum(flat[None, :], 0))


def reductions():
    values, out = random(64), torch.zeros(13, 256)
    combine[(1,)](values, out)
    cube, recurrence = values.view(2, 4, 8), [0]
    for value in values.tolist():
        recurrence.append(recurrence[-1] * (-1 if value < 0 else 1) + value)
    expected = [
        *(cube.sum(axis) for axis in range(3)),
        *(cube.cumsum(axis) for axis in range(3)),
        cube.argmax(2),
        cube.flip(1).cumsum(1).flip(1),
        values - values.max(),
        recurrence[1:],
        torch.bincount(values[values != 1].long() + 4, minlength=16),
        cube.sum(1),
        2 * values,
    ]
    assert_rows(out, expected)


@triton.jit
def multiply(left, right, total, LEFT: tl.constexpr, RIGHT: tl.constexpr, TOTAL: tl.constexpr):
    start = tl.reshape(tl.load(total + tl.arange(0, TOTAL[0])), TOTAL[1])
    a = tl.reshape(tl.load(left + tl.arange(0, LEFT[0])), LEFT[1])
    b = tl.reshape(tl.load(right + tl.arange(0, RIGHT[0])), RIGHT[1])
    product = tl.dot(a, b, start, out_dtype=start.dtype)
    tl.store(total + tl.arange(0, TOTAL[0]), tl.reshape(product, (TOTAL[0],)))


@triton.jit
def multiply_scaled(left, right, scales, total, FLIPPED: tl.constexpr):
    rows, depth, halves = tl.arange(0, 16)[:, None], tl.arange(0, 64)[None, :], tl.arange(0, 32)[None, :]
    plain, packed = tl.load(left + rows * 64 + depth), tl.load(right + rows * 32 + halves)
    powers = tl.load(scales + rows * 2 + tl.arange(0, 2)[None, :])
    if FLIPPED:
        product = tl.trans(tl.dot_scaled(packed, powers, "e2m1", tl.trans(plain), None, "e4m3"))
    else:
        product = tl.dot_scaled(plain, None, "e4m3", tl.trans(packed), powers, "e2m1")
    tl.store(total + rows * 16 + tl.arange(0, 16)[None, :], product)


def scaled_products():
    left = random(16, 64, dtype=torch.float8_e4m3fn)
    right = (torch.arange(512) * 37 % 256).to(torch.uint8).view(16, 32)
    scales = (125 + torch.arange(32) % 5).to(torch.uint8).view(16, 2)
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    codes = torch.stack([right & 15, right >> 4], dim=-1).flatten(1).long()
    values = torch.cat([magnitudes, -magnitudes])[codes] * (scales.float() - 127).exp2().repeat_interleave(
        32, 1
    )
    for is_flipped in (False, True):
        total = torch.zeros(16, 16)
        multiply_scaled[(1,)](left, right, scales, total, is_flipped)
        assert torch.equal(total, left.float() @ values.T)


def products():
    for batch, rows, columns, dtype, total_dtype in [
        ((), 16, 64, torch.float32, torch.float32),
        ((2,), 32, 16, torch.bfloat16, torch.float32),
        ((), 4, 8, torch.float16, torch.float16),
        ((), 16, 16, torch.float8_e4m3fn, torch.float32),
        ((), 16, 16, torch.int8, torch.int32),
        ((), 16, 16, torch.float64, torch.float64),
    ]:
        left, right = random(*batch, rows, 32, dtype=dtype), random(*batch, 32, columns, dtype=dtype)
        total = random(*batch, rows, columns, dtype=total_dtype)
        expected = total.double() + left.double() @ right.double()
        multiply[(1,)](
            left, right, total, *((each.numel(), tuple(each.shape)) for each in (left, right, total))
        )
        assert torch.equal(total.double(), expected), dtype


@triton.jit
def move(values, addresses, out, count):
    at = tl.arange(0, 32)
    put(out, 0, tl.load(values + at, mask=at < count, other=-9))
    put(out, 1, tl.load(values + at, mask=at % 3 == 0))
    put(out, 2, tl.load(values + 63 - 2 * at))
    tl.store(out + 3 * 256 + at, 5, mask=at >= count)
    put(out, 4, tl.load(tl.load(addresses).to(values.dtype) + at))
    put(out, 5, tl.load((values.to(tl.int64) + 8).to(values.dtype) + at))
    put(out, 6, tl.load(tl.where(at % 2 == 0, values + at, out + at)))
    block = tl.make_block_ptr(values, (7, 8), (8, 1), (2, 0), (4, 8), (1, 0))
    put(out, 7, tl.load(tl.advance(block, (2, 0)), boundary_check=(0,), padding_option="zero"))
    put(out, 8, tl.make_tensor_descriptor(values, [8, 8], [8, 1], [4, 4]).load([6, 4]))
    tl.store(addresses + 1, (values + 3).to(tl.int64))
    put(out, 9, tl.load(values + at + (at == 7) * 20))  # side by side but for one


def memory():
    values, other, out, at = random(64), random(32), torch.zeros(10, 256), torch.arange(32)
    addresses = torch.tensor([other.data_ptr(), 0])
    move[(1,)](values, addresses, out, 20)
    padded = torch.cat([values, torch.zeros(16)]).view(10, 8)
    expected = [
        values[:32].where(at < 20, -9),
        values[:32] * (at % 3 == 0),
        values[63 - 2 * at],
        5 * (at >= 20),
        other,
        values[2:34],
        values[:32].where((at % 2 == 0) | (at < 20), -9),
        torch.cat([values[32:56], torch.zeros(8)]),
        padded[6:, 4:],
        values[at + (at == 7) * 20],
    ]
    assert_rows(out, expected)
    assert addresses[1] == values[3:].data_ptr()


@triton.jit
def update(cells, values, before, reals, halves):
    at = tl.arange(0, 8)
    value, unsigned = tl.load(values + at), cells.to(tl.pointer_type(tl.uint32))
    shared = at // 2  # two lanes to a cell
    tl.atomic_and(cells + shared, value)
    tl.atomic_or(cells + 8 + shared, value)
    tl.atomic_xor(cells + 16 + shared, value)
    tl.atomic_add(cells + 24 + shared, value, mask=at != 1)
    tl.atomic_max(cells + 32 + shared, value)
    tl.atomic_min(cells + 40 + shared, value)
    tl.atomic_max(unsigned + 48 + shared, value.to(tl.uint32))
    tl.atomic_min(unsigned + 56 + shared, value.to(tl.uint32))
    tl.store(before + at, tl.atomic_xchg(cells + 64 + at, value))
    tl.store(before + 8 + at, tl.atomic_cas(cells + 72 + at, at, value))
    tl.atomic_add(reals + shared, value.to(tl.float32))
    tl.atomic_max(reals + 4 + shared, value.to(tl.float32))
    tl.atomic_cas(reals + 8, 1.0, 7.0)
    tl.atomic_add(halves + shared, value.to(tl.float16))


def atomics():
    start = torch.tensor([0, 6, 2, -3, 4, 1, -1, 7], dtype=torch.int32)
    values = torch.tensor([3, -2, 5, 12, -7, -1, 9, 1], dtype=torch.int32)
    cells, before = start.repeat(10, 1), torch.zeros(2, 8, dtype=torch.int32)
    reals, halves = torch.ones(9), torch.ones(4, dtype=torch.float16)
    update[(1,)](cells, values, before, reals, halves)
    three = torch.stack([start[:4], values[::2], values[1::2]]).long()
    first, second, third = three
    expected = [
        first & second & third,
        first | second | third,
        first ^ second ^ third,
        three.sum(0) - torch.tensor([values[1], 0, 0, 0]),
        three.amax(0),
        three.amin(0),
        (three % 2**32).amax(0),
        (three % 2**32).amin(0),
        values,
        values.where(start == torch.arange(8), start),
    ]
    assert_rows(cells, expected)
    assert_rows(before, [start, start])
    assert reals.tolist() == [*(1 + second + third).tolist(), *three[1:].amax(0).clamp(min=1).tolist(), 7]
    assert halves.tolist() == (1 + second + third).tolist()


@triton.jit
def first_above(values, limit):
    if tl.load(values) > limit:
        return 0
    if tl.load(values + 1) > limit:
        return 1
    return tl.load(values + 2).to(tl.int32)


@triton.jit(noinline=True)
def triple(value):
    return 3 * value


@triton.jit(debug=True)
def branch(values, out, count):
    program = tl.program_id(0) + tl.num_programs(0) * (
        tl.program_id(1) + tl.num_programs(1) * tl.program_id(2)
    )
    if program == 5:
        return
    out += 256 * program
    tl.assume(count > 0)
    tl.device_assert(count > 0)
    at = tl.arange(0, 4)
    previous, current, square = at, at + 1, at[:, None] * 4 + at[None, :]
    for _ in range(program):
        previous, current = current, previous + current
        square = tl.trans(square) + at[None, :]
    tl.store(out + at, previous)
    tl.store(out + 4 + tl.arange(0, 16), tl.reshape(square, (16,)))
    number, steps = program + 1, 0
    while number != 1:
        if number % 2 == 0:
            number //= 2
        else:
            number = triple(number) + 1
        steps += 1
    tl.store(out + 20, steps)
    tl.debug_barrier()
    tl.extra.cuda.gdc_wait()
    total = 0
    for step in range(count, program, -3):
        total += step + first_above(values, step - 8)
    tl.store(out + 21, total)
    tl.store(out + 22, first_above(values, program))
    tl.device_print("program", program)


def control_flow():
    values, out, at = torch.tensor([1.0, 3, 9]), torch.full((12, 256), -1), torch.arange(4)
    branch[(2, 3, 2)](values, out, 13)

    def above(limit):
        return 0 if limit < 1 else 1 if limit < 3 else 9

    def row(program):
        previous, current, square = at, at + 1, torch.arange(16).view(4, 4)
        for _ in range(program):
            previous, current, square = current, previous + current, square.T + at
        number, steps = program + 1, 0
        while number != 1:
            number, steps = 3 * number + 1 if number % 2 else number // 2, steps + 1
        total = sum(step + above(step - 8) for step in range(13, program, -3))
        return [*previous.tolist(), *square.flatten().tolist(), steps, total, above(program)]

    assert_rows(out, [[-1] * 23 if program == 5 else row(program) for program in range(12)])


# What only some releases of Triton write. The loop runs once if it compares as unsigned, and otherwise never.
RARE_IR = """
"builtin.module"() ({
  "tt.func"() <{sym_name = "negate", sym_visibility = "public"}> ({
  ^bb0(%cell: !tt.ptr<f32> loc(unknown)):
    %start = "arith.constant"() <{value = 2147483647 : i32}> : () -> i32 loc(unknown)
    %stop = "arith.constant"() <{value = -2147483648 : i32}> : () -> i32 loc(unknown)
    %step = "arith.constant"() <{value = 1 : i32}> : () -> i32 loc(unknown)
    %unset = "ub.poison"() <{value = #ub.poison}> : () -> f32 loc(unknown)
    %result = "scf.for"(%start, %stop, %step, %unset) <{unsignedCmp}> ({
    ^bb0(%index: i32 loc(unknown), %carried: f32 loc(unknown)):
      %value = "tt.load"(%cell) : (!tt.ptr<f32>) -> f32 loc(unknown)
      %negated = "arith.negf"(%value) : (f32) -> f32 loc(unknown)
      "scf.yield"(%negated) : (f32) -> () loc(unknown)
    }) : (i32, i32, i32, f32) -> f32 loc(unknown)
    "gpu.barrier"() : () -> () loc(unknown)
    "ttg.barrier"() : () -> () loc(unknown)
    "tt.store"(%cell, %result) : (!tt.ptr<f32>, f32) -> () loc(unknown)
    "tt.return"() : () -> () loc(unknown)
  }) : () -> () loc(unknown)
}) : () -> () loc(unknown)
"""


@triton.jit
def negate(cell):
    pass


def rare_ops():
    cell = torch.tensor([2.5])
    with mock.patch.object(front_end, "generic_ir", return_value=RARE_IR):
        negate[(1,)](cell)
    assert cell.item() == -2.5


EXAMPLES = [shapes, reductions, products, scaled_products, memory, atomics, control_flow, rare_ops]
