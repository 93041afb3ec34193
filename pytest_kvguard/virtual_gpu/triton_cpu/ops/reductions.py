"""Ops that combine elements: products of matrices, reductions, scans and histograms."""

import math
from collections.abc import Sequence

from pytest_kvguard.virtual_gpu.triton_cpu.code import Code, Index, Tile, in_array, recipe, uniform
from pytest_kvguard.virtual_gpu.triton_cpu.elements import F32, UnsupportedError
from pytest_kvguard.virtual_gpu.triton_cpu.ir import Op
from pytest_kvguard.virtual_gpu.triton_cpu.translator import Handler, Translator, element_of


def _dot(translator: Translator, _op: Op, left: Tile, right: Tile, start: Tile) -> Tile:
    code = translator.code
    left, right = code.stored(code.widened(left)), code.stored(code.widened(right))
    total = code.copy(code.widened(start))
    *batch, rows, depth = left.shape
    columns = right.shape[-1]
    with code.loops(tuple(batch)) as matrix:
        if total.element == left.element == right.element == F32:
            corners = ", ".join(f"&{tile.at((*matrix, '0', '0'))}" for tile in (total, left, right))
            code.line(f"kvguard_dot({corners}, {rows}, {columns}, {depth});")
        else:
            with code.loops((rows, depth, columns)) as (row, step, column):
                product = f"{left.at((*matrix, row, step))} * {right.at((*matrix, step, column))}"
                code.line(f"{total.at((*matrix, row, column))} += ({total.element.c_type}){product};")
    return code.narrowed(total, start.element)


def _scaled_dot(translator: Translator, op: Op, left: Tile, right: Tile, start: Tile, *scales: Tile) -> Tile:
    if "false" in (op.word("lhs_k_pack"), op.word("rhs_k_pack")) or len(start.shape) != 2:
        raise UnsupportedError("tt.dot_scaled, on a batch or packed along another axis than its depth")
    given = iter(scales)
    left_scales, right_scales = (
        next(given) if has else None for has in op.numbers("operandSegmentSizes")[3:]
    )
    left = _descaled(translator.code, left, left_scales, depth_axis=1)
    return _dot(translator, op, left, _descaled(translator.code, right, right_scales, depth_axis=0), start)


def _descaled(code: Code, tile: Tile, scales: Tile | None, depth_axis: int) -> Tile:
    """Bytes hold two numbers of four bits. A scale that is a byte is a power of two."""
    is_packed = tile.element.kind == "integer"
    tile, scales = code.stored(code.widened(tile)), scales and code.stored(code.widened(scales))
    shape = tuple(
        2 * size if is_packed and axis == depth_axis else size for axis, size in enumerate(tile.shape)
    )

    def at(index: Index) -> str:
        depth, other = f"({index[depth_axis]})", index[1 - depth_axis]
        value = tile.at(index)
        if is_packed:
            byte = tile.at((other, f"{depth} / 2") if depth_axis else (f"{depth} / 2", other))
            value = f"f32_from_e2m1((u8){byte} >> {depth} % 2 * 4)"
        if scales is None:
            return value
        scale = scales.at((other, f"{depth} / {shape[depth_axis] // scales.shape[1]}"))
        return f"{value} * {f'f32_from_e8m0({scale})' if scales.element.kind == 'integer' else scale}"

    return recipe(shape, F32, at, [tile, scales] if scales else [tile])


def _around_axis(translator: Translator, op: Op, operands: Sequence[Tile]) -> list[Tile]:
    """Copies to work in, shaped as what comes before the op's axis, the axis, and what comes after."""
    shape, axis = operands[0].shape, op.number("axis")
    folded = (math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :]))
    return [in_array(translator.code.copy(tile).array, folded, tile.element) for tile in operands]


def _combine(
    translator: Translator, op: Op, tiles: list[Tile], first: Index, second: Index, target: Index
) -> None:
    code = translator.code
    pairs = [code.copy(uniform((), tile.element, tile.at(at))) for at in (first, second) for tile in tiles]
    for tile, combined in zip(tiles, translator.region(op.regions[0], pairs), strict=True):
        code.line(f"{tile.at(target)} = {code.read(combined)};")


def _reduce(translator: Translator, op: Op, *operands: Tile) -> list[Tile]:
    """By halves, as a GPU does. A running sum would lose more to rounding."""
    code, tiles = translator.code, _around_axis(translator, op, operands)
    before, length, after = tiles[0].shape
    half, at = code.name("half"), code.name("n")
    with (
        code.block(f"for (i64 {half} = {length // 2}; {half}; {half} /= 2)"),
        code.loops((before,)) as (outer,),
        code.block(f"for (i64 {at} = 0; {at} < {half}; {at}++)"),
        code.loops((after,)) as (inner,),
    ):
        low, high = (outer, at, inner), (outer, f"{at} + {half}", inner)
        _combine(translator, op, tiles, low, high, low)
    firsts = [code.copy(_first_along_axis(tile)) for tile in tiles]
    return [in_array(tile.array, op.results[0].shape, tile.element) for tile in firsts]


def _first_along_axis(tile: Tile) -> Tile:
    before, _, after = tile.shape
    return recipe((before, after), tile.element, lambda index: tile.at((index[0], "0", index[1])), [tile])


def _scan(translator: Translator, op: Op, *operands: Tile) -> list[Tile]:
    tiles = _around_axis(translator, op, operands)
    before, length, after = tiles[0].shape
    with translator.code.loops((before, length - 1, after)) as (outer, step, inner):
        done, following = step, f"{step} + 1"
        if op.word("reverse") == "true":
            done, following = f"{length - 1} - {step}", f"{length - 2} - {step}"
        if length > 1:
            target = (outer, following, inner)
            _combine(translator, op, tiles, (outer, done, inner), target, target)
    return [in_array(tile.array, operands[0].shape, tile.element) for tile in tiles]


def _histogram(translator: Translator, op: Op, values: Tile, mask: Tile | None = None) -> Tile:
    code = translator.code
    counts = code.copy(uniform(op.result.shape, element_of(op.result), "0"))
    with code.loops(values.shape) as index:
        value, is_counted = code.read(values, index), code.read(mask, index) if mask else "1"
        code.line(f"if ({is_counted} && (u64){value} < {counts.count}) {counts.array}[{value}]++;")
    return counts


OPS: dict[str, Handler] = {
    "tt.dot": _dot,
    "tt.dot_scaled": _scaled_dot,
    "tt.histogram": _histogram,
    "tt.reduce": _reduce,
    "tt.scan": _scan,
}
